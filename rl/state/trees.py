"""Saves Python values as trees of tuples, text, numbers and bytes, and restores values from such trees.

A tree is a scalar, or a tuple that starts with its kind, such as `("array", dtype, shape, bytes, ...)`.
Checkpoints hold trees and digests of trees, so the format must not change. Unlike a pickle, a tree names no
code to run: an object is filled in where one exists already, or made from the class of one that exists.

Subclasses of `Reader` and `Writer` add what only envs need (rl/vec/snapshots/env_trees.py) and what only
torch modules need (rl/state/module_trees.py). Env processes import this module, so it must not import torch.
"""

import _thread
import collections
import contextlib
import enum
import functools
import hashlib
import logging
import marshal
import pathlib
import random
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rl.state import random_streams
from rl.state.introspection import is_transparent, members, module_of, saves_itself

Tree = Any
Path = tuple[Any, ...]  # The attribute names and item positions that lead from the root to a value.

LARGE = 1 << 18  # Bytes.
SCALARS = {type(None), bool, int, float, str, bytes}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in (*_SEQUENCES, *_MAPPINGS, int, float)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_BY_REPR = (np.dtype, np.ufunc, pathlib.PurePath, range, slice, complex, re.Pattern, types.EllipsisType)
_STATELESS = (logging.Logger, _thread.LockType, _thread.RLock)


class OpaqueError(Exception):
    """A value cannot be read or restored. The message describes the value, as in "a socket"."""


def digest(tree: Tree) -> str:
    return hashlib.blake2b(marshal.dumps(tree, 2), digest_size=8).hexdigest()


class Reader:
    """Turns values into trees. A value that is met twice is written once, and then referred to by its path.

    An array of more than `LARGE` bytes cannot be restored. Its tree holds a hash if `hash_large` is set, and
    otherwise only its shape. With `by_state_dict`, an object that has a `state_dict` is read through that.
    """

    def __init__(self, hash_large: bool = True, by_state_dict: bool = True, max_nodes: int = 500_000) -> None:
        self._hash_large, self._by_state_dict, self._max_nodes = hash_large, by_state_dict, max_nodes
        self._seen: dict[int, tuple[Path, Any]] = {}  # Keeps each value alive, so that its id stays unique.
        self._bases: dict[int, Path] = {}  # The first view that was met of each array's memory.
        self.nodes = 0

    def know(self, value: Any, path: Path) -> None:
        """From now on `value` is written as a reference to `path`."""
        self._seen[id(value)] = path, value

    def __call__(self, value: Any, path: Path = ()) -> Tree:
        self.nodes += 1
        if type(value) in SCALARS:
            return value
        if self.nodes > self._max_nodes:
            raise OpaqueError("too many values")
        if isinstance(value, np.generic):
            return "number", value.dtype.str, value.tobytes()
        if isinstance(value, enum.Enum):
            return "enum", value.name
        return self._reference(value, path) or self._content(value, path)

    def _reference(self, value: Any, path: Path) -> Tree:
        """The tree of a value whose content need not be read, and None for any other value."""
        if isinstance(value, (type, types.ModuleType)):
            return "name", value.__name__
        if isinstance(value, _BY_REPR):
            return "name", repr(value)
        if isinstance(value, _STATELESS) or value is random_streams.PYTHON or value is random_streams.NUMPY:
            return "name", type(value).__name__
        if not isinstance(value, (tuple, frozenset)):
            if id(value) in self._seen:
                return "same", self._seen[id(value)][0]
            self.know(value, path)
        return None

    def _content(self, value: Any, path: Path) -> Tree:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (np.ndarray, np.memmap):
            return self._array(value, path)
        if isinstance(value, (dict, *_SEQUENCES)):
            return self._container(value, path)
        if random_streams.is_generator(value):
            state = random_streams.generator_state(value)
            if torch and isinstance(value, torch.Generator):
                return "torch_random", self._array(state.numpy(), path)
            return "random", kind.__name__, Reader()(state)
        if self._by_state_dict and saves_itself(value):
            return "state_dict", self(value.state_dict(), path)
        if kind is types.FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return "code", value.__qualname__, self([cells, value.__defaults__, vars(value)], path)
        if kind is functools.partial:
            return "code", "partial", self([value.func, value.args, value.keywords], path)
        if kind in (types.MethodType, types.BuiltinFunctionType):
            return "code", value.__name__, self([value.__self__], path)
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if torch and isinstance(value, (torch.device, torch.dtype)):
            return "name", str(value)
        if not is_transparent(value):
            raise OpaqueError(f"a {module_of(kind)}.{kind.__qualname__}".replace("builtins.", ""))
        return self._object(value, self._members(value), path)

    def _array(self, value: np.ndarray, path: Path) -> Tree:
        """An array's tree ends with the path of an earlier array that shares its memory, if there is one."""
        if value.dtype.hasobject:
            return "objects", value.shape, self(value.ravel().tolist(), (*path, "flat"))
        base = value.base if isinstance(value.base, np.ndarray) else value
        shares = self._bases.setdefault(id(base), path)
        self._seen.setdefault(-id(base), (path, base))  # Only to keep the base alive.
        if value.nbytes > LARGE:
            data = np.ascontiguousarray(value).view(np.uint8).data if self._hash_large else b""
            return "large", value.shape, hashlib.sha1(data, usedforsecurity=False).hexdigest()
        self.nodes += value.nbytes >> 9
        return array_tree(value, None if shares == path else shares)

    def _tensor(self, value: Any, path: Path) -> Tree:
        if value.is_meta or (value.nbytes > LARGE and not self._hash_large):
            return "large", tuple(value.shape), ""
        return "tensor", self._array(as_numpy(value), path)

    def _container(self, value: Any, path: Path) -> Tree:
        if isinstance(value, dict):
            pairs = enumerate(value.items())
            items = tuple((self(k, (*path, -1 - n)), self(v, (*path, n))) for n, (k, v) in pairs)
        else:
            items = tuple(self(item, (*path, place)) for place, item in enumerate(value))
        if isinstance(value, (set, frozenset)):
            items = tuple(sorted(items, key=repr))
        kind = "mapping" if isinstance(value, dict) else "sequence"
        return kind, type(value).__name__, items, *self._container_details(value, path)

    def _container_details(self, value: Any, path: Path) -> tuple[Any, Tree]:
        """The argument that the container's constructor needs, and the tree of a subclass's attributes."""
        is_builtin = type(value).__module__ == "builtins"
        attributes = None if is_builtin else self(self._members(value), (*path, "__dict__"))
        return getattr(value, "maxlen", 0), attributes

    def _members(self, value: Any) -> dict[str, Any]:
        return members(value)

    def _object(self, value: Any, fields: dict[str, Any], path: Path) -> Tree:
        trees = tuple((name, self(field, (*path, name))) for name, field in fields.items())
        return "object", type(value).__qualname__, trees


