"""The Python state that a step can read, so that a change to any of it is noticed.

While a step is traced, each function that it enters gives the names in its code. Those names are followed
from the step's object, and from the globals and closures of the user's functions. What they lead to must be
plain data, a tensor, or a Python object made of such: then it can be compared before each later call, and
put back after the trace. Anything else, such as a random generator or a clock, ends the trace before the
function that names it has run.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rl.accel.torch_internals import gradient_hooks
from rl.accel.tracing import Untraceable

# What these packages offer gives the same result for the same arguments.
_PURE = {
    *("rl", "torch", "numpy", "builtins", "math", "operator", "_operator", "functools", "_functools"),
    *("itertools", "collections", "contextlib", "copy", "dataclasses", "typing", "abc", "enum", "numbers"),
}
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "breakpoint", "__import__"}
_IMPURE_NAMES = {"random", "seed", "manual_seed", "Generator", "fork_rng", "set_rng_state", "load", "save"}
_IMPURE_NAMES |= {"get_rng_state", "get_state", "set_state", "initial_seed"}
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
# Their code reads nothing that changes but attributes.
_NAMING = (
    *("rl.agents", "rl.nets", "rl.envs", "rl.vec", "rl.buffers", "rl.core", "rl.ops", "rl.accel.flat"),
    *("rl.accel.optimizer", "rl.training", "torch.nn", "torch.distributions", "gymnasium.spaces"),
)
_CONSTANT = (
    *(
        type(None),
        type(...),
        bool,
        str,
        bytes,
        complex,
        range,
        slice,
        enum.Enum,
        np.bool_,
        np.dtype,
        np.ufunc,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, types.GenericAlias),
    torch.Generator,  # A trace holds the draws, and not the numbers drawn.
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, type(collections.namedtuple("_", "field").field)),  # type: ignore[attr-defined]
)
_CONTAINERS = (dict, list, set, collections.deque)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_MOST_VALUES = 20_000


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating)) and not isinstance(
        value, (bool, enum.Enum)
    )


class Slot(NamedTuple):
    """`holder[key]`, and the value that it had before the step."""

    holder: Any
    key: Any
    value: Any
    path: str


class _Attributes:
    """A class, a closure's cell or an object with `__slots__`, as a holder."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self._owner, type) else object.__setattr__)(self._owner, name, value)


