"""Calling a method of an env by its name, in such a way that a resume can tell what it changed."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from rl.core.errors import ConfigError, suggestion
from rl.envs.wrapper_stack import layers
from rl.state.shared_variables import differences
from rl.vec.snapshots.attributes import scan

FIX = "Give the env state_dict() and load_state_dict(state) that cover this"


def not_restored(why: str) -> str:
    return f"some envs could not be restored: {why}"


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def find_method(env: Any, name: str) -> Callable[..., Any]:
    """The method of the outermost wrapper that has one of this name, or else the env's."""
    if name in ("reset", "step", "close"):
        raise ConfigError(f"Cannot call {name!r} on the envs: training does that itself.")
    for layer in layers(env):
        if callable(method := getattr(layer, name, None)):
            return method
    known = {n for layer in layers(env) for n in dir(layer) if callable(getattr(type(layer), n, None))}
    hint = suggestion(name, {each for each in known if each[0] != "_"}, most=0)
    raise ConfigError(f"The env {type(layer).__name__} has no method {name!r}. {hint}")


def copied(arguments: Any) -> Any:
    """A deep copy where possible, so that envs in one process share no more than envs in several do."""
    try:
        return copy.deepcopy(arguments)
    except Exception:
        return arguments


class Touched:
    """Tracks the attributes that method calls change, to check that the env's `state_dict` restores them."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    @contextlib.contextmanager
    def watching(self, env: Any) -> Iterator[None]:
        before = _digests(env)
        try:
            yield
        finally:
            self._names.update(differences(before, _digests(env)))

    def state_dict(self, env: Any) -> dict[str, str]:
        now = _digests(env) if self._names else {}
        return {name: now.get(name, "") for name in sorted(self._names)}

    def restore(self, env: Any, saved: dict[str, str]) -> list[str]:
        self._names = set(saved)
        lost = differences(saved, self.state_dict(env))
        return [not_restored(f"what a call did to {listed(lost)} is lost. {FIX}")] if lost else []


def _digests(env: Any) -> dict[str, str]:
    return scan(env, hash_large=False, by_state_dict=False).digests()
