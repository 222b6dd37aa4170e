"""Finding a simulator's task by its name, and changing the keys of its config."""

import copy
import importlib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any

from rl.core.errors import ArgumentError, suggestion


def find_task(task: str, registered: Callable[[], Collection[str]]) -> str:
    """The task's name. In `module:NAME`, the module is imported first, so that it can register the task."""
    module, _, name = str(task).rpartition(":")
    try:
        if module:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ArgumentError(
            f"task is {task}, but there is no module {error.name}. Install it, or add it to PYTHONPATH."
        ) from error
    if name not in (names := registered()):
        hint = "" if module else " For a task that a module of yours registers, write module:NAME."
        raise ArgumentError(f"task {name} is not registered. {suggestion(name, names)}{hint}")
    return name


def changed(config: Any, changes: Any, key: str, function: Any = None) -> Any:
    """A task's config with nested `changes`. `key` is their place in our config, for errors.

    What changes is copied first, because tasks share terms between groups of observations. `function` is a
    term's, if `config` is its `params`, which may lack the arguments that have defaults.
    """
    if not isinstance(changes, Mapping):
        return _value(config, changes, key)
    if config is None:
        return dict(changes)
    if isinstance(config, (list, tuple)):
        items = changed({str(i): item for i, item in enumerate(config)}, changes, key)
        return type(config)(items.values())
    if not _is_section(config):
        raise ArgumentError(f"{key} is {config!r}, and has no keys.")
    config = copy.copy(config)
    entries = config if isinstance(config, dict) else vars(config)
    known = {*entries, *_arguments(function, changes)}
    for name, change in ((str(name), change) for name, change in changes.items()):
        if name not in known:
            raise ArgumentError(f"{key}.{name} is no key of the task's config. {suggestion(name, known)}")
        inner = entries.get("func") if name == "params" else None
        entries[name] = changed(entries.get(name), change, f"{key}.{name}", inner)
    return config


def _arguments(function: Any, given: Iterable[str]) -> Iterable[str]:
    if function is None:
        return ()
    if isinstance(function, str):  # Isaac Lab imports it after the launch, and checks the names then.
        return given
    parameters = inspect.signature(function.__call__ if inspect.isclass(function) else function).parameters
    return given if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else parameters


def _value(old: Any, new: Any, key: str) -> Any:
    if old is None or new is None:  # None removes a term.
        return new
    by_joint = isinstance(old, dict) and old and all(isinstance(each, Real) for each in old.values())
    if by_joint and isinstance(new, Real) and key.endswith((".scale", ".offset")):  # One number for all.
        return new
    if _is_section(old):
        names = ", ".join(map(str, old if isinstance(old, dict) else vars(old)))
        raise ArgumentError(f"{key} is a section, and cannot be {new!r}. Set one of its keys: {names}.")
    misfits = (Real, str), ((list, tuple), Real)
    if callable(old) or any(isinstance(old, was) and isinstance(new, given) for was, given in misfits):
        raise ArgumentError(f"{key} is {old!r}, and cannot be {new!r}.")
    return tuple(new) if isinstance(old, tuple) and isinstance(new, list) else new


def _is_section(config: Any) -> bool:
    return isinstance(config, dict) or hasattr(config, "__dataclass_fields__")
