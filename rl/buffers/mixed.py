"""Batches from a dataset, alone or together with the run's own steps."""

from typing import Any

import torch
from torch import Tensor

from rl.core.agent import Accelerate, Buffer, Progress, add_round
from rl.core.rows import Tensors, Windows

_FROM_THE_FILES = ("ring", "queue", "episodes")  # Parts of a buffer's state that loading the dataset makes.


class MixedBuffer:
    """A batch's first `data_count` samples come from `data`, and the rest from `online`, if there is one.

    Both are buffers of the configured kind. `data` is full, and is never added to.
    """

    def __init__(self, data: Buffer, online: Buffer | None, data_count: int) -> None:
        self.data, self.online, self._data_count = data, online, data_count
        self.device, self.info_keys = data.device, getattr(data, "info_keys", ())
        self.rollout: Tensors = {}
        self.steps_added = 0

    @property
    def parts(self) -> list[Any]:
        return [self.data] if self.online is None else [self.data, self.online]

    @property
    def as_sampled(self) -> Tensors:
        return getattr(self.online, "as_sampled", self.rollout)

    def add(self, rows: Tensors, progress: Progress) -> None:
        self.rollout = rows
        self.steps_added += progress.new_steps
        if hasattr(self.data, "begin_round"):
            self.data.begin_round(progress)
        if self.online is not None:
            add_round(self.online, rows, progress)

    def set_gamma(self, gamma: float) -> None:
        for part in self.parts:
            part.set_gamma(gamma)

    def set_n_step(self, n_step: int) -> None:
        for part in self.parts:
            part.set_n_step(n_step)

    def sample(self) -> tuple[Any, Tensor]:
        if self.online is None:
            return self.data.sample()
        (data, data_slots), (online, online_slots) = self.data.sample(), self.online.sample()
        return _joined(data, online), torch.cat([data_slots.to(online_slots.device), online_slots])

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None:
        count = self._data_count
        if self.online is None or td_errors is None or td_errors.shape[:1] != slots.shape:
            self.data.update_priorities(slots, td_errors)  # A prioritized buffer explains what is missing.
        else:
            self.data.update_priorities(slots[:count].to(self.data.device), td_errors[:count])
            self.online.update_priorities(slots[count:], td_errors[count:])

    def accelerate(self, wrap: Accelerate) -> None:
        for part in self.parts:
            part.accelerate(wrap)

    def state_dict(self) -> dict[str, Any]:
        """Without the dataset's rows, which a resume reads again."""
        return {
            "steps_added": self.steps_added,
            "data": {
                name: part for name, part in self.data.state_dict().items() if name not in _FROM_THE_FILES
            },
            "online": None if self.online is None else self.online.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_added = state["steps_added"]
        self.data.load_state_dict(self.data.state_dict() | state["data"])
        if self.online is not None:
            self.online.load_state_dict(state["online"])


def _joined(data: Any, online: Any) -> Any:
    """Two `Transitions` or two `Windows` as one. A dataset gets zeros for any `final` fields."""
    axis, count = int(isinstance(online, Windows)), len(data.weights)

    def fields(theirs: Tensors, ours: Tensors) -> Tensors:
        both = {}
        for name, field in ours.items():
            if name not in theirs:
                theirs[name] = field.new_zeros(*field.shape[:axis], count, *field.shape[axis + 1 :])
            both[name] = torch.cat([theirs[name], field], axis)
        return both

    parts = (
        fields(theirs, ours) if isinstance(ours, dict) else torch.cat([theirs, ours], axis)
        for theirs, ours in zip(data[:-1], online[:-1], strict=True)
    )
    return online._make((*parts, torch.cat([data.weights, online.weights])))
