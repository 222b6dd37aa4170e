"""A wrapper with running statistics is refused for what it does, whatever it calls its attributes."""

import collections
import shutil
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.wrappers.utils import RunningMeanStd
from pettingzoo.utils import BaseParallelWrapper

from rl.envs.checks.statistics_trial import running_in
from tests.commands import ROOT, SMALL, probe, refusal, resume, slow, train
from tests.metrics.own_envs import OWN, Race, own_vector
from tests.probes import Clock


class Changes(gymnasium.Wrapper):
    """`change` takes the wrapper, the observation and the reward, and gives the last two."""

    def __init__(self, env, change, **state):
        super().__init__(env)
        self.change, self.episodes, self.steps = change, 0, 0
        vars(self).update(state)

    def reset(self, **keys):
        self.episodes, self.total, self.frames = self.episodes + 1, 0.0, []
        return self.env.reset(**keys)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps, self.total = self.steps + 1, self.total + reward
        return *self.change(self, observation, reward), *rest


def centred(self, x, reward):
    self.a = self.a + (x - self.a) / self.steps
    return x - self.a, reward


def reading_the_env(self, x, reward):
    self.seen = self.unwrapped.state  # Pendulum first sets it in reset.
    return centred(self, x, reward)


def decaying(self, x, reward):
    self.a.lerp_(torch.as_tensor(x), 0.01)
    return x - self.a.numpy(), reward


def after_a_warm_up(self, x, reward):
    self.a.update(x[None])
    return (x - self.a.mean if self.steps > 1000 else x), reward


def by_the_largest(self, x, reward):
    self.a = np.maximum(self.a, abs(x))
    return x / self.a, reward


SHARED = {"sum": 0.0, "count": 0}


def in_a_global(self, x, reward):
    SHARED["sum"], SHARED["count"] = SHARED["sum"] + x, SHARED["count"] + 1
    return x - SHARED["sum"] / SHARED["count"], reward


def scaled_reward(self, x, reward):
    self.a.append(reward)
    return x, reward / (1 + np.std(self.a))


def stacked(self, x, reward):
    self.frames.append(x)
    return np.stack(self.frames[-4:]), reward


def delayed(self, x, reward):
    self.a.append((x, reward))
    return self.a[0]


def counted(self, x, reward):
    self.a = x
    return np.append(x, [self.steps, self.episodes]), reward / self.episodes


def harder_after_a_success(self, x, reward):
    self.a, self.last = self.a + (self.total > 5), x
    return x + self.a * np.random.normal(), reward - self.a


def only_noted(self, x, reward):
    self.mean, self.var, self.count = self.mean + x, self.var + reward, self.count + 1
    return x, reward


def pendulum(change, **state):
    return Changes(gymnasium.make("Pendulum-v1"), change, **state)


@pytest.mark.parametrize(
    ("change", "state", "found"),
    [
        (centred, {"a": 0.0, "lock": threading.Lock()}, "observation"),
        (decaying, {"a": torch.zeros(3)}, "observation"),
        pytest.param(
            after_a_warm_up, {"a": RunningMeanStd(shape=(3,))}, "observation", marks=pytest.mark.slow
        ),
        pytest.param(reading_the_env, {"a": 0.0}, "observation", marks=pytest.mark.slow),
        (by_the_largest, {"a": np.full(3, 50.0)}, "observation"),
        (in_a_global, {}, "observation"),
        (scaled_reward, {"a": collections.deque(maxlen=500)}, "reward"),
        (stacked, {}, None),
        (delayed, {"a": collections.deque(maxlen=30)}, None),
        (counted, {}, None),
        (harder_after_a_success, {"a": 0}, None),
        (only_noted, {"mean": 0.0, "var": 0.0, "count": 0}, None),
    ],
)
def test_statistics_are_told_from_other_state_and_the_trial_leaves_no_trace(
    change, state, found, monkeypatch
):
    monkeypatch.setattr("rl.envs.checks.statistics_trial._TIME_BUDGET", np.inf)
    env, stream = pendulum(change, **state), np.random.get_state()[1].copy()
    assert running_in(env) == found
    assert found != "reward" or running_in(env, rewards=False) is None
    assert (env.steps, SHARED["count"], hasattr(env.unwrapped, "state")) == (0, 0, False)
    assert (np.random.get_state()[1] == stream).all()


class Centre:
    total = count = 0

    def __call__(self, x):
        self.total, self.count = self.total + np.asarray(x, float), self.count + 1
        return x - self.total / self.count


class Pixels(Clock):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)


class SeeingRace(Race):
    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))


class CentredTeam(BaseParallelWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.centre = Centre()

    def step(self, actions):
        observations, *rest = self.env.step(actions)
        return {agent: self.centre(x) for agent, x in observations.items()}, *rest


def centred_vector(num_envs):
    return wrappers.vector.TransformObservation(gymnasium.vector.SyncVectorEnv([Clock] * num_envs), Centre())


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.TransformObservation(Pixels(), Centre(), None),
        lambda: CentredTeam(SeeingRace()),
        partial(centred_vector, 2),
    ],
)
def test_statistics_are_found_in_a_function_a_team_and_a_vector_env(make):
    assert running_in(make()) == "observation"


SHORT = (*SMALL["ppo"], "total_steps=64")
NORMALIZER = f"wrappers.n._target_={OWN}.OwnNormalizer"


@pytest.mark.parametrize(
    "overrides",
    [
        [*probe("Clock"), f"+{NORMALIZER}"],
        slow([*probe("Clock"), f"+train_{NORMALIZER}", "vec=subproc"]),
        slow([*probe("Clock"), f"+{NORMALIZER}", "vec=thread"]),
        slow([*own_vector("vector"), f"env._target_={__name__}.centred_vector"]),
    ],
)
def test_a_run_with_such_a_wrapper_is_refused(overrides):
    assert "agent.normalize_observations=true" in refusal(train, "run", *SHORT, *overrides)


def test_a_stored_run_goes_on_with_its_wrapper_and_its_cut_off():
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/evaluation.zip", ".")
    result = resume("run", "total_steps=100")
    assert (result["status"], result["eval/success_once_rate"]) == ("finished", 1)
    assert "max_steps: 10000" in Path("run/config.yaml").read_text()
