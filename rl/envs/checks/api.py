"""Checks that an env's `reset` and `step` take and return what Gymnasium's API says."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.core.errors import ManyfoldError
from rl.envs.wrapper_stack import is_library, layers

_BOOLS = (bool, np.bool_)
_FIXES = {
    "reset": "Write `def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, "
    "and return (observation, info)",
    "step": "Return (observation, reward, terminated, truncated, info)",
}


class BreachError(ManyfoldError, ValueError):
    """An env broke Gymnasium's API. `what` completes a sentence that starts with the env's name."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"The env {self.what}."


def as_array(value: Any) -> np.ndarray:
    """Like `np.asarray`, but also takes torch tensors on any device, and lists of them."""
    if type(value) in (list, tuple):
        return np.array([as_array(item) for item in value])
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    return np.asarray(value)


def numbers(name: str, value: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """`value` as an array of real numbers with this shape. Without a `shape`, it must have one element."""
    try:
        array = as_array(value)
    except ValueError:  # Ragged.
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BreachError(f"gave {value!r:.80} as {name}, which is no number")
    if shape is None and array.size != 1:
        raise BreachError(f"gave {array.size} values as {name}, which must be one: {value!r:.80}")
    if shape is not None and array.shape != shape:
        raise BreachError(f"gave {name} with shape {array.shape}, where {shape} was asked for")
    return array


def one_number(name: str, value: Any) -> float:
    if isinstance(value, (float, int)) or hasattr(value, "as_integer_ratio"):
        return float(value)
    return float(numbers(name, value).item())


def one_flag(name: str, value: Any) -> bool:
    return bool(value if isinstance(value, _BOOLS) else numbers(name, value).item())


def old_api(method: str, what: str) -> BreachError:
    return BreachError(f"follows the old gym API: its {method} {what}. {_FIXES[method]}")


def wrong_step(result: Any) -> BreachError:
    if isinstance(result, (tuple, list)) and len(result) == 4:
        return old_api("step", "returns four values")
    return BreachError(f"returned {result!r:.80} from step. {_FIXES['step']}")


def watch_first_calls(env: Any) -> None:
    """Checks the first `reset` and `step` of the user's layers, before a wrapper fails on the result."""
    # A turn-based PettingZoo env inside a parallel one returns nothing, and is not checked.
    stack = [layer for layer in layers(env) if not hasattr(type(layer), "agent_iter")]
    for method in _FIXES:
        watched = [layer for layer in stack if not is_library(layer, method)]
        if watched and not any(isinstance(getattr(layer, method, None), FirstCall) for layer in stack):
            if method == "reset" and (breach := _wrong_parameters(watched[0].reset)):
                raise breach
            found: list[BreachError] = []
            for layer in watched:
                setattr(layer, method, FirstCall(layer, method, found, outermost=layer is watched[0]))


class FirstCall:
    """Replaces a method for one call, and checks that call.

    A wrapper may adapt an env with the old API, so only the outermost layer raises. It reports the innermost
    fault.
    """

    def __init__(self, layer: Any, method: str, found: list[BreachError], outermost: bool) -> None:
        self._layer, self._method, self._found, self._outermost = layer, method, found, outermost
        self.__wrapped__ = getattr(layer, method)
        self.__self__ = getattr(self.__wrapped__, "__self__", None)
        self.replaced = vars(layer).get(method)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        layer, method, found = self._layer, self._method, self._found
        if vars(layer).get(method) is self:
            delattr(layer, method) if self.replaced is None else setattr(layer, method, self.replaced)
        try:
            result = self.__wrapped__(*arguments, **keywords)
        except Exception as error:
            lacking = method == "reset" and isinstance(error, TypeError) and "argument" in str(error)
            if lacking and (breach := _wrong_parameters(self.__wrapped__)):
                found.append(breach)
            if found and self._outermost:
                raise found[0] from None
            raise
        if breach := self._wrong_result(result):
            found.append(breach)
            if self._outermost:
                raise found[0]
        return result

    def _wrong_result(self, result: Any) -> BreachError | None:
        count = len(result) if isinstance(result, (tuple, list)) else 0
        if self._method == "step":
            return None if count == 5 else wrong_step(result)
        space = getattr(self._layer, "observation_space", None)
        has_info = count == 2 and (result[1] is None or isinstance(result[1], Mapping))
        if has_info and isinstance(space, spaces.Tuple) and len(space) == 2 and result[1]:
            has_info = not (isinstance(space[1], spaces.Dict) and result in space)
        return None if has_info else old_api("reset", "returns no info")


def _wrong_parameters(reset: Any) -> BreachError | None:
    try:
        parameters = inspect.signature(reset).parameters
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return None
    lacking = [name for name in ("seed", "options") if name not in parameters]
    if not lacking or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return None
    return old_api("reset", f"takes no {' and no '.join(lacking)}")
