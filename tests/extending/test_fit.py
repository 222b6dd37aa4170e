"""`rl.fit`, in the caller's process."""

import logging
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from jupyter_client import KernelManager

import rl
from rl.core.errors import ConfigError
from tests import habits
from tests.commands import QUICK, ROOT, SMALL, Started, refusal, resume, rows, summary, train
from tests.extending.own_code import Leveller, Plain, WithHead

TINY = (*QUICK, *SMALL["ppo"], "total_steps=128")


def surroundings():
    streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    rest = torch.get_num_threads(), logging.getLogger("rl").handlers[:], Path.cwd(), dict(os.environ)
    return streams, handlers, rest, sys.stdout, sys.argv[:]


@pytest.mark.slow
def test_it_trains_as_the_command_does_any_number_of_times_and_leaves_the_process_as_it_was():
    command, before = train("command", *TINY), surroundings()
    first = rl.fit(*TINY, folder="a")
    other = rl.fit(*TINY, "seed=1", "threads=2")
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda _: rl.fit(*TINY), range(2)))
    assert surroundings() == before
    assert {run.summary["weights_sha256"] for run in (first, *threaded)} == {command["weights_sha256"]}
    assert other.summary["weights_sha256"] != command["weights_sha256"]
    assert len({run.folder for run in (first, other, *threaded)}) == 4
    assert (first.folder, first.summary) == (Path("a").resolve(), summary("a"))
    assert first.policy([1, 0, 0]) == rl.load_policy("command")([1, 0, 0])


@pytest.mark.slow
def test_local_classes_train_resume_and_load():
    class Env(habits.Plain):
        def __init__(self, level=0.0):
            self.level = level

    class Net(Plain):
        pass

    class Agent(WithHead):
        pass

    def fit(*overrides, **more):
        return rl.fit(*overrides, env=Env, net=Net, agent=Agent, callbacks=[Leveller()], **more)

    settings = (*TINY, "env.level=2", "net.width=3", "agent.goal=-1", "eval.every=0")
    half = fit(*settings, folder="half")
    assert half.summary["eval_return"] == 10
    assert half.policy.module.actor[0].out_features == 3
    assert rows("half", "learn/scale")[-1]["learn/scale"] < 0
    assert "Give it again" in refusal(resume, "half", "total_steps=256")
    resumed = fit("resume=half", "total_steps=256")
    assert resumed.summary["exact"] and resumed.policy.env_steps >= 256
    assert [row["own/rounds"] for row in rows("half", "own/rounds")] == [1, 2, 3, 4, 5]
    Path("half").rename("elsewhere")
    with pytest.raises(ConfigError, match="Give it again"):
        rl.load_policy("elsewhere")
    assert rl.load_policy("elsewhere", net=Net, agent=Agent)([0, 0]) == resumed.policy([0, 0])


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        (["agent.lr=1"], {}, "Did you mean agent.learning_rate"),
        (["-m", "seed=0,1"], {}, "call it in a loop"),
        ([], {"env": "CartPole-v1"}, "env.id=CartPole-v1"),
        ([], {"net": torch.nn.Linear(1, 1)}, "class or function"),
        ([], {"callbacks": [Leveller]}, "instances of rl.Callback"),
    ],
)
def test_bad_input_raises_and_leaves_nothing(overrides, objects, message):
    with pytest.raises(ConfigError, match=message):
        rl.fit(*overrides, **objects)
    assert not list(Path().iterdir())


def test_ctrl_c_saves_the_run_and_reaches_the_caller():
    class Pressing(rl.Callback):
        def on_round(self, run):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rl.fit(*TINY, callbacks=[Pressing()], folder="run")
    assert (summary("run")["status"], rl.load_policy("run").env_steps) == ("interrupted", 64)


CELLS = [
    """
import gymnasium, numpy as np, rl
from torch import nn
PAY = 2.0
class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {}
class Net(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
class Notes(rl.Callback):
    def on_end(self, run):
        (run.folder / "ended").touch()
""",
    "rl.fit(*SETTINGS, env=Env, net=Net, callbacks=[Notes()], folder='a').policy([0.0])",
    "PAY = 3.0; rl.fit(*SETTINGS, *MORE, env=Env, net=Net, folder='b').policy([0.0])",
]


@pytest.mark.slow
@pytest.mark.parametrize("more", [["vec=subproc"], ["num_workers=2"]])
def test_classes_from_a_notebook(more):
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": os.getcwd(), "PYTHONPATH": str(ROOT)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in (f"SETTINGS, MORE = {TINY}, {more}", *CELLS):
            reply = client.execute_interactive(cell, timeout=120)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [summary(run)["eval_return"] for run in "ab"] == [2, 3]
    assert Path("a/ended").exists()


@pytest.mark.slow
def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(f"SETTINGS, MORE = {TINY}, ['num_workers=1']\n" + "\n".join(CELLS))
    with Started("script.py") as script:
        assert script.wait() == 0, script.output
    assert [summary(run)["eval_return"] for run in "ab"] == [2, 3]
