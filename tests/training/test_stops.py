"""No hang and no lost work: stuck envs, signals in every phase, and a closed output."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rl
from rl.system import signals
from tests.commands import (
    QUICK,
    ROOT,
    SMALL,
    Started,
    has_logged,
    probe,
    refusal,
    resume,
    summary,
    train,
    until,
)
from tests.extending.own_code import named


class Signalling(rl.Callback):
    def __init__(self, hook, number):
        setattr(self, hook, lambda *_: Path("resumed").exists() or os.kill(os.getpid(), number))


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_an_evaluator_that_sticks_is_named_and_the_weights_are_saved(apart):
    # Training takes 16 steps of each env, so only an evaluation reaches the 50th.
    env = probe("Faulty", fault="hang", at=50, once="stuck")
    settings = (*SMALL["ppo"], *env, "total_steps=64", "worker_timeout=1", f"eval.process={apart}")
    assert "The evaluator hung" in refusal(train, "run", *settings)
    assert rl.load_policy("run").env_steps == 64
    assert resume("run")["eval_return"] == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "number"), [("on_start", "SIGHUP"), ("on_round", "SIGHUP"), ("on_evaluation", "SIGTERM")]
)
def test_a_signal_checkpoints_in_every_phase(hook, number):
    number, settings = getattr(signal, number).value, (*SMALL["ppo"], "total_steps=256", "eval.every=128")
    own = (
        named("callbacks.own", Signalling),
        f"+callbacks.own.hook={hook}",
        f"+callbacks.own.number={number}",
    )
    with pytest.raises(SystemExit, match=str(128 + number)):
        train("run", *settings, *own)
    assert summary("run")["status"] == "interrupted"
    assert rl.load_policy("run").env_steps == {"on_start": 0, "on_round": 64, "on_evaluation": 128}[hook]
    Path("resumed").touch()
    assert resume("run")["weights_sha256"] == train("whole", *settings)["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [(), ("vec=subproc",), ("num_workers=1",)])
def test_a_signal_saves_the_weights_even_if_an_env_is_stuck(overrides, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.5)
    env = probe("Signalling", inner="Pendulum-v1", at=40, once="sent", pid=os.getpid(), sticks=True)
    with pytest.raises(SystemExit, match="143"):
        train("run", *SMALL["ppo"], *env, "total_steps=256", *overrides)
    assert rl.load_policy("run").env_steps == 128
    result = resume("run")
    assert (result["status"], result["exact"]) == ("finished", False)


@pytest.mark.slow
def test_a_closed_output_loses_nothing():
    settings = (*QUICK, *SMALL["ppo"], "total_steps=640", "log.every=64", "hydra.run.dir=run")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, ROOT / "train.py", *settings], stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, summary("run")["status"]) == (0, "finished")


@pytest.mark.slow
def test_a_hang_up_reaches_every_process_and_the_run_is_saved():
    settings = (*SMALL["ppo"], "total_steps=1e8", "log.every=100", "vec=subproc", "num_workers=1")
    with Started.training("run", *settings) as run:
        until(has_logged("run"))
        for process in run.family():
            process.send_signal(signal.SIGHUP)
        assert run.wait() == 129, run.output
        assert run.leaves_nothing()
    assert rl.load_policy("run").env_steps == summary("run")["env_steps"] > 0


def test_resuming_a_finished_run_changes_nothing():
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    assert train("run", *SMALL["sac"], "checkpoint.buffer=false", "total_steps=100")["exact"]
    before = files()
    resume("run", "threads=2")
    assert files() == before
