"""A rollout on Gymnasium envs that stays in NumPy: compiled acting reads and writes its arrays in place.

Compiled code pushes torch's code out of the processor's caches, so each torch call would cost 10 to 30 us.
"""

from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.compile.accelerator import Step
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors
from rl.system.shared import Arrays, packed_offsets


def as_row(step: dict[str, Any], actions: Any, carry: dict[str, Any]) -> dict[str, Any]:
    """The fields of one row or many: what the envs gave, the chosen actions, and the policy's memory."""
    return step | {"actions": actions} | {f"carry.{name}": field for name, field in carry.items()}


class NumpyRollout:
    """`advance` is the policy's compiled `advance`, and `envs` must have `step_arrays`."""

    def __init__(self, advance: Step, envs: Any, step: Tensors, carry: Tensors, beats: Any) -> None:
        self._advance, self._envs, self._beats = advance, envs, beats
        self.step, self.carry = _arrays(step), _arrays(carry)
        self._names: list[str] = []
        self._on_arrays: Any = None
        self._places: list[tuple[str, tuple[int, ...], np.dtype[Any], int]] = []

    def collect(self, noises: Tensor, outcomes: list[Outcome]) -> tuple[Arrays, float]:
        """Returns the rows and the seconds spent in the envs. Appends to `outcomes`."""
        envs, step, carry, in_envs = self._envs, self.step, self.carry, 0.0
        rows: Arrays = {}
        for time, noise in enumerate(every := noises.numpy()):
            actions, env_actions, next_carry = self._act(step, carry, noise)
            rows = rows or self._blank_rows(len(every) + 1, actions)
            _write(rows, time, step, carry)
            rows["actions"][time] = actions
            acted = perf_counter()
            step, carry = envs.step_arrays(env_actions), next_carry
            in_envs += perf_counter() - acted
            if envs.outcomes:
                outcomes += envs.outcomes.values()
            self._beats[0] += 1
        _write(rows, -1, step, carry)
        rows["actions"][-1] = 0
        self.step, self.carry = step, carry
        return rows, in_envs

    def _act(self, step: Arrays, carry: Arrays, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, Arrays]:
        """Calls the compiled code on the arrays, or goes through torch to compile it for these fields."""
        names = [*step, *carry]
        if (
            names != self._names
            or self._on_arrays is None
            or (result := self._on_arrays([*step.values(), *carry.values(), noise])) is None
        ):
            given = tensors(step), tensors(carry), torch.from_numpy(noise)
            self._on_arrays, self._names = self._advance.on_arrays(*given), names
            actions, env_actions, next_carry = self._advance(*given)
            return actions.numpy(), env_actions.numpy(), _arrays(next_carry)
        return result[0], result[1], carry and {name: field.copy() for name, field in result[2].items()}

    def _blank_rows(self, count: int, actions: np.ndarray) -> Arrays:
        """Allocates through torch, which aligns its memory. Rounding can depend on the alignment."""
        if not self._places:
            like = as_row(self.step, actions, self.carry)
            shapes = {name: ((count, *field.shape), field.dtype) for name, field in like.items()}
            *starts, self._size = packed_offsets(shapes)
            self._places = [(name, *shapes[name], start) for name, start in zip(shapes, starts, strict=True)]
        memory = torch.empty(self._size, dtype=torch.uint8).numpy()
        return {name: np.ndarray(shape, dtype, memory, start) for name, shape, dtype, start in self._places}


def _write(rows: Arrays, time: int, step: Arrays, carry: Arrays) -> None:
    for name, field in step.items():
        rows[name][time] = field
    for name, field in carry.items():
        rows[f"carry.{name}"][time] = field


def _arrays(fields: Tensors) -> Arrays:
    return {name: field.numpy() for name, field in fields.items()}


def tensors(arrays: Arrays) -> Tensors:
    return dict(zip(arrays, map(torch.from_numpy, arrays.values()), strict=True))
