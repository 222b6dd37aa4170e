"""Evaluation's batched Pendulum against Gymnasium's envs, stepped one by one."""

import pytest
import torch

from rl.envs.config_wrappers import Wrapped
from rl.envs.gym import make_gym
from rl.system.recipe import Recipe
from rl.vec.host import HostEnvs
from rl.vec.pendulums import Pendulums, is_plain_pendulum


def recipe(wrappers=(), **keys):
    return Wrapped(Recipe(make_gym, {"id": "Pendulum-v1"} | keys), wrappers)


@pytest.mark.parametrize("kwargs", [{}, {"g": 4.5}])
def test_every_step_has_the_same_bits(kwargs):
    env, generator = recipe(kwargs=kwargs), torch.Generator().manual_seed(0)
    assert is_plain_pendulum(env)
    together, apart = Pendulums(env, 19), HostEnvs(env, torch.device("cpu"), "sync", 19)
    assert together.time_limit == apart.time_limit == 200
    for seeds in (list(range(19)), [2**40 + 7 * n for n in range(19)]):
        actions = 2 * torch.randn(200, 19, 1, 1, generator=generator)  # A third are out of bounds.
        found, wanted = ([envs.reset(seeds), *map(envs.step, actions)] for envs in (together, apart))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert found[-1]["truncated"].all() and together.outcomes == apart.outcomes


@pytest.mark.parametrize(
    "env",
    [
        recipe(id="MountainCarContinuous-v0"),
        recipe(frame_stack=2),
        recipe(action_mask=True),
        recipe(kwargs={"render_mode": "human"}),
        recipe(wrappers=(Recipe(print, {}),)),
        Wrapped(Recipe(print, {"id": "Pendulum-v1"})),
    ],
)
def test_any_other_env_is_stepped_one_by_one(env):
    assert not is_plain_pendulum(env)
