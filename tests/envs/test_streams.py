"""Envs that use the global random streams."""

import contextlib
import random
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rl.envs.batched import TorchSimulator
from rl.envs.checks.random_play import check_env
from rl.envs.classic import Pendulum
from rl.envs.gym import make_gym
from rl.system.recipe import Recipe
from rl.vec import make_vec
from rl.vec.device import make_device_envs
from tests.commands import SMALL, slow, train
from tests.envs.playing import assert_same, opened, played, resumed, steps
from tests.habits import Global, Plain, draw
from tests.probes import UNIT
from tests.rollouts import CPU
from tests.training.test_repeatability import assert_resumes_exactly

SOURCES = ("python", "numpy", "torch")
WHENS = ("built", "reset", "step", "late")


class Every(Plain):
    """All habits at once, so that one set of processes tests them all."""

    def __init__(self, sources):
        self.parts = [Global(source, when) for source in sources for when in WHENS]

    def reset(self, *, seed=None, options=None):
        for part in self.parts:
            part.reset(seed=seed)
        return super().reset(seed=seed)

    def pay(self):
        return sum(part.pay() for part in self.parts)


def seed_learner(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return list(map(draw, SOURCES))


@pytest.mark.parametrize("when", WHENS)
@pytest.mark.parametrize("source", SOURCES)
def test_each_sub_env_has_streams_of_its_own_from_its_seed(source, when):
    make = partial(Global, source, when)
    seed_learner(0)
    rewards = played(make)["rewards"]
    drawn = rewards[rewards.ne(0).flatten(1).all(1)].flatten(1)
    assert len(drawn)
    assert all(len(set(row)) == 3 for row in drawn.tolist())
    seed_learner(1)
    assert_same(played(make, "thread")["rewards"], rewards)
    assert_same(played(make, seeds=[3])["rewards"], rewards[:, 2:])
    assert resumed(partial(opened, make), 8) is None
    assert resumed(partial(opened, make, "thread"), 14) is None


@pytest.mark.parametrize("processes", [1, slow(3)])
def test_processes_give_the_same_bits_without_torch(processes):
    make = partial(Global, "numpy", "late")
    with opened(make, "subproc", 3, num_processes=processes) as envs:
        envs.reset([1, 2, 3])
        assert_same(steps(envs, 14), played(make))
        assert envs.call("has_torch") == [False] * 3


@pytest.mark.slow
@pytest.mark.parametrize("make", [partial(Global, "torch", "late"), partial(Every, SOURCES)])
def test_an_env_may_import_torch_late(make):
    assert_same(played(make, "subproc", num_processes=2), played(make))
    assert resumed(partial(opened, make, "subproc", num_processes=1), 14) is None


def test_a_function_inside_a_common_wrapper_may_draw():
    def make():
        return gymnasium.wrappers.TransformReward(make_gym("Pendulum-v1"), lambda r: r + draw("numpy"))

    assert_same(played(make), played(make))


class Noisy(TorchSimulator):
    observation_space = action_space = UNIT

    def __init__(self, num_envs, device):
        self.bias, self.level = torch.rand(num_envs), 0

    def reset(self, seed):
        return torch.rand(len(self.bias), 1)

    def step(self, actions):
        no = self.bias < 0
        return self.reset(0), self.bias + sum(map(draw, SOURCES)) + self.level, no, no

    def set_level(self, level):
        self.level = level

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class RandomPendulum(Pendulum):
    def __init__(self):
        super().__init__(g=5 + 5 * torch.rand(()).item() + draw("numpy"))


def batched(kind):
    return contextlib.closing(make_device_envs(Recipe(kind, {}), CPU, 2))


@pytest.mark.parametrize("kind", [Noisy, RandomPendulum])
def test_batched_envs_repeat_from_their_seed_and_resume(kind):
    results = []
    for learner in range(2):
        seed_learner(learner)
        with batched(kind) as envs:
            envs.reset([1, 2])
            results.append(steps(envs, 3))
    assert_same(*results)
    assert resumed(partial(batched, kind), 3) is None


def test_a_call_that_a_simulator_does_not_save_is_named():
    assert "Noisy.level" in resumed(partial(batched, Noisy), 3, ("set_level", 2))


RESEEDING = partial(Global, "torch", "reseeds")


@pytest.mark.parametrize(
    "action",
    [
        partial(resumed, partial(opened, RESEEDING), 8),
        partial(resumed, partial(opened, RESEEDING, "thread"), 8),
        partial(resumed, partial(opened, partial(Every, SOURCES)), 8),
        partial(resumed, partial(batched, Noisy), 3),
        partial(resumed, partial(batched, RandomPendulum), 3),
        partial(check_env, RESEEDING),
        partial(check_env, partial(Global, "numpy")),
    ],
)
def test_no_env_disturbs_the_learners_streams(action):
    seed_learner(7)
    wanted = [draw(source) for source in SOURCES * 2]
    seed_learner(7)
    action()
    assert [draw(source) for source in SOURCES * 2] == wanted


@pytest.mark.parametrize("when", ["never", "step"])
def test_threads_that_wait_for_one_another_go_on_and_a_race_is_named(when, caplog):
    barrier = threading.Barrier(2, timeout=30)

    class Player(Global):
        def pay(self):
            barrier.wait()
            return super().pay()

    seed_learner(7)
    wanted = draw("numpy"), draw("numpy")
    seed_learner(7)
    played(partial(Player, "numpy", when), "thread", seeds=(1, 2), count=3)
    assert ("vec=thread use the global random streams" in caplog.text) == (when == "step")
    assert (draw("numpy"), draw("numpy")) == wanted


@pytest.mark.slow
def test_slow_threads_stop_taking_turns_so_a_later_draw_is_named(caplog):
    with opened(partial(Global, "numpy", "late", pause=0.3), "thread") as envs:
        envs.reset([1, 2])
        steps(envs, 11)
        assert "cannot be repeated" in caplog.text
        assert "vec=thread" in envs.restore(envs.state_dict(), [3, 4])[0]


def test_make_vec_leaves_the_streams_shared_as_gymnasium_does():
    with make_vec(Global, 2) as envs:
        envs.reset(seed=0)
        np.random.seed(0)
        rewards = envs.step(np.zeros((2, 1), np.float32))[1]
    assert rewards.tolist() == np.random.RandomState(0).normal(size=2).tolist()


@pytest.mark.slow
def test_whole_runs_repeat_on_every_backend_and_with_workers():
    env = (*SMALL["ppo"], "env=gym", "env.id=tests.habits:Global-v0")
    runs = [train(vec, *env, "total_steps=200", f"vec={vec}") for vec in ("sync", "thread", "subproc")]
    assert len({(run["weights_sha256"], run["eval_return"]) for run in runs}) == 1
    assert_resumes_exactly(*env, "num_workers=2")
