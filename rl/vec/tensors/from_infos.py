"""What training reads from a vector env's infos: fields of a step, and the outcomes of episodes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl.core.envs import INFO, InfoShapes
from rl.core.errors import SubEnvContractError
from rl.core.outcomes import (
    SUCCESS_KEYS,
    SUCCESS_ONCE_RATE,
    SUCCESS_RATE,
    UNSHAPED_RETURN,
    Outcome,
    last_keys,
)
from rl.core.spec import EnvSpec
from rl.envs.checks.api import BreachError, numbers

_ALWAYS_READ = {"success": SUCCESS_RATE, "is_success": SUCCESS_RATE, UNSHAPED_RETURN: UNSHAPED_RETURN}


def info_fields(infos: dict[str, Any], shapes: InfoShapes, spec: EnvSpec) -> dict[str, np.ndarray]:
    """A field [env, agent, ...] for each key of `shapes`, with NaN where a sub-env gave no value."""
    fields = {}
    for key, shape in shapes.items():
        fields[INFO + key] = field = np.full((spec.num_envs, spec.num_agents, *shape), np.nan, np.float32)
        if key not in infos:
            continue
        values, given = infos[key], np.asarray(infos.get(f"_{key}", np.ones(spec.num_envs, bool)))
        if f"__{key}" in infos:  # A sub-env's `_key` has replaced the mask of `key`.
            cause = f"gave info[{'_' + key!r}], which hides who gave info[{key!r}]. Rename one."
            raise SubEnvContractError(int(infos[f"__{key}"].argmax()), cause)
        target = field if spec.team else field[:, 0]
        if type(values) is np.ndarray and values.dtype.kind in "biuf" and values.shape == target.shape:
            target[given] = values[given]
            continue
        for index in np.flatnonzero(given).tolist():
            value = dict.fromkeys(values, ...) if isinstance(values, dict) else values[index]
            try:
                target[index] = numbers(f"info[{key!r}]", value, target.shape[1:])
            except BreachError as breach:
                raise SubEnvContractError(index, f"{breach.what}.") from None
    return fields


def outcomes(infos: dict[str, Any], ended: np.ndarray, keys: Sequence[str]) -> dict[int, Outcome]:
    """The success flag, the unshaped return and the `keys`, for each sub-env whose episode has ended."""
    if not keys and infos.keys().isdisjoint(_ALWAYS_READ):
        return {}
    found: dict[int, Outcome] = {}
    for index in np.flatnonzero(ended).tolist():
        outcome = found.setdefault(index, {})
        for key, name in _ALWAYS_READ.items():
            with contextlib.suppress(BreachError):  # The key may mean something else in this env.
                outcome |= number(infos, key, index, name)
        try:
            for key in last_keys(keys):
                outcome |= number(infos, key, index, key)
        except BreachError as breach:
            raise SubEnvContractError(index, f"{breach.what}. log.info takes numbers.") from None
    return found


def column(infos: Any, key: str) -> tuple[Any, Any]:
    """All sub-envs' values of a key, or None, and a mask of those that gave one, or True.

    A dotted key may be a path into nested infos.
    """
    given: Any = True
    for part in [key] if key in infos else key.split("."):
        if not isinstance(infos, dict) or part not in infos:
            return None, given
        if f"_{part}" in infos:
            given = np.logical_and(given, infos[f"_{part}"])
        infos = infos[part]
    return None if np.isscalar(infos) else infos, given  # A scalar describes the whole batch, and no episode.


def number(infos: Any, key: str, index: int, name: str) -> Outcome:
    """`{name: number}` from one sub-env's info, or nothing."""
    values, given = column(infos, key)
    if values is None or not (given is True or given[index]):
        return {}
    value: Any = dict.fromkeys(values, ...) if isinstance(values, dict) else values[index]
    if value is None:
        return {}
    return {name: float(numbers(f"info[{key!r}]", value).item())}


# A team reports SUCCESS_ONCE_RATE itself: the share of its agents that succeeded.
_SUCCESS_FLAGS = (*SUCCESS_KEYS, SUCCESS_ONCE_RATE)


class Successes:
    """Tracks whether an episode was a success at any of its steps, which is how Meta-World counts."""

    def __init__(self) -> None:
        # By sub-env: the highest flag of each running episode that has had one.
        self.open: dict[int, float] = {}

    def step(
        self,
        infos: dict[str, Any],
        first: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        outcomes: dict[int, Outcome],
    ) -> None:
        """Takes a step's infos, and adds to the `outcomes` of the episodes that it ended."""
        for key in _SUCCESS_FLAGS:
            if key in infos:
                self._note(infos[key], infos.get(f"_{key}"))
        if not (self.open or outcomes) or b"\1" not in (marked := first | terminated | truncated).tobytes():
            return
        self.add_to(outcomes, terminated | truncated)
        for index in marked.nonzero()[0].tolist():  # A flag in a reset's info does not count.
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
                with contextlib.suppress(BreachError):  # The key may mean something else in this env.
                    found += [] if value is None else [(index, numbers("", value).item())]
        for index, value in found:
            if value > self.open.get(index, 0) and (given is None or given[index]):
                self.open[index] = min(float(value), 1.0)
