"""Numbers that change over a run."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rl.core import checks
from rl.core.changes import Key

_SHAPES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 * (1.0 + math.cos(math.pi * done)),
}


class Schedule(nn.Module):
    """A value that is constant or falls from `start` to 0. As a tensor, it can change under `compile`."""

    value: Tensor

    def __init__(self, name: str, start: float, shape: str) -> None:
        """`name` and `name_schedule` are the config keys that error messages name."""
        super().__init__()
        self._name, self.start = name, checks.positive(name, start)
        self._shape = checks.one_of(f"{name}_schedule", shape, _SHAPES)
        self.register_buffer("value", torch.tensor(self.start), persistent=False)

    @staticmethod
    def keys_of(*schedules: "Schedule") -> dict[str, Key]:
        """The changeable keys NAME and NAME_schedule, which set all of these schedules. NAME may become 0."""
        name = schedules[0]._name
        return {
            name: Key([(each, "level") for each in schedules], checks.not_negative),
            f"{name}_schedule": Key([(each, "_shape") for each in schedules], checks.choice(*_SHAPES)),
        }

    @property
    def level(self) -> float:
        """The same as `start`, but setting it changes a constant schedule's value at once."""
        return self.start

    @level.setter
    def level(self, start: float) -> None:
        self.start = start
        if self._shape == "constant":
            self.set(0.0)

    def set(self, done: float) -> None:
        """Sets the value for the share `done` of the run. Agents call this once a round."""
        value = self._buffers["value"]  # A tenth of the time that `self.value` takes.
        assert value is not None
        set_to(value, float(np.float32(self.start * _SHAPES[self._shape](min(done, 1.0)))))


def set_to(tensor: Tensor, number: float) -> None:
    """`fill_` for one element. On a CPU it skips an unchanged value, since reading is much faster."""
    if not tensor.is_cpu or tensor.item() != number:
        tensor.fill_(number)


def ramp(start: float, end: float, done: float, over: float = 1.0) -> float:
    """A straight line that reaches `end` when `done` reaches `over`, and stays there."""
    return end if done >= over else start + (end - start) * done / over
