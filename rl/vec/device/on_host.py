"""Batched envs for the evaluator, whose policy acts on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.core.rows import Tensors
from rl.vec.device import make_device_envs


class EnvsOnHost:
    """Steps the envs on `device`, which a simulator may need, and returns their steps on the CPU."""

    def __init__(self, env: Callable[..., Any], device: torch.device, num_envs: int) -> None:
        self._envs, self._device = make_device_envs(env, device, num_envs), device
        self.spec, self.time_limit, self.close = self._envs.spec, self._envs.time_limit, self._envs.close
        self.outcomes, self.outcome_keys = self._envs.outcomes, self._envs.outcome_keys
        self.outcomes_so_far = self._envs.outcomes_so_far

    def reset(self, seeds: list[int]) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.reset(seeds).items()}

    def step(self, env_actions: Tensor) -> Tensors:
        return {name: field.cpu() for name, field in self._envs.step(env_actions.to(self._device)).items()}
