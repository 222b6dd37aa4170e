"""What an episode's last info says of it, such as whether it was a success."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rl.core.errors import ArgumentError, warn_once

SUCCESS_RATE, UNSHAPED_RETURN = "success_rate", "unshaped_return"
_TAKEN = ("return", "return_std", "shaped_return", "length", "episodes", "env_restarts", "video")

Outcome = dict[str, float]  # Of one episode: the values that its last info had, by their metrics' names.
Totals = dict[str, tuple[float, float]]  # Of several: each value's sum, and how many had it.


def checked_keys(keys: Any) -> tuple[str, ...]:
    """`log.info`."""
    keys = [keys] if isinstance(keys, str) else keys or []
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"log.info must be a list of keys, such as [cost,distance], not {keys!r}.")
    for key in keys:
        if key in (*_TAKEN, "collective_return", "equality", SUCCESS_RATE, UNSHAPED_RETURN):
            raise ArgumentError(f"log.info has {key}, which names another metric. Rename it in the env.")
    return tuple(dict.fromkeys(keys))


def totals(outcomes: Iterable[Outcome]) -> Totals:
    return summed({name: (value, 1) for name, value in outcome.items()} for outcome in outcomes)


def summed(parts: Iterable[Mapping[str, tuple[float, float]]]) -> Totals:
    found: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            if math.isfinite(total):
                before = found.get(name, (0.0, 0))
                found[name] = before[0] + total, before[1] + count
    return found


def note_unmarked_failures(found: Totals, episodes: float) -> None:
    successes, marked = found.get(SUCCESS_RATE, (0, 0))
    if 0 < successes == marked < episodes:
        warn_once(
            "Some episodes end without is_success or success in their info, and success_rate leaves them "
            "out. If they are failures, the rate is too high: make the env give False there."
        )
