"""`inverse` turns an env's actions into the policy's, as teachers and datasets need."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl.core.errors import ConfigError
from rl.core.layout import Layout
from rl.core.spec import EnvSpec, compare_spaces
from rl.nets.actions import stochastic_head

SPACES = {
    "uneven": spaces.Box(np.float32([[-3, 2], [0, 5]]), np.float32([[1, 4], [9, 5]])),
    "scalar": spaces.Box(2, 4, ()),
    "unbounded": spaces.Box(np.float32([-np.inf, 7]), np.float32([np.inf, np.inf])),
    "whole": spaces.Box(10**12, 10**12 + 5, (2,), np.int64),
    "discrete": spaces.Discrete(3, start=-1),
    "table": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, 5]]),
    "binary": spaces.MultiBinary(3),
}
SPACES["nested"] = spaces.Dict(SPACES)


@pytest.mark.parametrize("name", SPACES)
def test_scaling_gives_the_envs_actions_back(name):
    space, scaler = SPACES[name], stochastic_head("test", SPACES[name], 0.0).scaler
    space.seed(0)
    samples = [space.sample() for _ in range(6)]
    if name == "nested":
        samples = [np.concatenate([np.ravel(p) for p in Layout(space).split(each)]) for each in samples]
    actions = torch.from_numpy(np.stack(samples)).unflatten(0, (3, 2))
    assert scaler.inverse(actions).ndim == 3
    np.testing.assert_allclose(scaler(scaler.inverse(actions)), actions, rtol=0, atol=1e-5)


def test_the_bounds_are_minus_one_and_one():
    scaler = stochastic_head("test", SPACES["uneven"], 0.0).scaler
    assert scaler.inverse(torch.tensor([[-3, 4], [6.75, 5]])).tolist() == [-1, 1, 0.5, 0]


def test_a_teacher_whose_actions_come_in_another_order_is_refused():
    parts = [("wheel", spaces.Box(-1, 1)), ("brake", spaces.Box(-1, 1))]
    ours, swapped = (EnvSpec(spaces.Discrete(2), spaces.Dict(each)) for each in (parts, parts[::-1]))
    stored = EnvSpec.from_json(ours.to_json())
    compare_spaces(stored, ours, "The env")
    with pytest.raises(ConfigError, match=r"in the order \['brake'\], \['wheel'\]"):
        compare_spaces(stored, swapped, "The env")