def array_tree(array: np.ndarray, shares: Path | None = None) -> Tree:
    return "array", array.dtype.str, array.shape, array.tobytes(), shares


def as_numpy(tensor: Any) -> np.ndarray:
    """A tensor's values, which may share its memory. NumPy has no bfloat16, so that type becomes float32."""
    array: np.ndarray = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy(force=True)
    return array


class Writer:
    """Makes values from trees, and raises `OpaqueError` if that needs an object which does not exist.

    Each call also gets the `present` value, which the result is to replace. A present object or random
    generator is filled in. `find` gives the value at a path to which a tree refers.
    """

    in_place = False  # Whether present arrays and containers are filled in too.

    def __init__(self, find: Callable[[Any], Any] | None = None) -> None:
        self._find = find
        self._made: dict[Path, Any] = {}
        self._classes: dict[str, Any] = {}  # Of the present objects that were met, by name.

    def __call__(self, tree: Tree, present: Any = None, path: Path = ()) -> Any:
        if type(tree) is not tuple:
            return tree
        self._made[path] = value = self._value(tree, present, path)
        return value

    def set(self, owner: Any, name: str, tree: Tree, path: Path = ()) -> None:
        """Restores one attribute of `owner`."""
        present = getattr(owner, name, None)
        if (value := self(tree, present, path)) is not present or not hasattr(owner, name):
            self._assign(owner, name, value)

    def _assign(self, owner: Any, name: str, value: Any) -> None:
        # A frozen dataclass refuses `setattr`, and an extension type may need it.
        (object.__setattr__ if is_transparent(owner) else setattr)(owner, name, value)

    def _value(self, tree: Tree, present: Any, path: Path) -> Any:
        match tree:
            case "number", dtype, data:
                return np.frombuffer(data, dtype)[0]
            case "enum", name if isinstance(present, enum.Enum):
                return type(present)[name]
            case "same", other if other in self._made:
                return self._made[other]
            case "same", other if self._find:
                return self._find(other)
            case "array", dtype, shape, data, _:
                return self._array(np.frombuffer(data, dtype).reshape(shape), present)
            case "tensor", array:
                return _tensor(array).to(getattr(present, "device", "cpu"))
            case "sequence", name, items, maxlen, _:
                return self._sequence(name, items, maxlen, present, path)
            case "mapping", name, items, factory, _:
                return self._mapping(name, items, factory, present, path)
            case "random", name, inner:
                state = Writer()(inner)
                fits = type(present).__name__ == name and random_streams.is_generator(present)
                generator = present if fits else _new_generator(name, state)
                random_streams.set_generator_state(generator, state)
                return generator
            case "torch_random", array:
                torch = sys.modules["torch"]
                generator = present if isinstance(present, torch.Generator) else torch.Generator()
                return generator.set_state(_tensor(array))
            case "state_dict", state if saves_itself(present):
                present.load_state_dict(self(state, present.state_dict(), path))
                return present
            case "object", name, fields:
                return self._object(name, fields, present, path)
            case (("name" | "code" | "large"), *_) if present is not None:
                return present
        raise OpaqueError(f"a {tree[0]}")

    def _array(self, values: np.ndarray, present: Any) -> np.ndarray:
        fits = self.in_place and isinstance(present, np.ndarray) and present.flags.writeable
        if not fits or (present.shape, present.dtype) != (values.shape, values.dtype):
            return values.copy()
        present[...] = values
        return present

    def _sequence(self, name: str, items: Tree, maxlen: int | None, present: Any, path: Path) -> Any:
        olds = list(present) if isinstance(present, (list, tuple, collections.deque)) else []
        if self.in_place and len({*map(id, olds)}) < len(olds):  # As in `[np.zeros(3)] * 4`.
            olds = []
        olds += [None] * (len(items) - len(olds))
        values = [self(item, olds[n], (*path, n)) for n, item in enumerate(items)]
        same_type = type(present).__name__ == name and getattr(present, "maxlen", maxlen) == maxlen
        if same_type and self.in_place and hasattr(present, "clear"):
            present.clear()
            (present.update if isinstance(present, set) else present.extend)(values)
            return present
        if same_type and hasattr(present, "_make"):  # A named tuple.
            return present._make(values)
        return collections.deque(values, maxlen) if name == "deque" else _builtin(name)(values)

    def _mapping(self, name: str, items: Tree, factory: Any, present: Any, path: Path) -> Any:
        old = present if isinstance(present, dict) else {}
        keys = [self(key, None, (*path, -1 - n)) for n, (key, _) in enumerate(items)]
        values = [self(items[n][1], old.get(key), (*path, n)) for n, key in enumerate(keys)]
        if self.in_place and type(present).__name__ == name:
            present.clear()
        elif name != "defaultdict" or factory is None:  # An env's tree has 0: its factory is not known.
            present = _builtin(name)()
        elif isinstance(present, collections.defaultdict):
            present = collections.defaultdict(present.default_factory)
        else:
            present = collections.defaultdict(_builtin(factory or "defaultdict with an unknown factory"))
        for key, value in zip(keys, values, strict=True):
            present[key] = value
        return present

    def _object(self, name: str, fields: Tree, present: Any, path: Path) -> Any:
        if type(present).__qualname__ != name:
            if name not in self._classes:
                raise OpaqueError(f"a {name}")
            present = self._classes[name].__new__(self._classes[name])
        elif is_transparent(present):
            self._classes[name] = type(present)
        self._made[path] = present
        for field, tree in fields:
            self.set(present, field, tree, (*path, field))
        for field in members(present).keys() - dict(fields).keys() if self.in_place else ():
            with contextlib.suppress(AttributeError):
                delattr(present, field)
        return present


def _builtin(name: str) -> Any:
    if name not in _BY_NAME:
        raise OpaqueError(f"a {name}")
    return _BY_NAME[name]


def _tensor(array: Tree) -> Any:
    return sys.modules["torch"].from_numpy(Writer()(array))


def _new_generator(name: str, state: Any) -> Any:
    if name == "Random":
        return random.Random(0)
    if name not in ("Generator", "RandomState") or state["bit_generator"] not in _BIT_GENERATORS:
        raise OpaqueError(f"a {name}")
    return getattr(np.random, name)(getattr(np.random, state["bit_generator"])(0))
