"""Numbers that change over a run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl.core import checks
from rl.core.changes import Key
from rl.core.errors import ArgumentError

_SHAPES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: through((1.0, 0.0), done),
    "cosine": lambda done: 0.5 * (1.0 + math.cos(math.pi * done)),
}
ADAPTIVE = "adaptive"
WITH_ADAPTIVE = (*_SHAPES, ADAPTIVE)


class Schedule(nn.Module):
    """A value that is constant or falls from `start` to 0. As a tensor, it can change under `compile`."""

    value: Tensor
    _trained = ""  # As in `Key`. Otherwise the agent has the key as an attribute, which a resume assigns.

    def __init__(self, name: str, start: float, shape: str) -> None:
        """`name` and `name_schedule` are the config keys that error messages name."""
        super().__init__()
        self._name, self.start = name, checks.positive(name, start)
        self._shape = self._checked_shape(f"{name}_schedule", shape)
        self.register_buffer("value", torch.tensor(self.start), persistent=False)

    @staticmethod
    def keys_of(*schedules: "Schedule") -> dict[str, Key]:
        """The changeable keys NAME and NAME_schedule, which set all of these schedules. NAME may become 0."""
        first, levels = schedules[0], [(each, "level") for each in schedules]
        return {
            first._name: Key(levels, first._checked_level, not first._trained, first._trained),
            f"{first._name}_schedule": Key([(each, "_shape") for each in schedules], first._checked_shape),
        }

    @staticmethod
    def _checked_level(name: str, level: Any) -> float:
        return checks.not_negative(name, level)

    @staticmethod
    def _checked_shape(name: str, shape: Any) -> str:
        if shape == ADAPTIVE:
            raise ArgumentError(
                f"{name} cannot be adaptive here: only the learning rate of PPO, IPPO and MAPPO follows the "
                f"KL, and only from a run's start. Choose from: {', '.join(_SHAPES)}."
            )
        return checks.one_of(name, shape, _SHAPES)

    @property
    def is_constant(self) -> bool:
        return self._shape == "constant"

    @property
    def level(self) -> float:
        """The same as `start`, but setting it changes a constant or adaptive value at once."""
        return self.start

    @level.setter
    def level(self, start: float) -> None:
        self.start = start
        if self._shape in ("constant", ADAPTIVE):
            self.value.fill_(start)

    def set(self, done: float) -> None:
        """Sets the value for the share `done` of the run. Agents call this once a round."""
        value = self._buffers["value"]  # A tenth of the time that `self.value` takes.
        assert value is not None
        set_to(value, float(np.float32(self.start * _SHAPES[self._shape](min(done, 1.0)))))


class AdaptiveRate(Schedule):
    """A learning rate that keeps the policy's KL near a desired one (Rudin et al., 2021).

    Checkpoints hold its value. Assigning its key sets the value, which adapts on from there.
    """

    LEAST, MOST, FACTOR = 1e-5, 1e-2, 1.5
    _trained = "with agent.learning_rate_schedule=adaptive"
    has_followed: Tensor
    is_held = False  # Whether `follow` leaves the rate alone.

    def __init__(self, start: float) -> None:
        super().__init__("learning_rate", self._checked_level("learning_rate", start), ADAPTIVE)
        self.register_buffer("value", self.value, persistent=True)
        self.register_buffer("has_followed", torch.tensor(False), persistent=False)

    @staticmethod
    def _checked_level(name: str, level: Any) -> float:
        least, most = AdaptiveRate.LEAST, AdaptiveRate.MOST
        if not least <= (rate := checks.number(name, level)) <= most:
            raise ArgumentError(
                f"{name} is {rate:g}, but an adaptive rate stays from {least:g} to {most:g}. Start it there."
            )
        return rate

    @staticmethod
    def _checked_shape(name: str, shape: Any) -> str:
        if shape != ADAPTIVE:
            raise ArgumentError(
                f"{name} cannot change from adaptive in mid-run. Give it on the command line."
            )
        return ADAPTIVE

    def set(self, done: float) -> None:
        """The share of the run plays no part."""

    def follow(self, kl: Tensor, desired: float) -> None:
        """Lowers the rate if `kl` is over twice the desired one, and raises it if under half."""
        rate = self.value
        self.has_followed.fill_(True)
        if self.is_held:
            return
        # Before a round's first step the KL may be 0 but for rounding, which says nothing about the rate.
        raised = (rate * self.FACTOR).where((kl < desired / 2) & (kl > 1e-10), rate)
        rate.copy_((rate / self.FACTOR).where(kl > 2 * desired, raised).clamp(self.LEAST, self.MOST))


def set_to(tensor: Tensor, number: float) -> None:
    """`fill_` for one element. On a CPU it skips an unchanged value, since reading is much faster."""
    if not tensor.is_cpu or tensor.item() != number:
        tensor.fill_(number)


def through(values: Sequence[float], done: float) -> float:
    """Straight lines through `values`, which are evenly spaced as `done` goes from 0 to 1."""
    place = min(done, 1.0) * (len(values) - 1)
    start, end, share = values[math.floor(place)], values[math.ceil(place)], place % 1
    # Rounding must not pass either end, which may be the key's bound.
    return min(max(start * (1 - share) + end * share, min(start, end)), max(start, end))


def ramp(start: float, end: float, done: float, over: float = 1.0) -> float:
    """A straight line that reaches `end` when `done` reaches `over`, and stays there."""
    return end if done >= over else start + (end - start) * done / over
