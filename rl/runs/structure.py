"""A policy's structure: its modules' classes and attributes, from which it is built with no constructor.

A user's constructor may read a dataset or another run, which may have moved by the time the policy is loaded.
Unlike a pickle, a structure can name only torch modules, plain data, tensor functions and the user's own
code, and building it calls none of those. Each node is a scalar, or a tuple that starts with its kind.
"""

import collections
import enum
import functools
import inspect
import pathlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rl.config.nodes import located
from rl.core.errors import ConfigError
from rl.core.layout import Layout, Leaf
from rl.core.spaces import space_from_json, space_to_json
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.runs.saved_policy import SavedPolicy
from rl.state.introspection import is_transparent, members
from rl.state.random_streams import is_generator
from rl.state.trees import SCALARS, Reader, Writer
from rl.system.authorship import is_shipped, is_users

Node = Any

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict)}
_UNUSED = {name: value for name, value in vars(nn.Module()).items() if name != "training"}


def structure_of(policy: nn.Module) -> dict[str, Any]:
    """Has the `tree`, or else says in `lacks` what no structure can hold. The `state_dict` is left out."""
    try:
        return {"tree": _Describer(policy)(policy)}
    except (ConfigError, RuntimeError, TypeError, ValueError) as error:  # Torch refuses for some layers too.
        return {"lacks": " ".join(str(error).split())[:200]}


def built(structure: dict[str, Any], given: Iterable[Any] = ()) -> Any:
    """The policy, with zeros for its `state_dict`. `given` has classes that cannot be imported."""
    if "lacks" in structure:
        raise ConfigError(structure["lacks"])
    return _Builder(given)(structure["tree"])


def _name(code: Any) -> str:
    if inspect.isbuiltin(code):  # Torch's operators do not know their public module.
        owner = nn.functional if getattr(nn.functional, code.__name__, None) is code else torch
        return f"{owner.__name__}.{code.__name__}"
    return f"{getattr(code, '__module__', None)}.{getattr(code, '__qualname__', None)}"


def _may_be_named(code: Any) -> bool:
    if isinstance(code, type) and issubclass(
        code, nn.Module
    ):  # Beside its layers, torch has modules of code.
        return code.__module__.startswith("torch.nn.modules.") or not code.__module__.startswith("torch.")
    if inspect.isbuiltin(code):
        name = code.__name__
        is_operator = getattr(torch, name, None) is code and hasattr(Tensor, name)
        return name[0] != "_" and (is_operator or getattr(nn.functional, name, None) is code)
    if not isinstance(code, (type, types.FunctionType)):
        return False
    module = code.__module__
    if is_shipped(module):
        return module.startswith(("rl.nets.", "rl.ops.")) or code in (SavedPolicy, Layout, Leaf, Team)
    is_plain = code is types.SimpleNamespace or module == nn.functional.__name__
    return is_plain or (module in sys.modules and is_users(module))


class _Describer:
    """Numbers the objects that can be shared in the order in which it meets them, as `_Builder` does."""

    def __init__(self, policy: nn.Module) -> None:
        self._saved = {id(value) for value in policy.state_dict(keep_vars=True).values()}
        self._met: dict[int, tuple[int, Any]] = {}  # Holds each object, so that its id stays unique.

    def __call__(self, value: Any) -> Node:
        if type(value) in SCALARS or isinstance(value, np.generic):
            return value
        if id(value) in self._met:
            return "same", self._met[id(value)][0]
        if node := self._constant(value):
            return node
        self._met[id(value)] = len(self._met), value
        return self._shared(value)

    def _constant(self, value: Any) -> Node:
        kind = type(value)
        if kind in _SEQUENCES.values():
            return "sequence", kind.__name__, list(map(self, value))
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return "named_tuple", self._code(kind), list(map(self, value))
        if isinstance(value, enum.Enum):
            return "enum", self._code(kind), value.name
        if kind in (slice, range):
            return kind.__name__, self([value.start, value.stop, value.step])
        if kind is functools.partial:
            return "partial", self([value.func, value.args, value.keywords])
        if kind is types.MethodType and _method(value.__self__, value.__name__) is value.__func__:
            return "method", self(value.__self__), value.__name__
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            return "code", self._code(value)
        if isinstance(value, (EnvSpec, gymnasium.Space)):
            return (
                ("spec", value.to_json()) if isinstance(value, EnvSpec) else ("space", space_to_json(value))
            )
        for name, base in (("device", torch.device), ("torch_dtype", torch.dtype), ("dtype", np.dtype)):
            if isinstance(value, base):
                return name, str(value).removeprefix("torch.")
        return ("path", str(value)) if isinstance(value, pathlib.PurePath) else None

    def _shared(self, value: Any) -> Node:
        kind = type(value)
        if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
            dtype = str(value.dtype).removeprefix("torch.")
            if id(value) in self._saved:
                return "tensor", list(value.shape), dtype, kind is nn.Parameter
            values = value.detach().to("cpu", torch.float32 if "bfloat" in dtype else None, copy=True)
            return "tensor", values, dtype, kind is nn.Parameter
        if kind is np.ndarray and value.dtype.kind in "biufcSU":
            return "array", value.copy()
        if is_generator(value):
            return "generator", Reader()(value)
        if kind in (list, collections.deque):
            return kind.__name__, list(map(self, value)), getattr(value, "maxlen", None)
        if kind in _MAPPINGS.values():
            return "mapping", kind.__name__, [[self(key), self(item)] for key, item in value.items()]
        name = self._code(kind)
        if isinstance(value, nn.Module):
            state: Any = value.__getstate__()
            fields = {n: v for n, v in state.items() if n not in _UNUSED or v != _UNUSED[n]}
        elif is_transparent(value) or kind is types.SimpleNamespace:
            fields = members(value)
        else:
            raise ConfigError(f"the policy holds a {name}")
        return "object", name, {field: self(item) for field, item in fields.items()}

    def _code(self, code: Any) -> str:
        if not _may_be_named(code) or ("<" in _name(code) and not isinstance(code, type)):
            raise ConfigError(f"the policy holds a {_name(code)}, which no checkpoint may name")
        return _name(code)


