"""Running the real commands: in this process, which saves importing torch, or in a new one."""

import contextlib
import json
import logging
import os
import runpy
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from hydra._internal.hydra import Hydra

ROOT = Path(__file__).resolve().parents[1]
QUICK = ("logger=none", "eval.episodes=2", "eval.num_envs=2", "compile=false")


def probe(name, **kwargs):
    """Overrides for one of the envs in tests/probes.py."""
    given = (f"+env.kwargs.{key}={value}" for key, value in kwargs.items())
    return ("env=gym", f"env.id=tests.probes:{name}-v0", *given)


def team_probe(name, **kwargs):
    """Overrides for one of the teams in tests/team_probes.py."""
    given = (f"+env.kwargs.{key}={value}" for key, value in {"name": name, **kwargs}.items())
    return ("env=pettingzoo", "env.id=tests.team_probes", *given)


_TEAM = (
    *team_probe("Shifts"),
    "agent.rollout_steps=16",
    "agent.minibatch_size=32",
    "agent.epochs=1",
    "vec.num_envs=2",
)
_REPLAY = ("net.hidden=[16]", "agent.batch_size=16", "agent.learning_starts=50", "agent.rollout_steps=8")
_REPLAY += ("agent.replay_ratio=0.125", "buffer.capacity=200")
DQN_FAMILY, CONTINUOUS = (
    ("dqn", "double_dqn", "dueling_dqn", "d3qn", "qrdqn", "rainbow"),
    ("ddpg", "td3", "sac", "tqc", "droq", "crossq", "td7", "flashsac"),
)
REPLAY_TEAMS = ("vdn", "qmix", "maddpg")
MEMORY = ("agent.memory=4", "agent.sequence_length=3", "agent.burn_in=2")
# A few rounds of every agent. A test checks that none is missing.
SMALL = {
    "ppo": (
        "agent=ppo",
        "agent.rollout_steps=16",
        "agent.minibatch_size=16",
        "agent.epochs=2",
        "vec.num_envs=4",
    ),
    "a2c": ("agent=a2c", "env=cartpole", "agent.rollout_steps=8", "vec.num_envs=4"),
    **{name: (f"agent={name}", "env=cartpole", "vec.num_envs=2", *_REPLAY) for name in DQN_FAMILY},
    **{name: (f"agent={name}", "vec.num_envs=2", *_REPLAY) for name in CONTINUOUS},
    **{name: (f"agent={name}", *_TEAM) for name in ("ippo", "mappo")},
    **{name: (f"agent={name}", *team_probe("Shifts"), "vec.num_envs=2", *_REPLAY) for name in REPLAY_TEAMS},
    "pqn": (
        "agent=pqn",
        "env=cartpole",
        "vec.num_envs=4",
        "agent.rollout_steps=8",
        "agent.minibatch_size=16",
    ),
}
SMALL["dagger"] = (
    "agent=dagger",
    f"agent.teacher={ROOT / 'tests/data/format-1/ppo'}",
    "agent.rollout_steps=16",
    "agent.epochs=2",
    "vec.num_envs=4",
)
DATASETS = ROOT / "tests/data/datasets-1"
_OFFLINE = f"dataset={DATASETS / 'pendulum'}", "net.hidden=[16]", "agent.batch_size=16"
OFFLINE = ("bc", "td3_bc", "iql")
SMALL |= {name: (f"agent={name}", *_OFFLINE, "agent.rollout_steps=8") for name in OFFLINE}
SMALL["vdn"] += MEMORY
SMALL["qmix"] += MEMORY
SMALL["crossq"] += ("critic_net.hidden=[16]",)
SMALL["flashsac"] = tuple(each for each in SMALL["flashsac"] if "hidden" not in each)
SMALL["flashsac"] += ("net.width=8", "net.blocks=1", "critic_net.width=8", "agent.atoms=11")
SMALL["qrdqn"] += ("agent.quantiles=5",)
SMALL["td7"] += (
    "agent.embedding=8",
    "agent.target_period=5",
    "agent.assessed_episodes=2",
    "agent.assess_from=300",
)
SMALL["td7"] += ("+env.kwargs.max_episode_steps=23",)


def slow(*values, **options):
    """A case of a parametrized test that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def merged(*arguments):
    """A later override replaces an earlier one of the same key, which Hydra refuses for groups."""
    last = {str(argument).partition("=")[0]: str(argument) for argument in arguments}
    return sorted(last.values(), key=lambda argument: not argument.startswith("--"))


def run_here(target, *arguments):
    before, logger = (sys.argv, sys.path[:]), logging.getLogger("rl")
    sys.argv = [target, *map(str, arguments)]
    try:
        if target.endswith(".py"):
            runpy.run_path(str(ROOT / target), run_name="__main__")
        else:
            runpy.run_module(target, run_name="__main__")
    finally:
        sys.argv, sys.path[:] = before
        logger.handlers, logger.propagate = [], True


def _command(*arguments):
    """Without the composition by which Hydra looks for a `hydra.mode`: a third of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hydra, "get_mode", lambda *_, **__: None)
        run_here("train.py", *arguments)


def train(folder, *overrides):
    _command(*merged(*QUICK, *overrides, f"hydra.run.dir={folder}"))
    return summary(folder)


def resume(folder, *overrides):
    _command(f"resume={folder}", *overrides)
    return summary(folder)


def sweep(folder, *overrides):
    _command("-m", *merged(*QUICK, *overrides, f"hydra.sweep.dir={folder}"))


def refusal(action, *arguments):
    """The one message with which the action exits."""
    with pytest.raises(SystemExit) as caught:
        action(*arguments)
    assert isinstance(caught.value.code, str)
    return caught.value.code


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def rows(folder, having="env_steps"):
    every = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in every if having in row]


def curve(folder):
    """The rows without their timings, training's first: an evaluator's may come early or late."""
    timeless = [{k: v for k, v in r.items() if "seconds" not in k and "time/" not in k} for r in rows(folder)]
    return sorted(timeless, key=lambda row: "eval/return" in row)


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
    return result


class Started:
    """A Python command in a process group of its own. All that it starts carries its mark."""

    def __init__(self, *arguments, **environment):
        self.mark = uuid.uuid4().hex
        self._output = Path(f"output-{self.mark}.txt").resolve()
        variables = {**os.environ, "PYTHONPATH": str(ROOT), "TEST_MARK": self.mark, **environment}
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env={name: value for name, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    @classmethod
    def training(cls, folder, *overrides, **environment):
        return cls(ROOT / "train.py", *merged(*QUICK, *overrides, f"hydra.run.dir={folder}"), **environment)

    @classmethod
    def sweep(cls, folder, *overrides):
        return cls(ROOT / "train.py", "-m", *merged(*QUICK, *overrides, f"hydra.sweep.dir={folder}"))

    @property
    def output(self):
        return self._output.read_text()

    def wait(self):
        return self.process.wait(120)

    def family(self, role=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and role in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def leaves_nothing(self):
        return until(lambda: not self.family(), seconds=10)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()


def has_logged(folder, count=1):
    path = Path(folder, "metrics.jsonl")
    return lambda: path.exists() and path.read_text().count("\n") >= count
