"""The Python state that a step has read, so that a change to any of it is noticed.

An object is *lasting* if it was there before the step: the step's own object, a class, a module, and whatever
is read from one of those. Each read of a lasting object makes a `Slot`. A container is taken whole, since
compiled code can read any of it unseen. An object whose state cannot be compared, such as a random generator
or a file, ends the trace before the step has used it.
"""

import functools
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl.compile import pure, torch_internals
from rl.compile.slots import (
    ABSENT,
    CONTAINERS,
    Array,
    ClassAttribute,
    Contents,
    Element,
    Item,
    Layout,
    Member,
    Setting,
    Slot,
    class_attribute,
    is_number,
    put_all,
)
from rl.compile.tracing import SCHEDULED, Untraceable, tracing
from rl.compile.variables import Variable

_MOST_VALUES = 20_000
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_IMMUTABLE = 1 << 8  # Among a class's flags.
_MEMBERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, *_MEMBERS)
_CLASS, _CELL = vars(object)["__class__"], vars(types.CellType)["cell_contents"]


class Reads:
    """`on_number(path, number, read, scheduled)` returns the number, or a `Variable` to put in its place.

    `read` gives the number's value at a later time; it is None for a number that cannot be replaced.
    """

    def __init__(self, on_number: Callable[..., Any]) -> None:
        self.slots: dict[tuple[int, type, Any], Slot] = {}
        self.variables: dict[Slot, Any] = {}
        self._on_number = on_number
        self._lasting: dict[int, tuple[Any, str]] = {}  # Each with its path.
        self._paths: set[str] = set()  # Of the numbers.
        self._entered: set[Any] = set()
        self._special_methods: dict[type, dict[Any, list[str]]] = {}  # The names of each function.
        self.settings, self.kernel_choices = (
            [Setting(*each) for each in own] for own in torch_internals.settings()
        )

    def is_lasting(self, value: Any) -> bool:
        return id(value) in self._lasting

    def _read(self, kind: type[Slot], holder: Any, key: Any, path: str, whole: bool = True) -> Any:
        """Guards a slot and returns its value. Unless `whole`, the value's contents are not guarded."""
        place = id(holder), kind, key
        if (slot := self.slots.get(place)) is None:
            if len(self.slots) > _MOST_VALUES:
                raise Untraceable(f"it can read over {_MOST_VALUES:,} Python values, such as {path}")
            if type((slot := kind(holder, key, path)).value) is Variable:
                raise Untraceable(f"{path} changes, and is read through two classes")
            self.slots[place] = slot
            if is_number(slot.value):
                scheduled = kind is Item and key in dict.get(holder, SCHEDULED, ())
                seen = self._on_number(self._unique(path), slot.value, slot.get, scheduled)
                if seen is not slot.value:
                    slot.put(self.variables.setdefault(slot, seen))
                    if slot.get() is not seen:
                        raise Untraceable(f"{path} changes, and is read-only")
        if whole and not is_number(slot.value):
            self.take(slot.value, path)
        return slot.value

    def _unique(self, path: str) -> str:
        while path in self._paths:
            path += "'"
        self._paths.add(path)
        return path

    def read_global(self, frame: types.FrameType, name: str) -> None:
        path = f"{frame.f_globals.get('__name__')}.{name}"
        if self._read(Item, frame.f_globals, name, path) is ABSENT:
            self._read(Item, frame.f_builtins, name, name)

    def read_attribute(self, owner: Any, name: str) -> None:
        """As Python looks it up. A property or `__getattr__` then runs, and is followed like all code."""
        kind = type(owner)
        if kind is super:
            bases = owner.__self_class__.__mro__
            later = bases[bases.index(owner.__thisclass__) + 1 :]
            self._read_class(next((base for base in later if name in vars(base)), object), name)
            return
        if issubclass(kind, type):
            if name == "__dict__":
                raise Untraceable(f"it reads all attributes of the class {owner.__name__}")
            if self._read_class(owner, name) is ABSENT:
                self._read_class(kind, name)
            return
        if issubclass(kind, types.ModuleType):
            self.take(owner, "")
            getattr(owner, name, None)  # A module may load a part at its first use.
        if not self.is_lasting(owner):
            self._read_class(kind, name)
            return
        path, descriptor = self._path(owner, name), class_attribute(kind, name)
        if type(descriptor) in _MEMBERS:
            self.take(descriptor, path)
            if name == "__dict__":
                self.take(self._namespace(owner), self._lasting[id(owner)][1])
            elif descriptor.__objclass__ not in (np.ndarray, *torch_internals.TENSOR_CLASSES):
                self._read(Member, owner, descriptor, path)
            return
        namespace = None if hasattr(type(descriptor), "__set__") else self._namespace(owner)
        if namespace is None or self._read(Item, namespace, name, path) is ABSENT:
            self._read_class(kind, name)

    def read_module_part(self, module: torch.nn.Module, name: str) -> None:
        """What `nn.Module.__getattr__` reads. Followed as it is written, it would take all attributes."""
        if self.is_lasting(module):
            namespace, path = self._namespace(module), self._path(module, name)
            tables = [table for table in _MODULE_TABLES if name in namespace.get(table, ())] or _MODULE_TABLES
            for table in tables:
                if (parts := self._read(Item, namespace, table, path, whole=False)) is not ABSENT:
                    self._read(Item, parts, name, path)

    def _path(self, owner: Any, name: str) -> str:
        path = self._lasting[id(owner)][1]
        return path if name in _MODULE_TABLES else f"{path}.{name}"

    def _namespace(self, owner: Any) -> Any:
        """Its `__dict__`, or None."""
        if issubclass(type(owner), types.ModuleType):
            return vars(owner)
        if (descriptor := class_attribute(type(owner), "__dict__")) is ABSENT:
            return None
        if type(descriptor) not in _MEMBERS:
            raise Untraceable(f"{type(owner).__name__} has a __dict__ of its own making")
        path = self._lasting[id(owner)][1]
        return self._read(Member, owner, descriptor, f"{path}.__dict__", whole=False)

    def _read_class(self, kind: type, name: str) -> Any:
        path = f"{kind.__name__}.{name}"
        if not kind.__flags__ & _IMMUTABLE:
            return self._read(ClassAttribute, kind, name, path)
        if (value := class_attribute(kind, name)) is not ABSENT and not is_number(value):
            self.take(value, path)
        return value

    def enter(self, function: types.FunctionType) -> None:
        """A lasting function is about to run."""
        if function in self._entered:
            return
        self._entered.add(function)
        self.take(function, function.__qualname__)
        path = self._lasting[id(function)][1]
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self._read(Member, function, vars(types.FunctionType)[name], f"{path}.{name}")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._read(Member, cell, _CELL, f"{name} in {path}")

    def read_special_methods(self, kind: type, function: types.FunctionType) -> None:
        """Python calls them, as for `len(x)` or `x + y`, with no instruction that looks them up."""
        if kind not in self._special_methods:
            found = self._special_methods[kind] = {}
            for base in kind.__mro__:
                for name, value in () if base.__flags__ & _IMMUTABLE else vars(base).items():
                    if type(value) is types.FunctionType and name.startswith("__"):
                        found.setdefault(value, []).append(name)
        for name in self._special_methods[kind].pop(function, ()):
            self._read_class(kind, name)

    def take(self, value: Any, path: str) -> None:
        """Notes that the step has obtained a lasting value, and guards its contents if it is a container."""
        kind = type(value)
        if id(value) in self._lasting or value is ABSENT or value is tracing:
            return
        if is_number(value):
            self._on_number(self._unique(path), value, None)
        elif kind in _METHODS:
            if value.__name__ in pure.UNFOLLOWED:
                raise Untraceable(f"it uses {value.__qualname__}, which a trace cannot follow")
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType, types.ClassMethodDescriptorType):
            self._take_compiled_function(value, path)
        elif issubclass(kind, type) or (issubclass(kind, pure.CONSTANTS) and not _has_own_state(kind)):
            pass
        elif not pure.is_transparent(kind):
            raise Untraceable(f"{path} is a {kind.__name__}, whose state cannot be compared")
        else:
            self._lasting[id(value)] = value, value.__name__ if issubclass(kind, types.ModuleType) else path
            if not kind.__flags__ & _IMMUTABLE:
                self._read(Member, value, _CLASS, f"{path}.__class__", whole=False)
            self._take_parts(value, kind, path)

    def _take_compiled_function(self, function: Any, path: str) -> None:
        owner: Any = getattr(function, "__self__", getattr(function, "__objclass__", None))
        if pure.is_pure(function):
            return
        if issubclass(type(owner), type) and pure.can_be_made(owner):
            return
        is_method = class_attribute(type(owner), function.__name__) is not ABSENT
        if not is_method or issubclass(type(owner), (type, types.ModuleType)):
            module = getattr(function, "__module__", None) or getattr(owner, "__name__", "")
            raise Untraceable(f"it uses {module}.{function.__name__}, which a trace cannot follow")
        self._read_class(type(owner), function.__name__)
        self.take(owner, path)

    def _take_parts(self, value: Any, kind: type, path: str) -> None:
        if issubclass(kind, torch.Tensor):
            self._take_tensor(value, path)
        elif issubclass(kind, np.ndarray):
            if value.size > _MOST_VALUES or value.dtype.hasobject:
                raise Untraceable(f"{path} is an array that is too large to compare, or holds objects")
            self.take(zlib.crc32(self._read(Array, value, None, path, whole=False)[2]), path)
        elif issubclass(kind, (tuple, frozenset)):
            for place, item in enumerate((tuple if issubclass(kind, tuple) else frozenset).__iter__(value)):
                self.take(item, f"{path}[{place}]")
        elif issubclass(kind, CONTAINERS):
            self._take_container(value, path)
        elif kind is types.MethodType:
            self.take(value.__self__, path)
            self.take(value.__func__, getattr(value.__func__, "__qualname__", path))
        elif issubclass(kind, functools.partial):
            if type(value.func) is types.BuiltinFunctionType and value.func in pure.REFLECTIVE:
                raise Untraceable(f"{path} calls {value.func.__name__} where a trace cannot see it")
            self.take(value.func, path)
            for argument in value.args:
                self.take(argument, path)
            self.take(value.keywords, path)
        elif issubclass(kind, (staticmethod, classmethod)):
            self.take(value.__func__, path)
        elif issubclass(kind, property):
            self.take(value.fget, path)
        elif issubclass(kind, weakref.ref):
            self.take(weakref.ref.__call__(value), path)
        elif kind is slice:
            self.take((value.start, value.stop, value.step), path)

    def _take_tensor(self, tensor: torch.Tensor, path: str) -> None:
        with torch_internals.unseen():
            if not torch_internals.is_plain(tensor):
                raise Untraceable(f"{path} is a sparse or complex tensor, or a subclass of Tensor")
            if torch_internals.gradient_hooks(tensor):
                raise Untraceable(f"{path} has a hook on its gradient")
            self._read(Layout, tensor, None, f"the layout or requires_grad of {path}", whole=False)

    def _take_container(self, container: Any, path: str) -> None:
        contents = self._read(Contents, container, None, path, whole=False)
        for place, item in enumerate(contents):
            if isinstance(container, set):
                self.take(item, f"{path}[{place}]") if not is_number(item) else None
            elif not isinstance(container, dict):
                self._read(Element, container, place, f"{path}[{place}]")
            elif type(key := item[0]) is str:
                self._read(Item, container, key, f"{path}.{key}")
            else:
                self.take(key, f"{path}'s key {place}") if not is_number(key) else None
                self._read(Item, container, key, f"{path}[{key if type(key) is int else place}]")

    def all_slots(self) -> list[Slot]:
        return [*self.settings, *self.kernel_choices, *self.slots.values()]

    def guarded_slots(self) -> list[Slot]:
        return [*self.settings, *(slot for slot in self.slots.values() if slot not in self.variables)]

    def undo(self) -> str | None:
        """Puts everything back as it was before the step. Returns the path of a thing that it changed."""
        slots = self.all_slots()
        with torch_internals.unseen():
            changed = [
                slot.path
                for slot in slots
                if not (
                    slot.get() is self.variables[slot] if slot in self.variables else slot.matches(slot.get())
                )
            ]
            put_all([(slot, slot.value) for slot in slots])
        return changed[0] if changed else None


def _has_own_state(kind: type) -> bool:
    """A subclass of a constant, such as an enum of strings, or a row of a structured array."""
    has_attributes = class_attribute(kind, "__dict__") is not ABSENT
    return kind is np.void or (issubclass(kind, (str, bytes, complex)) and has_attributes)
