"""Whole runs as real processes: workers, signals and kills."""

import os
import random
import re
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import rl
from rl.compile.accelerator import Accelerator
from rl.core.agent import Policy
from rl.core.settings import Settings
from rl.runs.checkpoints import Checkpoints
from rl.training.collector import Collector
from rl.training.workers import Workers
from rl.vec.host import HostEnvs
from tests.commands import (
    ROOT,
    SMALL,
    Started,
    curve,
    has_logged,
    probe,
    refusal,
    resume,
    rows,
    summary,
    train,
    until,
)
from tests.probes import Sampler
from tests.rollouts import CPU

ENDLESS = (*SMALL["ppo"], "total_steps=1e8", "log.every=100", "eval.every=0")


class Stamping(Policy):
    """Its action is its one weight."""

    def __init__(self):
        super().__init__()
        self.register_buffer("stamp", torch.zeros(()))

    def noise(self, shape, generator):
        return torch.zeros(*shape, 1)

    def act(self, step, carry, noise):
        return noise + self.stamp, carry

    def env_actions(self, actions):
        return actions * 0


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "stamps"), [(0, [1, 2, 3]), (1, [1, 1, 2])])
def test_workers_own_fixed_columns_and_lag_by_exactly_so_much(lag, stamps):
    settings = Settings(0, 1, "cpu", 1, "false", 2, lag, None, 1, False, False, 1, None, None)
    workers, policy = (
        Workers(partial(HostEnvs, Sampler, backend="sync", num_envs=2), CPU, settings),
        Stamping(),
    )
    alone = Collector(HostEnvs(Sampler, CPU, "sync", 4), CPU, seed=0)
    try:
        for source in (workers, alone):
            source.start(policy, 5, Accelerator(), None)
        for stamp in stamps:
            policy.stamp += 1
            ours = workers.collect().rows
            assert ours["actions"][:-1].unique().tolist() == [stamp]
            assert torch.equal(ours["observation"], alone.collect().rows["observation"])
    finally:
        workers.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "extra", "cause"),
    [
        ("exit", (), "Worker . exited with exit code 7"),
        ("hang", ("worker_timeout=2",), "Worker . hung"),
        ("raise", ("vec=subproc",), "(?s)Worker . failed. Sub-env . raised KeyError.*simulator broke"),
    ],
)
def test_a_failing_worker_ends_the_run_with_its_index_and_cause(fault, extra, cause):
    before = set(psutil.Process().children(recursive=True))
    env = probe("Faulty", fault=fault, at=30, once="failed")
    assert re.search(
        cause, refusal(train, "run", *ENDLESS, *env, "num_workers=2", "eval.process=false", *extra)
    )
    assert summary("run")["status"] == "failed"
    assert not set(psutil.Process().children(recursive=True)) - before


def test_training_survives_a_crashed_env_without_a_false_transition(capsys):
    env = probe("Faulty", fault="kill", at=15, length=6, once="failed")
    overrides = ("vec=subproc", "vec.max_restarts=1", "vec.num_processes=1", "buffer.capacity=999")
    assert train("run", *SMALL["td3"], *env, *overrides, "total_steps=100")["status"] == "finished"
    assert "Restart 1 of 1" in capsys.readouterr().err
    assert rows("run", "train/length")[-1]["train/env_restarts"] == 1
    assert rows("run", "train/length")[-1]["train/length"] == 6

    ring = Checkpoints(Path("run")).load()["buffer"]["ring"]
    times, starts = ring["fields"]["observation"].flatten(), ring["fields"]["valid"].flatten().nonzero()[:, 0]
    assert len(starts) == summary("run")["env_steps"]
    assert torch.equal(times[starts + 2], times[starts] + 1)
    assert (ring["fields"]["rewards"][starts] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "whom"),
    [(signal.SIGINT, "group"), (signal.SIGTERM, "every process"), (signal.SIGUSR2, "parent")],
)
def test_a_signal_saves_the_run_and_leaves_no_process(number, whom):
    workers = ("num_workers=1", "policy_lag=1") if whom == "every process" else ()
    with Started.training("run", *ENDLESS, "vec=subproc", *workers) as run:
        until(has_logged("run"))
        assert "Another run is live" in refusal(resume, "run")
        for child in run.family("manyfold-env"):
            assert not [m for m in child.memory_maps() if "torch" in m.path]
        if whom == "group":
            os.killpg(run.process.pid, number)
        for process in {"every process": run.family(), "parent": [run.process]}.get(whom, []):
            process.send_signal(number)
        assert run.wait() == 128 + number, run.output
        assert not run.family()
    assert "Traceback" not in run.output
    assert summary("run")["status"] == "interrupted"
    assert rl.load_policy("run").env_steps == summary("run")["env_steps"] > 0


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once():
    with Started.training(
        "run", *ENDLESS, *probe("Faulty", fault="hang", once="stuck"), "vec=subproc"
    ) as run:
        until(Path("stuck").exists)
        run.process.send_signal(signal.SIGINT)
        until(lambda: "Ctrl-C again" in run.output)
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(30) == 130
        assert run.leaves_nothing()


def assert_survives_kills(count, *overrides):
    """Every second kill waits for a checkpoint that is half written."""
    settings = (*overrides, "log.every=100", "eval.every=500", "checkpoint.every=100")
    whole, chance, kills, during_saves = train("whole", *settings), random.Random(0), 0, 0
    shared_before = set(os.listdir("/dev/shm"))
    for attempt in range(count):
        folder, status = Path(f"run{attempt}"), None
        while status != "finished":
            logged = len(rows(folder)) if folder.exists() else 0
            started = (
                Started(ROOT / "train.py", f"resume={folder}")
                if logged
                else Started.training(folder, *settings)
            )
            with started as run:
                if kills < count:
                    until(lambda: has_logged(folder, logged + 1)() or run.process.poll() is not None)  # noqa: B023
                    time.sleep(chance.uniform(0, 0.15))
                    while kills % 2 and run.process.poll() is None and not any(folder.glob("checkpoints/.*")):
                        pass
                    run.process.kill()
                assert run.wait() in (0, -signal.SIGKILL), run.output
                assert run.leaves_nothing()
            status = summary(folder)["status"]
            kills += status != "finished"
            during_saves += any(folder.glob("checkpoints/.*"))
        assert summary(folder)["weights_sha256"] == whole["weights_sha256"]
        assert curve(folder) == curve("whole")
        if kills >= count:
            break
    assert kills >= count
    assert not {
        name for name in set(os.listdir("/dev/shm")) - shared_before if os.path.exists(f"/dev/shm/{name}")
    }
    return during_saves


@pytest.mark.slow
def test_a_few_sigkills():
    assert_survives_kills(
        2, *SMALL["sac"], "buffer=per", "vec=subproc", "vec.num_processes=1", "total_steps=1500"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "overrides"),
    [
        (25, (*SMALL["ppo"], "vec=subproc", "total_steps=12000")),
        (15, (*SMALL["d3qn"], "buffer=per", "vec=subproc", "total_steps=6000")),
        (10, (*SMALL["sac"], "vec=subproc", "num_workers=2", "policy_lag=1", "total_steps=4000")),
    ],
)
def test_fifty_sigkills(count, overrides):
    assert assert_survives_kills(count, *overrides) > 0
