"""Evaluation envs in a process of their own, for a simulator of which a process may hold only one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core.envs import PlayableEnvs
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors
from rl.system.process import end_children
from rl.system.remote import Remote
from rl.system.signals import COMPILING, patience


class EnvsInProcess:
    """`timeout` limits the wait for the envs to be built. Whoever plays them watches their steps."""

    def __init__(self, make: Callable[[], PlayableEnvs], timeout: float | None) -> None:
        self._remote = Remote("The simulator", lambda: _Served(make()))
        self._timeout = patience(timeout, COMPILING)
        self.outcomes: dict[int, Outcome] = {}
        self.outcome_keys: Sequence[str] = ()
        try:
            self.spec, self.time_limit = self._asked("facts")
        except BaseException:
            self.close()
            raise

    def _asked(self, method: str, *arguments: Any) -> Any:
        self._remote.ask(method, *arguments)
        return self._remote.answer(self._timeout)

    def _tensors(self, method: str, *arguments: Any) -> Tensors:
        arrays, self.outcomes = self._asked(method, *arguments)
        return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}

    def reset(self, seeds: list[int]) -> Tensors:
        return self._tensors("reset", seeds, self.outcome_keys)

    def step(self, env_actions: Tensor) -> Tensors:
        return self._tensors("step", env_actions.numpy())

    def outcomes_so_far(self, chosen: np.ndarray) -> dict[int, Outcome]:
        return dict(self._asked("outcomes_so_far", chosen))

    def close(self) -> None:
        end_children([self._remote.process], grace=5.0)


class _Served:
    def __init__(self, envs: PlayableEnvs) -> None:
        self._envs, self.outcomes_so_far, self.close = envs, envs.outcomes_so_far, envs.close

    def facts(self) -> Any:
        return self._envs.spec, self._envs.time_limit

    def reset(self, seeds: list[int], outcome_keys: Sequence[str]) -> Any:
        self._envs.outcome_keys = outcome_keys
        return self._answer(self._envs.reset(seeds))

    @torch.no_grad()
    def step(self, actions: np.ndarray) -> Any:
        return self._answer(self._envs.step(torch.from_numpy(actions.copy())))

    def _answer(self, step: Tensors) -> Any:
        return {name: field.numpy() for name, field in step.items()}, self._envs.outcomes
