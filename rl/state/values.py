"""The state of a learner's Python values, in the forms that a checkpoint holds, and putting it back.

A state is a scalar, or a tuple that starts with its kind. It names no code to run: an object is filled in
where one is already, or made from the class of one that is.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import io
import logging
import pathlib
import random
import types
import weakref
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

State = Any

SCALARS = (type(None), bool, int, float, str)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in (*_CONTAINERS, *_MAPPINGS, int, float)}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_CONSTANT = (
    *(types.ModuleType, weakref.ref),
    *(functools.partial, pathlib.PurePath, range, slice, logging.Logger, gymnasium.Space),
    *(np.dtype, np.ufunc, torch.dtype, torch.device),
)


class UnrestorableError(Exception):
    pass


def attributes(owner: object) -> dict[str, Any]:
    """An object's own. A module's buffers count too, unless they are in its `state_dict`."""
    slots = (name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {name: getattr(owner, name) for name in slots if hasattr(owner, name) and name[:2] != "__"}
    found |= getattr(owner, "__dict__", {})
    if isinstance(owner, nn.Module):
        found = {name: value for name, value in found.items() if name not in _OF_EVERY_MODULE}
        if buffers := dict(owner.named_buffers(recurse=False)):
            found |= {name: buffers[name] for name in buffers.keys() & owner._non_persistent_buffers_set}
    return found


class Reader:
    """`known` names, by id, the modules and tensors that are saved elsewhere."""

    def __init__(self, known: dict[int, str], most_values: int = 2_000_000) -> None:
        self._known, self._left = known, most_values
        self._open: set[int] = set()
        self.has_arrays = False
        self.unreadable: str | None = None  # What it met whose state it could not read.

    def __call__(self, value: Any) -> State:
        self._left -= 1
        if type(value) in SCALARS:
            return value
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if isinstance(value, _CODE):  # Not restored, but another one in its place is noticed.
            return "constant", getattr(value, "__name__", "")
        if id(value) in self._open or isinstance(value, _CONSTANT) or is_ours(value):
            return ("constant",)
        if self._left < 0:
            return self._give_up("too many values")
        self._open.add(id(value))
        try:
            return self._data(value) or self._object(value)
        finally:
            self._open.discard(id(value))

    def _give_up(self, what: str) -> State:
        self.unreadable = self.unreadable or what
        return ("constant",)

    def _data(self, value: Any) -> State:
        if isinstance(value, bytes):
            return "bytes", value.hex()
        if isinstance(value, (np.number, np.bool_)):
            return "number", value.dtype.str, value.tobytes().hex()
        if isinstance(value, enum.Enum):
            return "enum", value.name
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self.has_arrays = True
            plain = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
            trains = value.is_leaf and value.requires_grad
            return "tensor", plain.to("cpu", copy=True), str(value.dtype), str(value.device), trains
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            self.has_arrays = True
            return "array", value.copy()
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return "mapping", type(value).__name__, [(self(k), self(v)) for k, v in value.items()], factory
        if isinstance(value, _CONTAINERS):
            items = list(map(self, value))
            items = sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items
            return "sequence", type(value).__name__, items, getattr(value, "maxlen", None)
        if isinstance(value, np.random.Generator):
            return "random", "Generator", value.bit_generator.state
        if isinstance(value, (torch.Generator, np.random.RandomState)):
            return "random", type(value).__name__, value.get_state()
        return ("random", "Random", value.getstate()) if isinstance(value, random.Random) else None

    def _object(self, value: Any) -> State:
        if hasattr(value, "load_state_dict"):
            return "state_dict", self(value.state_dict()), self(_beside_state_dict(value))
        if isinstance(value, io.IOBase) and (value.closed or not value.readable()):
            return ("constant",)  # A log.
        kind: Any = type(value)
        if kind is not types.SimpleNamespace and kind.__new__ is not object.__new__:
            return self._give_up(f"a {kind.__name__}")
        if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            return self._give_up(f"a {kind.__name__}")
        return "object", kind.__qualname__, {name: self(own) for name, own in attributes(value).items()}


def is_ours(value: Any) -> bool:
    """Of this package, and neither a module nor a container."""
    return type(value).__module__.startswith("rl.") and not isinstance(value, (nn.Module, tuple))


def _beside_state_dict(value: Any) -> dict[tuple[str, str], Any]:
    """The attributes that torch's `state_dict` leaves out, by their module's path and their name."""
    if isinstance(value, nn.Module):
        return {(path, n): v for path, part in value.named_modules() for n, v in attributes(part).items()}
    if not isinstance(value, torch.optim.Optimizer):
        return {}
    torchs = vars(torch.optim.Optimizer([torch.zeros(())], {})).keys()
    return {("", name): own for name, own in vars(value).items() if name not in torchs}


def digest(state: State) -> bytes:
    found = hashlib.blake2b(digest_size=16)

    def add(part: Any) -> None:
        if isinstance(part, (torch.Tensor, np.ndarray)):
            found.update(repr(part.shape).encode() + np.asarray(part).tobytes())
        elif isinstance(part, (tuple, list, dict)):
            found.update(b"(")
            for item in part.items() if isinstance(part, dict) else part:
                add(item)
            found.update(b")")
        else:
            found.update(repr(part).encode() + b",")

    add(state)
    return found.digest()


class Writer:
    """Changes what is `present` in place where it can, since others may refer to it."""

    def __init__(self, known: dict[str, Any]) -> None:
        self._known = known
        self._classes: dict[str, type] = {}

    def set(self, owner: Any, name: str, state: State) -> None:
        present = getattr(owner, name, None)
        if (value := self(state, present)) is not present or not hasattr(owner, name):
            (setattr if isinstance(owner, nn.Module) else object.__setattr__)(owner, name, value)

    def __call__(self, state: State, present: Any) -> Any:
        match state:
            case ("constant", *_):
                return present
            case "known", name if name in self._known:
                return self._known[name]
            case "bytes", digits:
                return bytes.fromhex(digits)
            case "number", dtype, digits:
                return np.frombuffer(bytes.fromhex(digits), dtype)[0]
            case "enum", name if isinstance(present, enum.Enum):
                return type(present)[name]
            case "tensor", values, dtype, device, trains:
                return self._tensor(
                    values.to(getattr(torch, dtype.partition(".")[2])), device, trains, present
                )
            case "array", values:
                fits = isinstance(present, np.ndarray) and present.flags.writeable
                if not fits or (present.shape, present.dtype) != (values.shape, values.dtype):
                    return np.array(values)
                present[...] = values
                return present
            case "mapping", kind, pairs, factory:
                return self._mapping(kind, pairs, factory, present)
            case "sequence", kind, items, most:
                return self._sequence(kind, items, most, present)
            case "random", kind, inner:
                return self._random(kind, inner, present)
            case "state_dict", inner, beside if hasattr(present, "load_state_dict"):
                present.load_state_dict(self(inner, _emptied(present.state_dict())))
                for (path, name), own in ((self(key, None), own) for key, own in beside[2]):
                    self.set(present.get_submodule(path) if path else present, name, own)
                return present
            case "object", kind, fields:
                return self._object(kind, fields, present)
            case tuple():
                raise UnrestorableError
        return state

    def _tensor(self, values: torch.Tensor, device: str, trains: bool, present: Any) -> torch.Tensor:
        if isinstance(present, torch.Tensor):
            device = str(present.device)
            fits = (present.shape, present.dtype) == (values.shape, values.dtype) and present.is_leaf
            if fits and (trains or present.is_contiguous()):
                present.detach().copy_(values)
                return present.requires_grad_(trains)
        device = device if device == "cpu" or torch.cuda.is_available() else "cpu"
        return values.to(device, copy=True).requires_grad_(trains)

    def _mapping(self, kind: str, pairs: Any, factory: str | None, present: Any) -> Any:
        old = present if isinstance(present, dict) else {}
        keys = [self(key, None) for key, _ in pairs]
        items = {key: self(own, old.get(key)) for key, (_, own) in zip(keys, pairs, strict=True)}
        if type(present).__name__ != kind:
            if kind not in _BY_NAME or (factory and factory not in _BY_NAME):
                raise UnrestorableError
            present = _BY_NAME[kind](*[_BY_NAME[factory]] if factory else [])
        present.clear()
        for key, value in items.items():
            present[key] = value
        return present

    def _sequence(self, kind: str, items: list[State], most: int | None, present: Any) -> Any:
        olds = list(present) if isinstance(present, (list, tuple, collections.deque)) else []
        olds = olds if len(set(map(id, olds))) == len(olds) else []
        values = [self(item, olds[place] if place < len(olds) else None) for place, item in enumerate(items)]
        same = type(present).__name__ == kind and getattr(present, "maxlen", None) == most
        if same and hasattr(present, "clear"):
            present.clear()
            (present.update if isinstance(present, set) else present.extend)(values)
            return present
        if same and hasattr(present, "_make"):
            return present._make(values)
        if kind not in _BY_NAME:
            raise UnrestorableError
        return collections.deque(values, most) if kind == "deque" else _BY_NAME[kind](values)

    def _random(self, kind: str, state: Any, present: Any) -> Any:
        if type(present).__name__ != kind:
            new = {
                "Random": random.Random,
                "RandomState": np.random.RandomState,
                "Generator": torch.Generator,
            }
            present = np.random.default_rng() if isinstance(state, dict) else new[kind]()
        if isinstance(present, np.random.Generator):
            present.bit_generator.state = state
        else:
            (present.setstate if kind == "Random" else present.set_state)(state)
        return present

    def _object(self, kind: str, fields: dict[str, State], present: Any) -> Any:
        if type(present).__qualname__ == kind:
            self._classes[kind] = type(present)
        elif kind in self._classes:
            present = self._classes[kind].__new__(self._classes[kind])  # type: ignore[call-overload]
        else:
            raise UnrestorableError
        for name, own in fields.items():
            self.set(present, name, own)
        for name in attributes(present).keys() - fields.keys():
            with contextlib.suppress(AttributeError):
                delattr(present, name)
        return present


def _emptied(state: Any) -> Any:
    """A copy of a `state_dict` without its tensors, which are the object's own until it loads others."""
    if isinstance(state, dict):
        return {key: _emptied(value) for key, value in state.items()}
    return None if isinstance(state, (torch.Tensor, list)) else state
