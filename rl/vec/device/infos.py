"""What training reads from a batched env's infos and logged numbers, without leaving the device."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core.envs import INFO, InfoShapes, Reports
from rl.core.errors import ConfigError
from rl.core.outcomes import SUCCESS_KEYS, SUCCESS_RATE, info_at, sum_names
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec


class InfoReader:
    """Copies infos into float32 tensors of [env, agent, ...]. `env` is the env's name, for errors."""

    def __init__(self, env: str, spec: EnvSpec, device: torch.device) -> None:
        self._env, self._device, self._is_team = env, device, spec.team is not None
        self._batch = spec.num_envs, spec.num_agents

    def fields(self, infos: Mapping[str, Any], shapes: InfoShapes) -> Tensors:
        """A field for each key of `shapes`, with NaN if the env gave no value."""
        return {
            INFO + key: self._copied(key, infos[key], shape)
            if infos.get(key) is not None
            else torch.full((*self._batch, *shape), torch.nan, dtype=torch.float32, device=self._device)
            for key, shape in shapes.items()
        }

    def outcomes(self, infos: Mapping[str, Any], keys: Sequence[str]) -> Tensors:
        """The success flag and the `keys` that are present, by their metrics' names."""
        found = {}
        for key in SUCCESS_KEYS:
            if self._fitted(infos.get(key), ()) is not None:  # The key may mean something else in this env.
                found[SUCCESS_RATE] = self._copied(key, infos[key], ())
        for key in keys:
            if (value := info_at(infos, key)) is not None:
                found[key] = self._copied(key, value, ())
        return found

    def summed(self, sums: Tensors, infos: Mapping[str, Any], keys: Sequence[str]) -> Tensors:
        """The running episodes' `sums` of the `keys`, with one more step's infos added."""
        sums = dict(sums)
        for key in keys:
            if (value := info_at(infos, key)) is not None:
                given = (values := self._copied(key, value, ()).double()).isfinite()
                total, count = sum_names(key)
                sums[total] = sums[total] + values.masked_fill(~given, 0)
                sums[count] = sums[count] + given.double()
        return sums

    def _fitted(self, value: Any, shape: tuple[int, ...]) -> Tensor | None:
        """A view as [env, agent, *shape], or None. An info with no agent axis holds for a whole team."""
        if not isinstance(value, Tensor):
            return None
        if value.shape == (*self._batch, *shape):
            return value
        if value.shape == (self._batch[0], *shape):
            return value.unsqueeze(1).expand(*self._batch, *shape)
        return None

    def _copied(self, key: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        if (fitted := self._fitted(value, shape)) is None:
            wanted = [*self._batch[: 1 + self._is_team], *shape]
            found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ConfigError(f"{self._env}'s info[{key!r}] must be a tensor of shape {wanted}, not {found}.")
        return fitted.to(self._device, torch.float32, copy=True)


class Reporter:
    """Gathers the outcomes and the logged numbers of a round's steps."""

    def __init__(self, env: str) -> None:
        self._env = env
        self._clear()

    def _clear(self) -> None:
        self._steps: list[Tensors] = []
        self._names: list[str] = []
        self._values: list[Tensor] = []
        self._numbers: list[tuple[str, float]] = []

    def add_step(self, outcomes: Tensors) -> None:
        self._steps.append(outcomes)

    def add_log(self, log: Any, device: torch.device) -> None:
        """Copies all of a step's numbers that are on `device` in one operation."""
        if not isinstance(log, Mapping):
            raise ConfigError(f"{self._env}'s 'log' must be a dict of numbers, not a {type(log).__name__}.")
        tensors = []
        for name, value in log.items():
            if isinstance(value, Tensor) and value.ndim:
                value = value.float().mean()
            if isinstance(value, Tensor) and value.device.type == device.type:
                self._names.append(str(name))
                tensors.append(value)
            elif isinstance(value, (Real, np.bool_, Tensor)):
                self._numbers.append((str(name), float(value)))
            else:
                raise ConfigError(f"{self._env} logs a {type(value).__name__} as {name!r}. Give a number.")
        if tensors:
            self._values.append(torch.stack(tensors).float())

    def take(self) -> Reports:
        """What has been added since the last call."""
        outcomes = {}
        for name, like in {name: value for step in self._steps for name, value in step.items()}.items():
            absent = torch.full_like(like, torch.nan)
            outcomes[name] = torch.stack([step.get(name, absent) for step in self._steps])
        values = torch.cat(self._values) if self._values else None
        reports = Reports(outcomes, self._names, values, self._numbers)
        self._clear()
        return reports