class Reads:
    """`stand_in(path, number, read)` gives what the step sees in a number's place.

    `read` gives the number's value at a later time; it is None for a number that cannot be replaced.
    """

    def __init__(self, stand_in: Callable[[str, Any, Any], Any]) -> None:
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.stand_ins: dict[tuple[int, Any], Any] = {}
        self.containers: dict[int, tuple[Any, Any, str]] = {}  # Each with a copy, and its path.
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[tuple[np.ndarray, bytes, str]] = []
        self._stand_in = stand_in
        self._names: set[str] = set()
        self._reflects = False
        self._namespaces: list[tuple[Any, list[str], str, bool]] = []
        self._seen: dict[int, Any] = {}
        self._importing = 0
        self.entered_users_code = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the step. The collector is off, since it would enter finalisers at random."""
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            if collects:
                gc.enable()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "<module>" or module == "importlib._bootstrap":
            self._importing += 1
            return self._in_import
        if not self._importing and id(code) not in self._seen:
            self._seen[id(code)] = code
            if module.startswith(_NAMING):
                self._add_names(set(code.co_names))
            elif _is_users(module):
                self.entered_users_code = True
                self._enter(code, frame.f_globals)
        return None

    def _in_import(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._importing -= event == "return"
        return self._in_import

    def _enter(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        where, names = code.co_qualname, set(code.co_names)
        if impure := sorted(names & _IMPURE_NAMES):
            raise Untraceable(f"{where} uses {impure[0]}, which a graph cannot hold")
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                raise Untraceable(f"{where} changes the global {name}")
            if operation == "IMPORT_NAME" and (name.partition(".")[0] not in _PURE or "random" in name):
                raise Untraceable(f"{where} imports {name}")
            if operation == "LOAD_GLOBAL" and name in scope:
                self._add_slot(scope, name, f"{scope.get('__name__')}.{name}")
            elif operation == "LOAD_GLOBAL" and name in _IMPURE_BUILTINS:
                raise Untraceable(f"{where} calls {name}")
        self._reflects |= bool(names & _REFLECTION)
        self._add_names(names, again=self._reflects)

    def _add_names(self, names: set[str], again: bool = False) -> None:
        if again or not names <= self._names:
            self._names |= names
            for namespace in list(self._namespaces):
                self._follow(*namespace)

    def _follow(self, holder: Any, keys: list[str], path: str, users: bool) -> None:
        for key in keys:
            reflected = self._reflects and not key.startswith(("__", "_abc_") if users else "_")
            if reflected or key in self._names or key in ("__call__", "forward"):
                self._add_slot(holder, key, f"{path}.{key}")

    def _add_namespace(self, holder: Any, keys: Any, path: str, users: bool) -> None:
        self._namespaces.append((holder, [key for key in keys if isinstance(key, str)], path, users))
        self._follow(*self._namespaces[-1])

    def _add_slot(self, holder: Any, key: Any, path: str) -> None:
        if (place := (id(holder), key)) in self.slots:
            return
        if len(self.slots) > _MOST_VALUES:
            raise Untraceable(f"it can read over {_MOST_VALUES:,} Python values, such as {path}")
        try:
            value = holder[key]
        except (LookupError, AttributeError, ValueError):  # An empty slot or cell, which the step may fill.
            raise Untraceable(f"{path} has no value yet") from None
        self.slots[place] = Slot(holder, key, value, path)
        if not is_number(value):
            self.visit(value, path)
        elif (seen := self._stand_in(path, value, lambda: holder[key])) is not value:
            holder[key] = self.stand_ins[place] = seen

    def visit(self, value: Any, path: str) -> None:
        if is_number(value):
            self._stand_in(path, value, None)
        elif not isinstance(value, _CONSTANT) and id(value) not in self._seen:
            self._seen[id(value)] = value
            if not self._visit_data(value, path) and not self._visit_code(value, path):
                self._visit_object(value, path)

    def _visit_data(self, value: Any, path: str) -> bool:
        if isinstance(value, torch.Tensor):
            if gradient_hooks(value):
                raise Untraceable(f"{path} has a hook on its gradient")
            self.tensors.append(value)
        elif isinstance(value, np.ndarray) and value.size <= _MOST_VALUES and not value.dtype.hasobject:
            self.arrays.append((value, value.tobytes(), path))
            self._stand_in(path, zlib.crc32(value.tobytes()), None)
        elif isinstance(value, (tuple, frozenset)):
            for place, item in enumerate(value):
                self.visit(item, f"{path}[{place}]")
        elif isinstance(value, _CONTAINERS):
            self.containers[id(value)] = value, _contents(value), path
            keys = (
                list(value) if isinstance(value, dict) else range(len(value) * (not isinstance(value, set)))
            )
            for key in keys:
                self._add_slot(value, key, f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]")
        else:
            return False
        if _is_users(type(value).__module__):
            self.visit(type(value), type(value).__name__)
            self._add_instance(value, path)
        return True

    def _visit_code(self, value: Any, path: str) -> bool:
        if isinstance(value, types.MethodType):
            self.visit(value.__self__, path)
            self.visit(value.__func__, value.__func__.__qualname__)
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, value.keywords), path)
        elif isinstance(value, (property, staticmethod, classmethod, functools.cached_property)):
            self.visit(tuple(getattr(value, name, None) for name in ("fget", "__func__", "func")), path)
        elif isinstance(value, types.BuiltinFunctionType) and not isinstance(
            value.__self__, (types.ModuleType, type, type(None))
        ):
            self.visit(value.__self__, path)
        elif isinstance(value, (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)):
            self._visit_definition(value, path)
        else:
            return callable(value) and getattr(value, "__module__", None) in (
                "numpy",
                "typing",
                "rl.accel.compile",
            )
        return True

    def _visit_definition(self, value: Any, path: str) -> None:
        module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or "builtins"
        if isinstance(value, types.FunctionType):  # A decorator may have lent it another's name.
            module = str(value.__globals__.get("__name__"))
        if module.partition(".")[0] in _PURE and "random" not in module:
            self.visit(getattr(value, "__dict__", {}).get("__wrapped__"), path)
        elif not _is_users(module) or isinstance(value, types.BuiltinFunctionType):
            raise Untraceable(f"it uses {module}, which may give another result each time")
        elif isinstance(value, type):
            self.containers[id(value)] = vars(value), dict(vars(value)), value.__name__
            self._add_namespace(_Attributes(value), vars(value), value.__name__, True)
            self.visit(value.__bases__, path)
        else:
            self._add_instance(value, path)
            if isinstance(value, types.FunctionType):
                self.visit((value.__defaults__, value.__kwdefaults__), f"{path}'s defaults")
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    self._add_slot(self._seen.setdefault(id(cell), _Attributes(cell)), "cell_contents", name)

    def _visit_object(self, value: Any, path: str) -> None:
        kind = type(value)
        if not all(map(_is_transparent, kind.__mro__)):
            raise Untraceable(f"{path} is a {kind.__name__}, whose state cannot be compared")
        self.visit(kind, kind.__name__)
        self._add_instance(value, path)
        members = {name: member for base in kind.__mro__ for name, member in vars(base).items()}
        slots = [name for name, member in members.items() if isinstance(member, types.MemberDescriptorType)]
        self._add_namespace(_Attributes(value), [name for name in slots if name[:2] != "__"], path, True)

    def _add_instance(self, value: Any, path: str) -> None:
        if (attributes := getattr(value, "__dict__", None)) is None:
            return
        # A module's attributes are also its functions' globals, where a stand-in may be already.
        known = {key: slot.value for key in attributes if (slot := self.slots.get((id(attributes), key)))}
        self.containers[id(attributes)] = attributes, attributes | known, path
        keys = list(attributes)
        if isinstance(value, torch.nn.Module):
            for table in (attributes[name] for name in _MODULE_TABLES):
                self.visit(table, path)
            keys = [key for key in keys if key not in _MODULE_TABLES]
        self._add_namespace(attributes, keys, path, _is_users(type(value).__module__))

    def undo(self) -> str | None:
        """Put everything back as it was before the step. Returns the path of a thing that it changed."""
        changed = []
        for place, (holder, key, value, path) in self.slots.items():
            with contextlib.suppress(LookupError):  # Its container has shrunk, which is found below.
                if (now := holder[key]) is not value:
                    holder[key] = value
                if now is not self.stand_ins.get(place, value):
                    changed.append(path)
        for container, before, path in self.containers.values():
            now = _contents(container)
            if isinstance(before, dict):
                keys = [k for k in now | before if now.get(k, self) is not before.get(k, self)]
                changed += [f"{path}.{key}" for key in keys]
            elif keys := list(map(id, now)) != list(map(id, before)):  # type: ignore[assignment]
                changed.append(path)
            if keys and isinstance(container, _CONTAINERS):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(before)
        for array, data, path in self.arrays:
            if array.tobytes() != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
                changed.append(path)
        return changed[0] if changed else None


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, (dict, types.MappingProxyType)) else list(container)


def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    made_by_python = module.startswith("namedtuple_")
    return package not in _PURE and package not in sys.stdlib_module_names and not made_by_python


def _is_transparent(kind: type) -> bool:
    """Whether all that a class adds to its instances is Python attributes."""
    if kind.__module__ in ("abc", "typing", "collections.abc") or kind in (object, types.SimpleNamespace):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ".py"
    in_python = (
        kind.__flags__ & (1 << 9) and file.endswith(".py") and "__module__" in vars(kind)
    )  # A heap type.
    return bool(in_python) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
