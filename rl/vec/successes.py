"""Whether an episode was a success at any of its steps, which is how Meta-World counts."""

import contextlib
from typing import Any

import numpy as np

from rl.core.outcomes import SUCCESS_KEYS, SUCCESS_ONCE_RATE, SUCCESS_RATE, Outcome
from rl.envs.contract import BreachError, numbers

_KEYS = (*SUCCESS_KEYS, SUCCESS_ONCE_RATE)  # A team gives the last: the share of its agents that succeeded.


class Successes:
    def __init__(self) -> None:
        self.open: dict[int, float] = {}  # The open episodes that have had one, by sub-env.

    def step(
        self,
        infos: dict[str, Any],
        first: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        outcomes: dict[int, Outcome],
    ) -> None:
        """Takes a step's infos, and adds to the `outcomes` of the episodes that it ended."""
        for key in _KEYS:
            if key in infos:
                self._note(infos[key], infos.get(f"_{key}"))
        if not (self.open or outcomes) or b"\1" not in (marked := first | terminated | truncated).tobytes():
            return
        self.add_to(outcomes, terminated | truncated)
        for index in marked.nonzero()[0].tolist():  # A reset's info is of no step.
            self.open.pop(index, None)

    def add_to(self, outcomes: dict[int, Outcome], ended: np.ndarray) -> dict[int, Outcome]:
        for index in ended.nonzero()[0].tolist():
            if index in self.open or SUCCESS_RATE in outcomes.get(index, ()):
                outcomes.setdefault(index, {})[SUCCESS_ONCE_RATE] = self.open.get(index, 0.0)
        return outcomes

    def _note(self, values: Any, given: Any) -> None:
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
            found = [(index, values.item(index)) for index in values.nonzero()[0].tolist()]
        else:
            found = []
            for index, value in enumerate(values if isinstance(values, list) or np.ndim(values) else ()):
                with contextlib.suppress(BreachError):  # It may mean something else in this env.
                    found += [] if value is None else [(index, numbers("", value).item())]
        for index, value in found:
            if value > self.open.get(index, 0) and (given is None or given[index]):
                self.open[index] = min(float(value), 1.0)
