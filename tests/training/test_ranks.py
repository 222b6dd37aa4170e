"""Several ranks on loopback, through the real torchrun and gloo."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
import torch

from rl.compile.accelerator import Accelerator
from rl.runs.checkpoints import Checkpoints
from tests import one_update
from tests.commands import (
    QUICK,
    ROOT,
    SMALL,
    Started,
    curve,
    has_logged,
    merged,
    refusal,
    resume,
    summary,
    until,
)

TRAIN = ROOT / "train.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, layout=("--nproc-per-node=2",), port=None):
    address = ("--master-addr=127.0.0.1", f"--master-port={port or free_port()}")
    return Started("-m", "torch.distributed.run", *layout, *address, *arguments, GLOO_SOCKET_IFNAME="lo")


def finished(*arguments):
    with torchrun(*arguments) as run:
        assert run.process.wait(600) == 0, run.output
    return run.output


def shas(folder):
    return [summary(Path(folder, part))["weights_sha256"] for part in ("", "ranks/1")]


@pytest.mark.slow
def test_ranks_resume_into_another_folder():
    finished(TRAIN, *merged(*QUICK, *SMALL["ppo"], "total_steps=128", "hydra.run.dir=first"))
    before = shas("first")
    finished(TRAIN, "resume=first", "total_steps=256", "hydra.run.dir=copy")
    assert shas("first") == before != shas("copy") and len({*shas("copy")}) == 1
    assert summary("copy")["exact"] and summary("copy/ranks/1")["exact"]


@pytest.mark.slow
def test_an_averaged_update_equals_one_on_the_joined_batch():
    finished("-m", "tests.one_update", "rank")
    first, second = (torch.load(f"rank{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(
        first, [one_update.states(slice(None), Accelerator())] * 2, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize(
    "overrides",
    [
        (*SMALL["ppo"], "agent.target_kl=0.002"),
        (*SMALL["ppo"], "agent.learning_rate_schedule=adaptive", "agent.advantage_statistics=rollout"),
        (*SMALL["sac"], "buffer=per", "num_workers=1"),
        (*SMALL["mappo"], "agent.memory=4"),
        *(SMALL[name] for name in ("crossq", "tqc", "droq", "td7", "rainbow", "pqn", "qmix", "maddpg")),
        SMALL["flashsac"],
        (*SMALL["dqn"], "env=bit_flipping", "buffer=her"),
    ],
)
@pytest.mark.slow
def test_two_ranks_agree_and_resume_exactly(overrides):
    budget = ("total_steps=600", "log.every=100", "checkpoint.every=250", "eval.max_steps=9")
    output = finished(TRAIN, *merged(*QUICK, *overrides, *budget))
    (whole,) = Path("runs").iterdir()
    assert output.count("Finished") == 1
    assert 600 <= summary(whole)["env_steps"] < 750
    saved = [Checkpoints(whole / part).load() for part in ("", "ranks/1")]
    assert not torch.equal(saved[0]["run"]["random"], saved[1]["run"]["random"])
    assert repr(saved[0]["source"]) != repr(saved[1]["source"])
    assert "had 2 rank(s)" in refusal(resume, whole)

    shutil.copytree(whole, "cut")
    *_, earlier, middle, last = sorted(path.name for path in Path("cut/checkpoints").glob("step-*"))
    os.remove(f"cut/checkpoints/{last}")
    os.truncate(f"cut/ranks/1/checkpoints/{middle}", 100)  # So both ranks must go back two.
    assert f"Resuming at env step {int(earlier[5:-5])}" in finished(TRAIN, "resume=cut")
    assert shas("cut") == shas(whole) == [shas(whole)[0]] * 2
    assert curve("cut") == curve(whole)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
def test_two_nodes_join_and_what_hits_one_rank_ends_the_other(number):
    arguments = (
        TRAIN,
        *merged(*QUICK, *SMALL["ppo"], "total_steps=1e9", "rank_timeout=20", "hydra.run.dir=run"),
    )
    port, layout = free_port(), ("--nnodes=2", "--nproc-per-node=1")
    nodes = [torchrun(*arguments, layout=(*layout, f"--node-rank={node}"), port=port) for node in (0, 1)]
    with nodes[0], nodes[1]:
        until(has_logged("run"))
        (second,) = [process for process in nodes[1].family() if process.environ().get("RANK") == "1"]
        second.send_signal(number)
        assert nodes[0].wait() != 0
        assert nodes[0].leaves_nothing()
    if number == signal.SIGTERM:
        assert (summary("run")["status"], len(set(shas("run")))) == ("interrupted", 1)
    else:
        assert "lost contact with another rank" in summary("run")["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("agent=ppo", "vec.num_envs=2", "agent.minibatch_size=100"),
        ("agent=sac", "buffer=per", "agent.batch_size=64"),
    ],
)
def test_two_ranks_learn_pendulum(overrides):
    finished(TRAIN, "logger=none", "hydra.run.dir=run", "eval.every=0", *overrides)
    print(json.dumps(summary("run")))
    assert summary("run")["eval_return"] > -200
    assert len(set(shas("run"))) == 1


@pytest.mark.slow
def test_two_ranks_agree_when_compiled():
    finished(TRAIN, *merged(*QUICK, *SMALL["ppo"], "total_steps=300", "compile=true", "hydra.run.dir=run"))
    assert len(set(shas("run"))) == 1
