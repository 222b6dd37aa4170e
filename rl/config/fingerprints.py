"""Fingerprints of the objects given to `rl.fit`, by which a report tells whether two runs are one variant.

A fingerprint covers all that could change what an object does: its code, defaults and closure, the global
variables that it reads, and its instance and class attributes. Installed code is identified by its name.
Equal objects have equal fingerprints in any process. Nothing can be restored from a fingerprint.
"""

import collections
import contextlib
import copyreg
import dis
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from rl.config.secrets import scrubbed_text
from rl.state.introspection import closure, members, names_used, nested_code
from rl.system.authorship import is_shipped, is_users

_MOST_LEVELS, _MOST_PARTS = 4, 32  # A deeper or wider value is written as one hash.
_READABLE = re.compile(r"[A-Za-z_]{1,16}|[\w/.:-]{1,40}-v\d+")  # Any other text could be a credential.
_VARIABLE_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ALWAYS_REGISTERED = ("gymnasium.", "__main__:")  # Entry points whose ids need no import.
_CALLS = ("KW_NAMES", "PRECALL", "CALL", "CALL_KW")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray)


class _Node(NamedTuple):
    text: str
    parts: dict[str, "_Node"]
    digest: str  # Covers the text and the parts.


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


class _Reader:
    def __init__(self, seed: int, folder: Path) -> None:
        self._seed, self._folder = seed, os.path.abspath(folder)
        self._seen: dict[int, tuple[Any, _Node]] = {}  # Keeps each object alive, so its id stays unique.

    def read(self, value: Any) -> _Node:
        if value is None or type(value) in (bool, int, float, complex):
            return _node(repr(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, _node("itself")
            try:
                self._seen[id(value)] = value, self._new(value)
            except Exception:  # An unreadable value must not stop the run, and must equal nothing else.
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
            public = vars(value) if is_users(value.__name__) else {}
            return _node(value.__name__, self._named({k: v for k, v in public.items() if k[:2] != "__"}))
        # The functions of these modules are methods of a global stream, whose state must not count.
        for streams in ("random", "numpy.random"):
            functions = getattr(sys.modules.get(streams), "__dict__", {}).values()
            if callable(value) and any(value is function for function in functions):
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
            variables = {name: item for name, item, _ in _reads(frame.f_code, frame.f_globals)}
            constants = tuple(item for item in frame.f_code.co_consts if not isinstance(item, types.CodeType))
            return _node(body, self._named(variables | dict(frame.f_locals) | {"(constants)": constants}))
        return self._instance(value)

    def _text(self, text: str) -> _Node:
        with contextlib.suppress(ValueError):
            if text and (path := os.path.abspath(text) + os.sep).startswith(self._folder + os.sep):
                return _node("${folder}" + _digest(path.removeprefix(self._folder)))
        return _node(repr(text) if _READABLE.fullmatch(text) else _digest(text), self._registration(text))

    def _registration(self, env_id: str) -> dict[str, _Node]:
        """What the user has registered under a Gymnasium id. Suites' ids are skipped: imports vary."""
        spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id)
        if spec is None:
            return {}
        if isinstance(entry := spec.entry_point, str):
            if not entry.startswith(_ALWAYS_REGISTERED):
                return {}
        elif not is_users(getattr(entry, "__module__", None)) and not isinstance(entry, functools.partial):
            return {}
        keys = ("entry_point", "kwargs", "max_episode_steps", "additional_wrappers")
        return self._named({key: getattr(spec, key) for key in keys})

    def _class(self, cls: type) -> _Node:
        if not is_users(cls.__module__) and "<locals>" not in cls.__qualname__:
            module = sys.modules[cls.__module__]
            # A class made by `type()` or `make_dataclass` may claim to be from `abc` or `types`.
            if cls.__qualname__.partition(".")[0] in vars(module) or cls.__module__ not in ("abc", "types"):
                return _node(f"{cls.__module__}.{cls.__qualname__}")
        counters = _counters(cls)
        attributes = {
            name: member
            for name, member in vars(cls).items()
            if isinstance(member, (types.FunctionType, staticmethod, classmethod))
            or not (name.startswith(("__", "_abc_")) or isinstance(member, types.MemberDescriptorType))
            if name not in counters
        }
        return _node(cls.__name__, self._named(attributes | {"(bases)": cls.__bases__}))

    def _function(self, function: types.FunctionType) -> _Node:
        code = function.__code__
        variables = {name: cell.cell_contents for name, cell in closure(function).items()}
        variables.pop("__class__", None)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        if not is_users(function.__globals__.get("__name__")):
            made_with = variables | defaults if "<locals>" in code.co_qualname else {}
            return _node(f"{function.__globals__['__name__']}.{code.co_qualname}", self._named(made_with))
        parts = self._named(defaults | vars(function))
        for name, value, is_passed_on in _reads(code, function.__globals__ | variables):
            if not (is_passed_on and self._is_seed(name, value)):
                parts[name] = self.read(value)
            parts.setdefault(name, _SEED)
        constants = [item for inner in nested_code(code) for item in inner.co_consts]
        constants = [item for item in constants if not isinstance(item, types.CodeType)]
        reads_environment = {"environ", "getenv"} & names_used(code)
        for text in (item for item in constants if isinstance(item, str)):
            parts |= {f"{text}.{name}": part for name, part in self._registration(text).items()}
            if reads_environment and text.isidentifier() and text in os.environ:
                parts[f"${text}"] = self.read(os.environ[text])
        body = [
            (c.co_code, c.co_names, c.co_varnames, c.co_freevars, c.co_exceptiontable)
            for c in nested_code(code)
        ]
        digest = _digest((body, [self._constant(item) for item in constants]))
        # A lambda has no name, so a report shows its first constants.
        hints = [self.read(item).text.strip("'") for item in constants if type(item) in (int, float, str)]
        hints = [hint for hint in hints if hint[0] not in "#$"] if code.co_name == "<lambda>" else []
        return _node(",".join(hints[:4]) + digest, parts)

    def _constant(self, value: Any) -> str:
        return _digest(value) if isinstance(value, str) else self.read(value).digest

    def _instance(self, value: Any) -> _Node:
        """The attributes, and whatever else pickling would save. Of a lock or a file, only the class."""
        kind, state = type(value), members(value)
        if (gymnasium := sys.modules.get("gymnasium")) and issubclass(kind, gymnasium.Space):
            # A run seeds a space's generator, and printing a space sets its `low_repr`.
            state = {k: item for k, item in state.items() if k != "_np_random" and not k.endswith("_repr")}
        if "__wrapped__" in state and not is_users(kind.__module__):  # A cache or a JIT compiler's wrapper.
            return self.read(state["__wrapped__"])
        saved: list[Any] = []
        if not all(is_users(base.__module__) or is_shipped(base.__module__) for base in kind.__mro__[:-1]):
            with contextlib.suppress(Exception):
                reduce = copyreg.dispatch_table.get(kind)
                reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
                if isinstance(reduced, str):
                    saved = [reduced]
                else:
                    recipe: list[Any] = [*reduced, None, None, None]
                    arguments, pickled, items, pairs = recipe[1:5]
                    saved = [
                        *(each for each in arguments if each is not kind),
                        *(items or ()),
                        *(pairs or ()),
                    ]
                    if pickled is None and not is_users(
                        kind.__module__
                    ):  # A logger is pickled by name alone.
                        state = {}
                    elif pickled is not None and not state:
                        saved.append(pickled)
        parts = self._named({str(name): item for name, item in state.items()})
        parts |= {"(content)": self.read(saved)} if saved else {}
        return _node(kind.__name__, parts | {"(class)": self.read(kind)})


def _reads(code: types.CodeType, variables: dict[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    """Each read of one of `variables`: its dotted name, its value, and whether it is a call's argument.

    Counting and collecting results are not reads. Otherwise each run would change the next run's fingerprint.
    """
    for inner in nested_code(code):
        steps = _instructions(inner)
        for place, step in enumerate(steps):
            name, after = step.argval, place + 1
            if step.opname not in _VARIABLE_READS or name not in variables:
                continue
            if step.opname == "LOAD_DEREF" and name not in code.co_freevars:
                continue
            value = variables[name]
            # Of `args.gravity`, the other attributes of `args` do not count.
            while steps[after].opname in _ATTRIBUTE_READS:
                attribute, is_module = steps[after].argval, isinstance(value, types.ModuleType)
                if is_module and not is_users(value.__name__) and (value, attribute) != (sys, "argv"):
                    break
                if isinstance(value, type) or attribute not in getattr(value, "__dict__", ()):
                    break
                name, value, after = f"{name}.{attribute}", vars(value)[attribute], after + 1
            if _is_incremented(steps, after - 1) or _is_only_filled(value, steps, after - 1):
                continue
            use = next(later.opname for later in steps[after:] if not later.opname.startswith("LOAD_"))
            yield name, value, use in _CALLS


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _is_incremented(steps: list[dis.Instruction], place: int) -> bool:
    """Whether this load is the one in `name += ...`, where the store has the same place in the source."""
    load = steps[place]
    stores = (step for step in steps[place:] if step.opname.startswith("STORE_"))
    return any((store.argval, store.positions) == (load.argval, load.positions) for store in stores)


def _is_only_filled(value: Any, steps: list[dis.Instruction], place: int) -> bool:
    """Whether this load begins `x.append(...)`, `x[key].append(...)`, or `x[key] = ...`."""
    if not isinstance(value, _CONTAINERS):
        return False
    following = steps[place + 1]
    if following.opname in _ATTRIBUTE_READS and following.argval in ("append", "extend", "add", "update"):
        return True
    # The operations on the container are the later instructions whose source starts where its name does.
    chain = [step for step in steps[place + 1 :] if _start(step) == _start(steps[place])]
    methods = {step.argval for step in chain if step.opname in _ATTRIBUTE_READS} - {"setdefault"}
    return methods <= {"append", "extend"} if methods else any(s.opname == "STORE_SUBSCR" for s in chain)


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _counters(cls: type) -> set[str]:
    """The class attributes that the class's methods use only as in `Env.made += 1`."""
    counted: set[str] = set()
    read: set[str] = set()
    for member in vars(cls).values():
        member = member.fget if isinstance(member, property) else member
        member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
        for code in nested_code(member.__code__) if isinstance(member, types.FunctionType) else ():
            steps = _instructions(code)
            for place, step in enumerate(steps):
                if step.opname in _ATTRIBUTE_READS:
                    counts = _is_incremented(steps, place) and steps[place - 2].argval != "self"
                    (counted if counts else read).add(step.argval)
    return counted - read
