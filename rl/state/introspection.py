"""What Python can tell about an object's attributes and a function's variables."""

import contextlib
import functools
import struct
import types
from collections.abc import Iterator
from typing import Any

# Instances of these packages' classes stand for something outside the process's Python objects.
_HANDLES = ("threading", "subprocess", "multiprocessing", "concurrent", "asyncio", "tempfile", "queue")


def members(value: Any) -> dict[str, Any]:
    """An object's instance attributes, from its `__dict__` and its slots. No `__getattr__` is run."""
    kind: Any = type(value)
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(value)
    return found


@functools.cache
def _slots(kind: Any) -> dict[str, Any]:
    every = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in every if isinstance(slot, types.MemberDescriptorType)}


def module_of(kind: type) -> str:
    return getattr(kind, "__module__", "builtins")  # SWIG's types have no module.


def is_transparent(value: Any) -> bool:
    """Whether `members` gives all of the object's state. An extension type has memory that Python hides."""
    kind: Any = type(value)
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    small = kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P")
    return small and not kind.__itemsize__ and module_of(kind).partition(".")[0] not in _HANDLES


def saves_itself(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and the code of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def names_used(code: types.CodeType) -> set[str]:
    """The names of the global variables and attributes that the code mentions."""
    return {name for inner in nested_code(code) for name in inner.co_names}


def closure(function: types.FunctionType) -> dict[str, types.CellType]:
    """The cells of the enclosing variables that the function uses and that have a value, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if _is_filled(cell)}


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
