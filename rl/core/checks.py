"""Argument checks. Each returns the value in its proper type or raises `ArgumentError`."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

from rl.core.errors import ArgumentError, suggestion


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole(name: str, value: Any, least: int = 1) -> int:
    """An integer, which may be written like `1e5`."""
    if not _is_number(value) or value != int(value) or value < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not _is_number(value) or not least <= value <= most:
        if most < math.inf:
            wanted = f"a number from {least:g} to {most:g}"
        else:
            wanted = f"a number of at least {least:g}" if least > -math.inf else "a finite number"
        raise ArgumentError(f"{name} must be {wanted}, not {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not _is_number(value) or value <= 0:
        raise ArgumentError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def share(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def positive_share(name: str, value: Any) -> float:
    return share(name, positive(name, value))


def not_negative(name: str, value: Any) -> float:
    return number(name, value, 0)


def optional_positive(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be true or false, not {value!r}.")
    return value


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}. {suggestion(str(value), choices)}")
    return value
