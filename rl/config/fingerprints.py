"""A description of a Python object that is equal for equal objects, in any process.

It follows all that could change what the object does: its code, defaults, closure, the globals that it reads,
and its own and its class's attributes. Installed code is known by its name.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from rl.config.secrets import scrubbed_text

_MOST_LEVELS, _MOST_PARTS = 4, 32  # Past these, one hash stands for a value's parts.
_READABLE = re.compile(r"[A-Za-z_]{1,16}|[\w/.:-]{1,40}-v\d+")  # Any other text could be a credential.
_VARIABLE_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ALWAYS_THERE = ("gymnasium.", "__main__:")
_CALLS = ("KW_NAMES", "PRECALL", "CALL", "CALL_KW")


class _Node(NamedTuple):
    text: str
    parts: dict[str, "_Node"]
    digest: str  # Of both.


def _digest(data: Any) -> str:
    return "#" + hashlib.sha256(data if isinstance(data, bytes) else ascii(data).encode()).hexdigest()[:10]


def _node(text: str, parts: dict[str, _Node] | None = None) -> _Node:
    parts = parts or {}
    return _Node(text, parts, _digest((text, sorted((name, part.digest) for name, part in parts.items()))))


_SEED = _node("${seed}")


def fingerprint(name: str, value: Any, seed: int, folder: Path) -> dict[str, str]:
    """Short texts by path, such as `{"env/": "#3f0c...", "env/gravity": "9.8"}`.

    The run's own `seed` and `folder` are written as references, since they differ among a variant's runs.
    """
    return dict(_flat(_Reader(seed, folder).read(value), f"{name}/", _MOST_LEVELS))


def _flat(node: _Node, path: str, levels: int) -> Iterator[tuple[str, str]]:
    if node.parts and (not levels or (len(node.parts) > _MOST_PARTS and levels < _MOST_LEVELS)):
        yield path, node.digest
        return
    yield path, node.text if scrubbed_text(f"{path}={node.text}") == f"{path}={node.text}" else node.digest
    for name, part in node.parts.items():
        yield from _flat(part, path + "." * (not path.endswith("/")) + name, levels - 1)


def _is_installed(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    if module.partition(".")[0] == "rl":
        return True
    own = getattr(sys.modules[module], "__dict__", {})
    if (file := own.get("__file__")) is None:
        return own.get("__spec__") is not None
    return bool({"site-packages", "dist-packages"} & {*Path(file).parts}) or Path(file).is_relative_to(
        sysconfig.get_path("stdlib")
    )


class _Reader:
    def __init__(self, seed: int, folder: Path) -> None:
        self._seed, self._folder = seed, os.path.abspath(folder)
        self._seen: dict[int, tuple[Any, _Node]] = {}  # With the object, so that no other gets its id.

    def read(self, value: Any) -> _Node:
        if value is None or type(value) in (bool, int, float, complex):
            return _node(repr(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, _node("itself")
            try:
                self._seen[id(value)] = value, self._new(value)
            except Exception:  # What cannot be read must not stop the run, nor pass for equal to anything.
                self._seen[id(value)] = value, _node(_digest(os.urandom(16)))
        return self._seen[id(value)][1]

    def _named(self, values: dict[str, Any]) -> dict[str, _Node]:
        return {
            name: _SEED if self._is_seed(name, values[name]) else self.read(values[name])
            for name in sorted(values)
        }

    def _is_seed(self, name: str, value: Any) -> bool:
        return name.rpartition(".")[2].strip("_") == "seed" and type(value) is int and value == self._seed

    def _new(self, value: Any) -> _Node:
        kind, torch = type(value), sys.modules.get("torch")
        if kind is str or issubclass(kind, PurePath):
            return self._text(str(value))
        if issubclass(kind, np.dtype):
            return _node(str(value))
        if kind in (bytes, bytearray, memoryview):
            return _node(_digest(bytes(value)))
        if issubclass(kind, (np.ndarray, np.generic)):
            if value.dtype.hasobject or not value.ndim:
                return self.read(value.tolist()) if value.dtype != np.longdouble else _node(str(value))
            return _node(_digest((str(value.dtype), value.shape, _digest(value.tobytes()))))
        if torch and issubclass(kind, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            data = value.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
            return _node(
                _digest((value.dtype, value.shape, _digest(data.view(torch.uint8).numpy().tobytes())))
            )
        if kind in (list, tuple):
            if len(value) > _MOST_PARTS and {*map(type, value)} <= {bool, int, float}:
                return _node(_digest(value))
            return _node(kind.__name__, {str(place): self.read(item) for place, item in enumerate(value)})
        if kind in (set, frozenset):
            return _node(_digest(sorted(self.read(item).digest for item in value)))
        if kind in (dict, types.MappingProxyType):
            keys = [self.read(key) for key in value]
            names = [key.digest if key.parts else key.text.strip("'") for key in keys]
            names = names if len({*names}) == len(names) else list(map(str, range(len(names))))
            items = self._named(dict(zip(names, value.values(), strict=True)))
            return _node(_digest([key.digest for key in keys]), items)
        if issubclass(kind, types.ModuleType):
            public = {} if _is_installed(value.__name__) else vars(value)
            return _node(value.__name__, self._named({k: v for k, v in public.items() if k[:2] != "__"}))
        for streams in (
            "random",
            "numpy.random",
        ):  # Their functions are methods of a stream that a run seeds.
            if callable(value) and any(
                value is own for own in getattr(sys.modules.get(streams), "__dict__", {}).values()
            ):
                return _node(f"{streams}.{value.__name__}")
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is functools.partial:
            arguments = {str(place): item for place, item in enumerate(value.args)} | value.keywords
            return _node("partial", self._named({"(func)": value.func} | arguments))
        if kind is types.MethodType:
            return _node("method", self._named({"func": value.__func__, "self": value.__self__}))
        if kind in (staticmethod, classmethod):
            return self.read(value.__func__)
        if kind is property:
            return self.read((value.fget, value.fset))
        if kind is types.GeneratorType and (frame := value.gi_frame):
            body = _digest((frame.f_code.co_code, frame.f_lasti))
            variables = {name: own for name, own, _ in _reads(frame.f_code, frame.f_globals)}
            constants = tuple(own for own in frame.f_code.co_consts if not isinstance(own, types.CodeType))
            return _node(body, self._named(variables | dict(frame.f_locals) | {"(constants)": constants}))
        return self._instance(value)

    def _text(self, text: str) -> _Node:
        with contextlib.suppress(ValueError):
            if text and (path := os.path.abspath(text) + os.sep).startswith(self._folder + os.sep):
                return _node("${folder}" + _digest(path.removeprefix(self._folder)))
        return _node(repr(text) if _READABLE.fullmatch(text) else _digest(text), self._registration(text))

    def _registration(self, env_id: str) -> dict[str, _Node]:
        """What the user has registered under a Gymnasium id. A suite's ids come and go with its import."""
        spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id)
        if spec is None:
            return {}
        if isinstance(entry := spec.entry_point, str):
            if not entry.startswith(_ALWAYS_THERE):
                return {}
        elif _is_installed(getattr(entry, "__module__", None)) and not isinstance(entry, functools.partial):
            return {}
        keys = ("entry_point", "kwargs", "max_episode_steps", "additional_wrappers")
        return self._named({key: getattr(spec, key) for key in keys})

    def _class(self, cls: type) -> _Node:
        if _is_installed(cls.__module__) and "<locals>" not in cls.__qualname__:
            module = sys.modules[cls.__module__]
            # One that `type()` or `make_dataclass` has made may carry the name of a module that lacks it.
            if cls.__qualname__.partition(".")[0] in vars(module) or cls.__module__ not in ("abc", "types"):
                return _node(f"{cls.__module__}.{cls.__qualname__}")
        members = {
            name: member
            for name, member in vars(cls).items()
            if isinstance(member, (types.FunctionType, staticmethod, classmethod))
            or not (name.startswith(("__", "_abc_")) or isinstance(member, types.MemberDescriptorType))
        }
        return _node(cls.__name__, self._named(members | {"(bases)": cls.__bases__}))

    def _function(self, function: types.FunctionType) -> _Node:
        code, variables = function.__code__, {}
        installed = _is_installed(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                variables[name] = cell.cell_contents
        variables.pop("__class__", None)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        if installed:
            made_with = variables | defaults if "<locals>" in code.co_qualname else {}
            return _node(f"{function.__globals__['__name__']}.{code.co_qualname}", self._named(made_with))
        parts = self._named(defaults | vars(function))
        for name, value, is_passed_on in _reads(code, function.__globals__ | variables):
            if not (is_passed_on and self._is_seed(name, value)):
                parts[name] = self.read(value)
            parts.setdefault(name, _SEED)
        constants = [own for inner in _codes(code) for own in inner.co_consts]
        constants = [own for own in constants if not isinstance(own, types.CodeType)]
        reads_environment = any({"environ", "getenv"} & {*inner.co_names} for inner in _codes(code))
        for text in (own for own in constants if isinstance(own, str)):
            parts |= {f"{text}.{name}": part for name, part in self._registration(text).items()}
            if reads_environment and text.isidentifier() and text in os.environ:
                parts[f"${text}"] = self.read(os.environ[text])
        body = [
            (c.co_code, c.co_names, c.co_varnames, c.co_freevars, c.co_exceptiontable) for c in _codes(code)
        ]
        digest = _digest((body, [self._constant(own) for own in constants]))
        # A lambda has no name, so its few constants say which one it is.
        hints = [self.read(own).text.strip("'") for own in constants if type(own) in (int, float, str)]
        hints = [hint for hint in hints if hint[0] not in "#$"] if code.co_name == "<lambda>" else []
        return _node(",".join(hints[:4]) + digest, parts)

    def _constant(self, value: Any) -> str:
        return _digest(value) if isinstance(value, str) else self.read(value).digest

    def _instance(self, value: Any) -> _Node:
        """Its attributes, and all else that pickling would save. A lock or a file has only its class."""
        kind, state = type(value), {}
        with contextlib.suppress(AttributeError, TypeError):
            state = dict(object.__getattribute__(value, "__dict__"))
        for base in kind.__mro__:
            for name in vars(base).keys() if "__slots__" in vars(base) else ():
                with contextlib.suppress(AttributeError):
                    if isinstance(slot := vars(base)[name], types.MemberDescriptorType):
                        state[name] = slot.__get__(value)
        if (gymnasium := sys.modules.get("gymnasium")) and issubclass(kind, gymnasium.Space):
            # A run seeds its stream, and printing fills its `low_repr`.
            state = {k: own for k, own in state.items() if k != "_np_random" and not k.endswith("_repr")}
        if "__wrapped__" in state and _is_installed(
            kind.__module__
        ):  # A cache or a JIT: the rest is its own.
            return self.read(state["__wrapped__"])
        saved: list[Any] = []
        if any(_is_installed(base.__module__) and base.__module__[:3] != "rl." for base in kind.__mro__[:-1]):
            with contextlib.suppress(Exception):
                reduce = copyreg.dispatch_table.get(kind)
                reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
                if isinstance(reduced, str):
                    saved = [reduced]
                else:
                    recipe: list[Any] = [*reduced, None, None, None]
                    arguments, own, items, pairs = recipe[1:5]
                    saved = [
                        *(item for item in arguments if item is not kind),
                        *(items or ()),
                        *(pairs or ()),
                    ]
                    if own is None and _is_installed(kind.__module__):  # Such as a logger: its name is all.
                        state = {}
                    elif own is not None and not state:
                        saved.append(own)
        parts = self._named({str(name): own for name, own in state.items()})
        parts |= {"(content)": self.read(saved)} if saved else {}
        return _node(kind.__name__, parts | {"(class)": self.read(kind)})


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _reads(code: types.CodeType, variables: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """Each use of one of `variables`: its dotted name, its value, and whether a call takes it as it is."""
    for inner in _codes(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            name, after = step.argval, place + 1
            if step.opname not in _VARIABLE_READS or name not in variables:
                continue
            if step.opname == "LOAD_DEREF" and name not in code.co_freevars:
                continue
            value = variables[name]
            # Of `args.gravity`, the other attributes of `args` do not count.
            while steps[after].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attribute, is_module = steps[after].argval, isinstance(value, types.ModuleType)
                if is_module and _is_installed(value.__name__) and (value, attribute) != (sys, "argv"):
                    break
                if isinstance(value, type) or attribute not in getattr(value, "__dict__", ()):
                    break
                name, value, after = f"{name}.{attribute}", vars(value)[attribute], after + 1
            if type(value) is list and steps[after].opname[:5] == "LOAD_" and steps[after].argval == "append":
                continue  # Results that it collects.
            use = next(later.opname for later in steps[after:] if not later.opname.startswith("LOAD_"))
            yield name, value, use in _CALLS
