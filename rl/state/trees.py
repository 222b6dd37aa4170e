"""Python values as trees of tuples, text, numbers and bytes, which can be compared, saved and put back.

A tree never names code to run: an object is only ever filled in where one already is.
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
import struct
import sys
import types
from typing import Any

import numpy as np
from gymnasium import Space

from rl.envs.checks.api import FirstCall, as_array
from rl.envs.wrapper_stack import saves_itself
from rl.state import random_streams

Tree = Any
Path = tuple[Any, ...]

LARGE = 1 << 18  # Bytes. A larger array is compared, but not copied.
SCALARS = {type(None), bool, int, float, str, bytes}
_MOST_NODES = 500_000
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_BY_TEXT = (np.dtype, np.ufunc, pathlib.PurePath, range, slice, complex, re.Pattern, types.EllipsisType)
_NO_STATE = (logging.Logger, _thread.LockType, _thread.RLock)
_OUTSIDE = ("threading", "subprocess", "multiprocessing", "concurrent", "asyncio", "tempfile", "queue")
# Gymnasium's notes on how an env was made, and its timings.
_NOTES = {"_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed"}
_NOTES |= {"mujoco_renderer", "episode_start_time", "time_queue"}


class OpaqueError(Exception):
    """A value whose state cannot be read. Its argument says what it is."""


def digest(tree: Tree) -> str:
    return hashlib.blake2b(marshal.dumps(tree, 2), digest_size=8).hexdigest()


def random_state(stream: Any) -> Any:
    """Of a NumPy `Generator` or `RandomState`, or Python's `Random`."""
    if isinstance(stream, np.random.RandomState):
        return stream.get_state(legacy=False)
    return stream.getstate() if isinstance(stream, random.Random) else stream.bit_generator.state


def set_random_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.RandomState):
        stream.set_state(state)
    elif isinstance(stream, random.Random):
        stream.setstate(state)
    else:
        stream.bit_generator.state = state


def members(value: Any) -> dict[str, Any]:
    """An object's own attributes."""
    kind: Any = type(value)
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    for name in ("reset", "step"):
        if isinstance(found.get(name), FirstCall) and (replaced := found.pop(name).replaced):
            found[name] = replaced
    return {name: member for name, member in found.items() if name not in _NOTES}


@functools.cache
def _slots(kind: Any) -> dict[str, Any]:
    every = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in every if isinstance(slot, types.MemberDescriptorType)}


def _module(kind: type) -> str:
    return getattr(kind, "__module__", "builtins")  # SWIG's types have none.


def is_transparent(value: Any) -> bool:
    """Whether it holds nothing but its attributes."""
    kind: Any = type(value)
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    small = kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P")
    return small and not kind.__itemsize__ and _module(kind).partition(".")[0] not in _OUTSIDE


