"""The values that an object holds, however deeply, each with a way to set it."""

import collections
import functools
import logging
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from rl.state.introspection import closure
from rl.state.random_streams import is_generator

_LONGEST = 10_000  # A longer list or dict holds data, and is not entered.
_TABLES = ("_modules", "_parameters", "_buffers")  # Of a torch module. Paths leave these names out.
_CELL = "cell_contents"
_BOUNDS = {collections.deque: ("maxlen",), range: ("start", "stop", "step"), slice: ("start", "stop", "step")}
_IMMUTABLE = (tuple, *_BOUNDS)


class Leaf(NamedTuple):
    """`owner` is the object whose attribute this is, or else the container or cell that holds it."""

    owner: Any
    key: Any
    value: Any

    @property
    def is_attribute(self) -> bool:
        return not isinstance(self.owner, (dict, list, tuple, types.CellType))

    @property
    def takes_a_number(self) -> bool:
        if isinstance(self.value, torch.Tensor):
            return self.value.numel() == 1 and not self.value.requires_grad
        return not isinstance(self.owner, _IMMUTABLE) and not isinstance(self.value, np.ndarray)

    @property
    def now(self) -> Any:
        """What the owner holds by now. `value` is what it held when the leaf was found."""
        if isinstance(self.owner, types.CellType):
            return self.owner.cell_contents
        return (vars(self.owner) if self.is_attribute else self.owner)[self.key]

    def set(self, number: float) -> None:
        if isinstance(self.value, torch.Tensor):
            self.value.fill_(number)
        else:
            self.replace(number)

    def replace(self, value: Any) -> bool:
        """Returns whether that was possible. A tensor is changed in place."""
        if isinstance(self.value, torch.Tensor):
            if not isinstance(value, torch.Tensor) or value.shape != self.value.shape:
                return False
            self.value.detach().copy_(value)
        elif isinstance(self.owner, _IMMUTABLE):
            return False
        elif isinstance(self.owner, types.CellType):
            self.owner.cell_contents = value
        else:
            (vars(self.owner) if self.is_attribute else self.owner)[self.key] = value
        return True


def leaves(root: object) -> dict[str, Leaf]:
    """Each number, text, None, array, tensor and random generator, by its shortest path from `root`."""
    found, seen, waiting = {}, {id(root)}, collections.deque([("", root)])
    while waiting:
        prefix, holder = waiting.popleft()
        for name, leaf in _parts(holder).items():
            path, value = prefix if name in _TABLES else f"{prefix}.{name}".lstrip("."), leaf.value
            plain = isinstance(value, (type(None), int, float, str, np.generic, np.ndarray, torch.Tensor))
            if plain or is_generator(value):
                found[path] = leaf
            elif id(value) not in seen:
                seen.add(id(value))
                waiting.append((path, value))
    return found


def _parts(holder: Any) -> dict[Any, Leaf]:
    if isinstance(holder, (dict, list, tuple)):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        # Other keys than text, such as the ids of hooks, may differ between two objects that are alike.
        return {
            key if isinstance(key, str) else place: Leaf(holder, key, value)
            for place, (key, value) in enumerate(items if len(holder) <= _LONGEST else ())
        }
    if type(holder) in _BOUNDS:
        return {name: Leaf(holder, name, getattr(holder, name)) for name in _BOUNDS[type(holder)]}
    if isinstance(holder, types.FunctionType):
        cells = {name: Leaf(cell, _CELL, cell.cell_contents) for name, cell in closure(holder).items()}
        return cells | _parts(holder.__defaults__ or ())
    if isinstance(holder, functools.partial):
        return _parts(holder.args) | _parts(holder.keywords)
    if isinstance(holder, (type, types.ModuleType, types.MethodType, logging.Logger)):
        return {}
    return {name: Leaf(holder, name, value) for name, value in getattr(holder, "__dict__", {}).items()}


def same(one: Any, other: Any) -> bool:
    """Of two leaves' values. Random generators count as the same."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, (np.ndarray, torch.Tensor)) or isinstance(other, (np.ndarray, torch.Tensor)):
        return type(one) is type(other) and one.shape == other.shape and one.tobytes() == other.tobytes()
    return bool(one == other or (one != one and other != other) or is_generator(one))
