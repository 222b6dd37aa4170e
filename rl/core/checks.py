"""Argument checks. Each takes a name and a value, and returns the converted value or raises `ArgumentError`.

Call a check directly, or put it in an annotation and let `checked` call it:

    @checked
    def __init__(self, gamma: Share = 0.99, atoms: Annotated[int, at_least(2)] = 51) -> None: ...
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection
from numbers import Real
from types import NoneType
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

from rl.core.errors import ArgumentError, suggestion

Check = Callable[[str, Any], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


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


def at_least(least: int) -> Check:
    """The check for an integer with this lower bound."""
    return functools.partial(whole, least=least)


def between(least: float, most: float) -> Check:
    return functools.partial(number, least=least, most=most)


def choice(*choices: str) -> Check:
    return functools.partial(one_of, choices=choices)


Count = Annotated[int, whole]  # 1, 2, 3, ...
Whole = Annotated[int, at_least(0)]  # 0, 1, 2, ...
Number = Annotated[float, number]  # Any finite number.
Positive = Annotated[float, positive]
NotNegative = Annotated[float, not_negative]
Share = Annotated[float, share]  # In [0, 1].
PositiveShare = Annotated[float, positive_share]  # In (0, 1].
Flag = Annotated[bool, flag]


def checked(function: _Function) -> _Function:
    """Passes each given argument through the check in its annotation. `Positive | None` also allows None.

    The function keeps its signature. Defaults, and arguments with ordinary annotations, are not checked.
    """
    hints = get_type_hints(function, include_extras=True)
    checks = {name: check for name, hint in hints.items() if (check := _check_in(hint))}
    positional = inspect.getfullargspec(function).args

    def converted(name: str, value: Any) -> Any:
        return checks[name](name, value) if name in checks else value

    @functools.wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        named, rest = map(converted, positional, args), args[len(positional) :]
        return function(*named, *rest, **{name: converted(name, value) for name, value in kwargs.items()})

    vars(with_checks)["argument_checks"] = checks
    return cast(_Function, with_checks)


def annotated_check(kind: type, name: str) -> Check | None:
    """The check for `name` in the nearest class: in a `checked` constructor, or on an attribute."""
    for base in kind.__mro__:
        arguments: dict[str, Check] = getattr(vars(base).get("__init__"), "argument_checks", {})
        if check := arguments.get(name) or _check_in(inspect.get_annotations(base).get(name)):
            return check
    return None


def _check_in(hint: Any) -> Check | None:
    parts = get_args(hint)
    if get_origin(hint) is Annotated:
        return next(filter(callable, parts[1:]), None)
    if len(parts) == 2 and parts[1] is NoneType and (check := _check_in(parts[0])):
        return lambda name, value: None if value is None else check(name, value)
    return None