class Freezer:
    """`whole` also compares large arrays. `by_state_dict` believes an object's own `state_dict`.

    A space's random stream is there only for `saving`: spaces are often shared, and seeded by others.
    """

    def __init__(self, whole: bool = True, by_state_dict: bool = True, saving: bool = False) -> None:
        self._whole, self._by_state_dict, self._saving = whole and not saving, by_state_dict, saving
        self._seen: dict[int, tuple[Path, Any]] = {}  # It holds each value, so that no id is used again.
        self._bases: dict[int, Path] = {}
        self.nodes = 0

    def know(self, value: Any, path: Path) -> None:
        self._seen[id(value)] = path, value

    def __call__(self, value: Any, path: Path = ()) -> Tree:
        kind = type(value)
        self.nodes += 1
        if kind in SCALARS:
            return value
        if self.nodes > _MOST_NODES:
            raise OpaqueError("too many values")
        if isinstance(value, np.generic):
            return "number", value.dtype.str, value.tobytes()
        if isinstance(value, enum.Enum):
            return "enum", value.name
        if (name := _name(value)) is not None:
            return "name", name
        if not isinstance(value, (tuple, frozenset)):
            if id(value) in self._seen:
                return "same", self._seen[id(value)][0]
            self.know(value, path)
        if isinstance(value, np.ndarray) and kind in (np.ndarray, np.memmap):
            return self._array(value, path)
        if isinstance(value, (dict, *_SEQUENCES.values())):
            return self._container(value, path)
        if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            return "random", kind.__name__, Freezer()(random_state(value))
        if self._by_state_dict and saves_itself(value):
            return "state_dict", self(value.state_dict(), path)
        return self._special(value, path) or self._object(value, members(value), path)

    def _array(self, value: np.ndarray, path: Path) -> Tree:
        if value.dtype.hasobject:
            return "objects", value.shape, self(value.ravel().tolist(), (*path, "flat"))
        base = value.base if isinstance(value.base, np.ndarray) else value
        shares = self._bases.setdefault(id(base), path)
        self._seen.setdefault(-id(base), (path, base))
        if value.nbytes > LARGE:
            data = np.ascontiguousarray(value).view(np.uint8).data if self._whole else b""
            return "large", value.shape, hashlib.sha1(data, usedforsecurity=False).hexdigest()
        self.nodes += value.nbytes >> 9
        return "array", value.dtype.str, value.shape, value.tobytes(), None if shares == path else shares

    def _container(self, value: Any, path: Path) -> Tree:
        name = type(value).__name__
        if isinstance(value, dict):
            pairs = enumerate(value.items())
            items = tuple((self(k, (*path, -1 - n)), self(v, (*path, n))) for n, (k, v) in pairs)
        else:
            items = tuple(self(item, (*path, place)) for place, item in enumerate(value))
        if isinstance(value, (set, frozenset)):
            items = tuple(sorted(items, key=repr))
        own = None if type(value).__module__ == "builtins" else self(members(value), (*path, "__dict__"))
        return (
            "mapping" if isinstance(value, dict) else "sequence",
            name,
            items,
            getattr(value, "maxlen", 0),
            own,
        )

    def _special(self, value: Any, path: Path) -> Tree:
        """Functions, and the types of torch and MuJoCo."""
        kind, torch = type(value), sys.modules.get("torch")
        if kind is types.FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return "code", value.__qualname__, self([cells, value.__defaults__, vars(value)], path)
        if kind is functools.partial:
            return "code", "partial", self([value.func, value.args, value.keywords], path)
        if kind in (types.MethodType, types.BuiltinFunctionType):
            return "code", value.__name__, self([value.__self__], path)
        if torch and isinstance(value, torch.Tensor):
            skipped = value.is_meta or (value.nbytes > LARGE and not self._whole)
            return ("large", tuple(value.shape), "") if skipped else ("tensor", self._tensor(value, path))
        if torch and kind is torch.Generator:
            return "torch_random", self._tensor(value.get_state(), path)
        if torch and isinstance(value, (torch.device, torch.dtype)):
            return "name", str(value)
        if _module(kind).startswith("mujoco") and kind.__name__ in ("MjModel", "MjOption", "MjData"):
            return self._mujoco(value, path)
        if not is_transparent(value):
            raise OpaqueError(f"a {_module(kind)}.{kind.__qualname__}".replace("builtins.", ""))
        return None

    def _tensor(self, value: Any, path: Path) -> Tree:
        return self._array(as_array(value), path)

    def _mujoco(self, value: Any, path: Path) -> Tree:
        """A model's parameters can be put back. The simulation's state is only compared."""
        if type(value).__name__ == "MjData":
            names: tuple[str, ...] = (
                "time",
                "qpos",
                "qvel",
                "act",
                "ctrl",
                "qfrc_applied",
                "xfrc_applied",
                "mocap_pos",
            )
            names += ("mocap_quat", "eq_active", "qacc_warmstart", "userdata")
            return "name", digest(tuple(np.asarray(getattr(value, name)).tobytes() for name in names))
        every = {name: getattr(value, name) for name in dir(value) if name[0] != "_"}
        wanted = (int, float, np.ndarray)
        return self._object(
            value, {n: v for n, v in every.items() if isinstance(v, wanted) or n == "opt"}, path
        )

    def _object(self, value: Any, fields: dict[str, Any], path: Path) -> Tree:
        if isinstance(value, Space) and not self._saving:
            fields.pop("_np_random", None)
        frozen = tuple((name, self(fields[name], (*path, name))) for name in sorted(fields))
        return "object", type(value).__qualname__, frozen


