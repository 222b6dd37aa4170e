"""State that ordinary Python code keeps in attributes, outside any `state_dict`."""

import collections
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

Changes = dict[str, dict[str, Any]]  # New values, by their owner's path and their name.

IN_WEIGHTS = "_attributes"  # The entry of a policy's weights that holds its changes.
_SCALARS = (type(None), bool, int, float, str, np.number, np.bool_)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NOT_STATE = object()


class Attributes:
    """Finds the attributes of an object, its modules and its helpers that have changed since now."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._first = {(path, name): copy.deepcopy(state) for path, name, state in self._states()}

    def _states(self) -> Iterator[tuple[str, str, Any]]:
        for path, owner in _owners(self._root, "", set()):
            attributes, shipped = vars(owner), not _is_users(owner)
            for name in attributes:
                if name not in _OF_EVERY_MODULE:
                    if isinstance(value := attributes[name], _SCALARS):
                        yield path, name, value
                    elif not shipped and (state := _state(value)) is not _NOT_STATE:
                        yield path, name, state

    def changes(self) -> Changes:
        """One that has ever been found changed is always among them, so the last changes stand for all."""
        found: Changes = {}
        for path, name, state in self._states():
            first = self._first.get((path, name), _NOT_STATE)
            if state is not first and not _equal(state, first):
                self._first.pop((path, name), None)
                found.setdefault(path, {})[name] = copy.deepcopy(state)
        return found

    def unsaved(self) -> list[str]:
        """The iterators among the attributes, whose place no checkpoint can hold."""
        owners = ((path, owner) for path, owner in _owners(self._root, "", set()) if _is_users(owner))
        return [
            f"{path}.{name}".lstrip(".")
            for path, owner in owners
            for name, value in vars(owner).items()
            if isinstance(value, Iterator) and not hasattr(value, "write")
        ]

    def load(self, changes: Changes) -> list[str]:
        for path, own in changes.items():
            for name in own:
                self._first.pop((path, name), None)
        return apply(self._root, changes)


def apply(root: object, changes: Changes) -> list[str]:
    """Returns the paths of the owners that `root` lacks."""
    owners = dict(_owners(root, "", set())) if changes else {}
    for path in changes.keys() & owners.keys():
        for name, state in changes[path].items():
            _restore(owners[path], name, copy.deepcopy(state))
    return [path.lstrip(".") for path in changes if path not in owners]


def load_weights(policy: nn.Module, weights: dict[str, Any]) -> None:
    policy.load_state_dict({name: value for name, value in weights.items() if name != IN_WEIGHTS})
    apply(policy, weights.get(IN_WEIGHTS, {}))


def _is_users(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package not in ("rl", "torch", "numpy", "gymnasium") and package not in sys.stdlib_module_names


def _owners(owner: object, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Modules, and the objects of the user's own classes that they hold."""
    if id(owner) in seen or not hasattr(owner, "__dict__"):
        return
    seen.add(id(owner))
    yield path, owner
    parts: list[tuple[str, Any]] = list(owner.named_children()) if isinstance(owner, nn.Module) else []
    if _is_users(owner):
        parts += [(name, value) for name, value in vars(owner).items() if _is_helper(value)]
    for name, part in parts:
        yield from _owners(part, f"{path}.{name}", seen)


def _is_helper(value: Any) -> bool:
    """An installed package's objects, such as a log writer, are its own affair."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    own = (_is_users(value) and "site-packages" not in file) or type(value).__name__ == "SimpleNamespace"
    return own and not hasattr(value, "state_dict") and not isinstance(value, type)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, _SCALARS) or (type(value) is torch.Tensor and not value.requires_grad)


def _state(value: Any) -> Any:
    """In the forms that a checkpoint holds."""
    if _is_plain(value):
        return dict(value) if isinstance(value, dict) else value
    if isinstance(value, (collections.deque, set)) and _is_plain(list(value)):
        return list(value) if isinstance(value, collections.deque) else sorted(value, key=repr)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    saves_itself = hasattr(value, "load_state_dict") and not isinstance(value, (nn.Module, type))
    return value.state_dict() if saves_itself else _NOT_STATE


def _restore(owner: object, name: str, state: Any) -> None:
    value = vars(owner).get(name)
    if isinstance(value, (collections.deque, set, dict)) and isinstance(state, (list, dict)):
        value.clear()
        (value.extend if isinstance(value, collections.deque) else value.update)(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, (torch.Generator, np.random.RandomState)):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif value is not None and hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, torch.Tensor) and isinstance(state, torch.Tensor):
        vars(owner)[name] = (
            value.detach().copy_(state) if value.shape == state.shape else state.to(value.device)
        )
    else:
        vars(owner)[name] = state


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_equal, one.values(), other.values()))
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_equal, one, other))
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(np.array_equal(one, other))
