"""Episodes' outcomes: values from an episode's last info, such as whether it was a success."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rl.core.errors import ArgumentError

SUCCESS_KEYS = ("success", "is_success")
RATES = SUCCESS_ONCE_RATE, SUCCESS_RATE = "success_once_rate", "success_rate"  # At any step; at the last.
UNSHAPED_RETURN, CUT_EPISODES = "unshaped_return", "cut_episodes"
_TAKEN = ("return", "return_std", "shaped_return", "length", "episodes", "env_restarts", "video")

Outcome = dict[str, float]  # One episode's values, by their metrics' names.
Totals = dict[str, tuple[float, float]]  # Each value's sum over episodes, and how many episodes had it.


def checked_keys(keys: Any) -> tuple[str, ...]:
    """Checks the value of `log.info`, and returns its keys."""
    keys = [keys] if isinstance(keys, str) else keys or []
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"log.info must be a list of keys, such as [cost,distance], not {keys!r}.")
    for key in keys:
        if key in (*_TAKEN, "collective_return", "equality", *RATES, UNSHAPED_RETURN, CUT_EPISODES):
            raise ArgumentError(f"log.info has {key}, which names another metric. Rename it in the env.")
    return tuple(dict.fromkeys(keys))


def absent_keys(keys: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys of `log.info` that no row has, for training or for any evaluation env."""
    names = {name for row in rows for name in row if name.startswith(("train/", "eval/"))}
    return [key for key in keys if not any(name.endswith(f"/{key}") for name in names)]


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


def with_failures(row: dict[str, float], known: Iterable[str]) -> dict[str, float]:
    """Adds success rates of 0 to an evaluation's row, for envs that have had a rate and lack one now.

    `known` has the names of earlier metrics, such as eval/success_rate.
    """
    envs = [key.rpartition("/")[0] for key in (*known, *row) if key.rpartition("/")[2] in RATES]
    missing = [f"{env}/{name}" for env in envs for name in RATES if f"{env}/return" in row]
    return row | {key: row.get(key, 0.0) for key in missing}