def _name(value: Any) -> str | None:
    """Of what has no state of the env's."""
    if isinstance(value, (type, types.ModuleType)):
        return value.__name__
    if isinstance(value, _BY_TEXT):
        return repr(value)
    kind = type(value)
    harmless = isinstance(value, _NO_STATE)
    is_global = value is random_streams.PYTHON or value is random_streams.NUMPY
    return kind.__name__ if harmless or is_global or kind.__name__ == "EnvSpec" else None


class Thawer:
    """Makes values from trees. Raises `OpaqueError` where that needs an object that is not there."""

    def __init__(self, find: Any = None) -> None:
        """`find` gives the present value at a path."""
        self._made: dict[Path, Any] = {}
        self._find = find

    def __call__(self, tree: Tree, present: Any = None, path: Path = ()) -> Any:
        if type(tree) is not tuple:
            return tree
        self._made[path] = value = self._value(tree, present, path)
        return value

    def _value(self, tree: Tree, present: Any, path: Path) -> Any:
        match tree:
            case "number", dtype, data:
                return np.frombuffer(data, dtype)[0]
            case "array", dtype, shape, data, _:
                return np.frombuffer(data, dtype).reshape(shape).copy()
            case "same", other if other in self._made or self._find:
                return self._made[other] if other in self._made else self._find(other)
            case "enum", name if isinstance(present, enum.Enum):
                return type(present)[name]
            case "sequence", name, items, most, _:
                olds = list(present) if isinstance(present, (list, tuple, collections.deque)) else []
                olds += [None] * (len(items) - len(olds))
                values = [self(item, olds[n], (*path, n)) for n, item in enumerate(items)]
                if name in _SEQUENCES:
                    return collections.deque(values, most) if name == "deque" else _SEQUENCES[name](values)
                if hasattr(present, "_make"):
                    return present._make(values)
            case "mapping", name, items, _, _:
                old = present if isinstance(present, dict) else {}
                keys = [self(key, None, (*path, -1 - n)) for n, (key, _) in enumerate(items)]
                pairs = {key: self(items[n][1], old.get(key), (*path, n)) for n, key in enumerate(keys)}
                if isinstance(present, collections.defaultdict):
                    return collections.defaultdict(present.default_factory, pairs)
                if name in _MAPPINGS:
                    return _MAPPINGS[name](pairs)
            case "random", name, frozen:
                state = Thawer()(frozen)
                stream = present if type(present).__name__ == name else _new_stream(name, state)
                set_random_state(stream, state)
                return stream
            case "tensor", array:
                torch = sys.modules["torch"]
                return torch.from_numpy(self(array, None, path)).to(getattr(present, "device", "cpu"))
            case "torch_random", array if present is not None:
                return present.set_state(sys.modules["torch"].from_numpy(self(array, None, path)))
            case "state_dict", state if saves_itself(present):
                present.load_state_dict(self(state, present.state_dict(), path))
                return present
            case "object", name, fields if type(present).__qualname__ == name:
                self._made[path] = present
                for field, item in fields:
                    value = self(item, getattr(present, field, None), (*path, field))
                    object.__setattr__(present, field, value)
                return present
            case (("name" | "code" | "large"), *_) if present is not None:
                return present
        raise OpaqueError(f"a {tree[1] if tree[0] == 'object' else tree[0]}")


def _new_stream(name: str, state: Any) -> Any:
    if name == "Random":
        return random.Random(0)
    if name not in ("Generator", "RandomState") or state["bit_generator"] not in _BIT_GENERATORS:
        raise OpaqueError(f"a {name}")
    return getattr(np.random, name)(getattr(np.random, state["bit_generator"])(0))