class _Builder:
    def __init__(self, given: Iterable[Any]) -> None:
        self._known = {_name(code): code for code in given}
        self._made: list[Any] = []

    def __call__(self, node: Node) -> Any:
        match node:
            case "same", place:
                return self._made[place]
            case "sequence", kind, items:
                return _SEQUENCES[kind](map(self, items))
            case "named_tuple", name, items:
                return tuple.__new__(self._code(name), map(self, items))
            case "enum", name, member:
                return self._code(name)[member]
            case ("slice" | "range") as kind, ends:
                return (slice if kind == "slice" else range)(*self(ends))
            case "partial", parts:
                function, args, keywords = self(parts)
                return functools.partial(function, *args, **keywords)
            case "method", owner, name:
                return types.MethodType(_method(made := self(owner), name), made)
            case "code", name:
                return self._code(name)
            case "spec", data:
                return EnvSpec.from_json(data)
            case "space", data:
                return space_from_json(data)
            case "device", _:
                return torch.device("cpu")
            case "torch_dtype", name:
                return _dtype(name)
            case "dtype", name:
                return np.dtype(name)
            case "path", text:
                return pathlib.Path(text)
        return self._shared(node) if isinstance(node, tuple) else node

    def _shared(self, node: Node) -> Any:
        """An object is numbered before its parts are built, since they may refer to it."""
        match node:
            case "tensor", values, dtype, is_parameter:
                tensor = (torch.zeros(values) if isinstance(values, list) else values).to(_dtype(dtype))
                return self._new(nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
            case "array", values:
                return self._new(np.array(values))
            case "generator", tree:
                return self._new(Writer()(tree))
            case ("list" | "deque") as kind, items, maxlen:
                made = self._new([] if kind == "list" else collections.deque(maxlen=maxlen))
                made.extend(map(self, items))
                return made
            case "mapping", kind, pairs:
                made = self._new(_MAPPINGS[kind]())
                made.update((self(key), self(item)) for key, item in pairs)
                return made
            case "object", name, fields:
                kind = self._code(name)
                made = self._new(kind() if kind is types.SimpleNamespace else object.__new__(kind))
                state = {field: self(item) for field, item in fields.items()}
                if isinstance(made, nn.Module):
                    made.__setstate__(vars(nn.Module()) | state)
                else:
                    for field, value in state.items():
                        object.__setattr__(made, field, value)
                return made
        raise ConfigError(f"the checkpoint holds an unknown {node[0]!r}")

    def _new(self, value: Any) -> Any:
        self._made.append(value)
        return value

    def _code(self, name: str) -> Any:
        if name not in self._known:
            if "<" in name:
                raise ConfigError(f"the policy's {name} cannot be imported")
            if not _may_be_named(code := located(name, "The policy's class")):
                raise ConfigError(f"the checkpoint names {name}, which is no part of a policy")
            self._known[name] = code
        return self._known[name]


def _method(owner: Any, name: str) -> Any:
    function = getattr(type(owner), name, None)
    if not (inspect.isfunction(function) and (name == "forward" or _may_be_named(function))):
        raise ConfigError(f"the policy holds the method {name}, which no checkpoint may name")
    return function


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name), torch.dtype):
        raise ConfigError(f"the checkpoint names {name}, which is no dtype")
    return dtype
