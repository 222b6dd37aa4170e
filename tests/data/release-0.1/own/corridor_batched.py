"""The corridor for vec=gpu. It has its own file so that env processes need not import torch."""

import torch
from corridor import Corridor
from torch import Tensor

from rl.envs.batched import TorchEnv


class BatchedCorridor(TorchEnv):
    num_uniforms = 1

    def __init__(self, length: int, max_episode_steps: int) -> None:
        single = Corridor(length)
        self.observation_space, self.action_space = single.observation_space, single.action_space
        self.length, self.max_episode_steps = length, max_episode_steps

    def start(self, uniforms: Tensor) -> dict[str, Tensor]:
        return {"position": (uniforms[:, 0] * self.length).floor()}

    def advance(
        self, state: dict[str, Tensor], actions: Tensor, uniforms: Tensor
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        position = (state["position"] + 2 * actions - 1).clamp_min(0)
        return {"position": position}, -torch.ones_like(position), position == self.length

    def observe(self, state: dict[str, Tensor]) -> Tensor:
        return state["position"].unsqueeze(-1)
