"""Gymnasium's Pendulum for evaluation, with all sub-envs in one call.

Its `step` is NumPy code with no branch, so it also takes a state with a column for each sub-env. That gives
the same observations and rewards, and spares the 10 us of NumPy's overhead that each single step costs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.envs.config_wrappers import Wrapped
from rl.envs.gym import find_spec, make_gym
from rl.system.recipe import Recipe
from rl.vec.tensors import VectorTensors

_ENTRY_POINT = "gymnasium.envs.classic_control.pendulum:PendulumEnv"


def is_plain_pendulum(env: Wrapped) -> bool:
    """Whether the recipe makes Gymnasium's Pendulum under its time limit, with no other wrapper or key."""
    if env.wrappers or not isinstance(env.make, Recipe) or env.make.target is not make_gym:
        return False
    keys: dict[str, Any] = {"frame_stack": 1} | dict(env.make.arguments)
    spec, kwargs = find_spec(keys.pop("id")), keys.pop("kwargs", None) or {}
    is_plain = keys.pop("frame_stack") == 1 and not any(keys.values()) and kwargs.keys() <= {"g"}
    return is_plain and spec.id == "Pendulum-v1" and spec.entry_point == _ENTRY_POINT


class Pendulums(VectorTensors):
    """Plays one episode in each sub-env after a `reset`. They all end together, at the time limit."""

    def __init__(self, make: Wrapped, num_envs: int) -> None:
        env = make()
        super().__init__(EnvSpec(env.observation_space, env.action_space, num_envs), torch.device("cpu"))
        self._env: Any = env.unwrapped
        self.time_limit, self.close = env.spec.max_episode_steps, env.close
        self._no = np.zeros(num_envs, np.bool_)

    def reset(self, seeds: list[int]) -> Tensors:
        starts = [(self._env.reset(seed=seed)[0], self._env.state) for seed in seeds]
        observations, states = zip(*starts, strict=True)
        self._env.state, self._steps = np.stack(states, 1), 0
        return self._tensors(self._first_arrays(np.stack(observations), {}))

    def step(self, env_actions: Tensor) -> Tensors:
        observations, rewards, *_ = self._env.step(env_actions.numpy()[:, 0].T.astype(np.float32))
        self._steps += 1
        truncated = np.full_like(self._no, self._steps == self.time_limit)
        self._note_outcomes({}, truncated)
        return self._tensors(self._arrays(observations.T.copy(), rewards, self._no, truncated, self._no, {}))
