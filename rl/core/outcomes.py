"""Episodes' outcomes: values from an episode's last info, such as its success, and sums over its infos."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rl.core.errors import ArgumentError

SUCCESS_KEYS = ("success", "is_success")
RATES = SUCCESS_ONCE_RATE, SUCCESS_RATE = "success_once_rate", "success_rate"  # At any step; at the last.
UNSHAPED_RETURN, CUT_EPISODES = "unshaped_return", "cut_episodes"
TEAM_METRICS = ("collective_return", "equality")
_TAKEN = ("return", "return_std", "shaped_return", "length", "episodes", "env_restarts", "video")

Outcome = dict[str, float]  # One episode's values, by their metrics' names.
Totals = dict[str, tuple[float, float]]  # Each value's sum over episodes, and how many episodes had it.


class Sum(str):
    """Among `outcome_keys`, asks for `KEY_sum`: info[KEY], summed over an episode's steps.

    `KEY_count` comes with it: the number of steps that gave a finite value. Other steps add nothing.
    """


def sum_names(key: str) -> tuple[str, str]:
    return f"{key}_sum", f"{key}_count"


def last_keys(outcome_keys: Iterable[str]) -> tuple[str, ...]:
    """The keys that are read from an episode's last info."""
    return tuple(key for key in outcome_keys if not isinstance(key, Sum))


def summed_keys(outcome_keys: Iterable[str]) -> tuple[str, ...]:
    """The keys that are summed over an episode's infos."""
    return tuple(key.removesuffix("_sum") for key in outcome_keys if isinstance(key, Sum))


def info_at(info: Any, key: str) -> Any:
    """`info[key]`, or None. A dotted key may be a path into nested infos."""
    for part in [key] if key in info else key.split("."):
        info = info.get(part) if isinstance(info, Mapping) else None
    return info


def _listed(name: str, keys: Any) -> tuple[str, ...]:
    keys = [keys] if isinstance(keys, str) else keys or []
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"{name} must be a list of keys, such as [cost,distance], not {keys!r}.")
    return tuple(dict.fromkeys(keys))


def checked_keys(keys: Any) -> tuple[str, ...]:
    """Checks the value of `log.info`, and returns its keys."""
    for key in (listed := _listed("log.info", keys)):
        if key in (*_TAKEN, *TEAM_METRICS, *RATES, UNSHAPED_RETURN, CUT_EPISODES):
            raise ArgumentError(f"log.info has {key}, which names another metric. Rename it in the env.")
    return listed


def checked_sums(keys: Any, log_info: tuple[str, ...]) -> tuple[str, ...]:
    """Checks the value of `log.info_sum`, and returns its keys."""
    for key in (listed := _listed("log.info_sum", keys)):
        for name in set(sum_names(key)).intersection(log_info):
            raise ArgumentError(f"log.info has {name}, which log.info_sum=[{key}] logs too. Leave one out.")
    return listed


def absent_keys(keys: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys of `log.info` that no row has, for training or for any evaluation env."""
    names = {name for row in rows for name in row if name.startswith(("train/", "eval/"))}
    if names.isdisjoint(("train/length", "eval/length")):  # No episode has ended, so none could have a key.
        return []
    return [key for key in keys if not any(name.endswith(f"/{key}") for name in names)]


def absent_sums(keys: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys of `log.info_sum` that no step of a logged episode gave."""
    positive = ({name: value for name, value in row.items() if value} for row in rows)
    absent = absent_keys([sum_names(key)[1] for key in keys], positive)
    return [name.removesuffix("_count") for name in absent]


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
