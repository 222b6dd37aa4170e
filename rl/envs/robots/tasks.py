"""Finding a simulator's task by its name, and changing the keys of its config."""

import copy
import importlib
from collections.abc import Callable, Collection, Mapping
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


def changed(config: Any, changes: Any, key: str) -> Any:
    """A task's config with nested `changes`. `key` is their place in our config, for errors.

    What changes is copied first, because tasks share terms between groups of observations.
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
    for name, change in changes.items():
        name = str(name)
        # A term's `params` lack the arguments that its function has defaults for.
        if name not in entries and not key.endswith(".params"):
            raise ArgumentError(f"{key}.{name} is no key of the task's config. {suggestion(name, entries)}")
        entries[name] = changed(entries.get(name), change, f"{key}.{name}")
    return config


def _value(old: Any, new: Any, key: str) -> Any:
    if old is None or new is None:  # None removes a term.
        return new
    if _is_section(old):
        names = ", ".join(map(str, old if isinstance(old, dict) else vars(old)))
        raise ArgumentError(f"{key} is a section, and cannot be {new!r}. Set one of its keys: {names}.")
    if callable(old) or (isinstance(old, Real) and isinstance(new, str)):
        raise ArgumentError(f"{key} is {old!r}, and cannot be {new!r}.")
    return tuple(new) if isinstance(old, tuple) and isinstance(new, list) else new


def _is_section(config: Any) -> bool:
    return isinstance(config, dict) or hasattr(config, "__dataclass_fields__")
