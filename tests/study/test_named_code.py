"""A script can change an env that the config only names. A report must not put such runs in one row."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rl
from rl.study.runs import grouped
from tests.commands import QUICK, SMALL, merged, train

pytestmark = pytest.mark.slow

MODULE = """
import gymnasium as gym
import numpy as np

PAY, MADE, NOISE = 1.0, 0, np.random.default_rng()


class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, scale=1.0):
        global MADE
        MADE += 1
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, PAY * self.scale + 0 * NOISE.random(), True, False, {}
"""
SETTINGS = merged(*QUICK, *SMALL["ppo"], "total_steps=64", "env=gym", "env.id=Paying-v0")


@pytest.fixture
def module(monkeypatch):
    Path("paying.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("paying")
    del sys.modules["paying"], gym.registry["Paying-v0"]


def seeds(*pooled):
    return sorted([run.seed for run in group.runs] for group in grouped([Path("runs")], pooled))


def test_a_global_or_a_registration_that_a_script_changes_gives_another_row(module):
    for seed, (pay, scale) in enumerate([(1.0, 1.0), (1.0, 1.0), (9.0, 1.0), (9.0, 1.0), (1.0, 9.0)]):
        module.PAY = pay
        gym.registry.pop("Paying-v0", None)
        gym.register("Paying-v0", "paying:Paying", kwargs={"scale": scale})
        rl.fit(*SETTINGS, f"seed={seed}", folder=f"runs/{seed}")
    assert seeds() == [[0, 1], [2, 3], [4]]  # The env's counter and random stream separate no runs.
    assert seeds("code") == [[0, 1, 2, 3, 4]]


def test_a_command_and_a_script_with_the_same_env_share_a_row(module):
    gym.register("Paying-v0", module.Paying)
    rl.fit(*SETTINGS, "seed=0", folder="runs/0")
    train("runs/1", *SETTINGS, "seed=1")
    assert seeds() == [[0, 1]]
