"""A task with a cost, for lagrangian_ppo.py."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, zeros_like

from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv


class Cart(TorchEnv):
    """Each step pays the cart's speed and costs its square, and the speed lags behind the throttle.

    So an episode that costs 25 earns at most 50, at a steady speed of 0.5.
    """

    observation_space = action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps, num_uniforms = 100, 1

    def start(self, uniforms: Tensor) -> Tensors:
        return {"speed": uniforms[:, 0]}

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Any, ...]:
        speed = 0.8 * state["speed"] + 0.2 * actions[:, 0].clamp(-1, 1)
        return {"speed": speed}, speed, zeros_like(speed).bool(), {"cost": speed.square()}

    def observe(self, state: Tensors) -> Tensor:
        return state["speed"].unsqueeze(-1)
