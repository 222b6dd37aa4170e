"""Batched envs for the evaluator, whose policy acts on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core.outcomes import SUCCESS_ONCE_RATE, SUCCESS_RATE, Outcome
from rl.core.rows import FINAL, Tensors, without_finals
from rl.vec.device import make_device_envs
from rl.vec.device.building import Seeded


class EnvsOnHost:
    """Steps the envs on `device`, which a simulator may need, and returns their steps on the CPU."""

    def __init__(self, env: Callable[..., Any] | Seeded, device: torch.device, num_envs: int) -> None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # A new process starts on the first GPU.
        self._envs, self._device = make_device_envs(env, device, num_envs), device
        self.spec, self.time_limit, self.close = self._envs.spec, self._envs.time_limit, self._envs.close
        self.outcomes: dict[int, Outcome] = {}
        self.outcome_keys: Sequence[str] = ()

    def reset(self, seeds: list[int]) -> Tensors:
        self._envs.outcome_keys, self.outcomes = self.outcome_keys, {}
        self._latest: dict[str, np.ndarray] = {}  # [env, agent]
        # Each episode's highest success flag, or NaN until it has had one.
        self._highest = np.full((self.spec.num_envs, self.spec.num_agents), np.nan)
        return _on_cpu(self._envs.reset(seeds))

    def step(self, env_actions: Tensor) -> Tensors:
        self._whole_step = self._envs.step(env_actions.to(self._device))
        step = _on_cpu(self._whole_step)
        self._latest = {name: steps[0].cpu().numpy() for name, steps in self._envs.reports().outcomes.items()}
        self._highest = np.fmax(self._highest, np.clip(self._latest.get(SUCCESS_RATE, np.nan), 0, 1))
        ended = (step["terminated"] | step["truncated"]).all(-1).numpy()
        self.outcomes = self.outcomes_so_far(ended)
        self._highest[ended] = np.nan
        return step

    @property
    def finals(self) -> Tensors:
        """The last step's `final` fields."""
        return {name: field.cpu() for name, field in self._whole_step.items() if name.startswith(FINAL)}

    def outcomes_so_far(self, chosen: np.ndarray) -> dict[int, Outcome]:
        means = {
            n: by_agent.mean(-1)
            for n, by_agent in (self._latest | {SUCCESS_ONCE_RATE: self._highest}).items()
        }
        return {
            index: {
                name: float(values[index]) for name, values in means.items() if np.isfinite(values[index])
            }
            for index in np.flatnonzero(chosen).tolist()
        }


def _on_cpu(step: Tensors) -> Tensors:
    return {name: field.cpu() for name, field in without_finals(step).items()}
