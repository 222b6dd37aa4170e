"""The compiled functions and classes that a traced step may use. Python code needs no list: it is followed.

Each gives the same result for the same arguments, or is one of torch's operations, which a trace records.
Any other makes the step run eagerly.
"""

import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import types
import typing
import warnings
import weakref
from typing import Any

import numpy as np
import torch

from rl.compile import torch_internals

# They read or write an attribute by its name, and are followed where the step calls them directly.
REFLECTIVE = {getattr, hasattr, setattr, delattr, vars}
REFLECTIVE_METHODS = {"__getattribute__", "__setattr__", "__delattr__"}
# Methods and attributes of compiled classes that reach further than their object's guarded state.
UNFOLLOWED = {
    "format",
    "format_map",
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__dir__",
    "__subclasses__",
}
UNFOLLOWED |= {"__globals__", "__closure__", "gi_frame", "tb_frame", "tofile", "dump", "ctypes", "base"}
UNFOLLOWED |= {"get_state", "set_state", "manual_seed", "seed", "initial_seed", "get_offset", "set_offset"}
UNFOLLOWED |= {"clone_state", "graphsafe_get_state", "graphsafe_set_state", "_version", "untyped_storage"}

_BUILTINS = (
    "abs all any bin callable chr divmod format hash id isinstance issubclass iter len max min next ord pow "
    "repr round sorted sum"
)
_NUMPY = "arange array asarray asanyarray ascontiguousarray empty zeros promote_types"

# Their instances never change. A generator does, but a trace holds the draws and not the numbers drawn.
CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), bool, str, bytes, complex, range, np.generic, np.dtype),
    *(np.ufunc, type(np.sum), types.GenericAlias, types.UnionType, types.CodeType, operator.itemgetter),
    *(
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch.iinfo,
        torch.Generator,
    ),
    *(type(collections.namedtuple("_", "field").field), *torch_internals.CONSTANTS),  # type: ignore[attr-defined]
)
# All state of their instances can be guarded.
_TRANSPARENT = {
    *(object, type, int, float, str, tuple, frozenset, slice, list, set, dict, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, types.ModuleType, typing.Generic),
    *(types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod),
    *(weakref.ref, np.ndarray, torch.Size, *torch_internals.TENSOR_CLASSES),
}
# A step may also make these, and they do not outlive it.
_TEMPORARY = {
    *(zip, map, filter, enumerate, reversed, super, *torch_internals.TEMPORARY_CLASSES),
    *(kind for kind in vars(itertools).values() if isinstance(kind, type)),
}


@functools.cache
def _functions() -> frozenset[Any]:
    offered = [value for module in (math, cmath, operator) for value in vars(module).values()]
    return frozenset(
        {
            *(value for value in offered if isinstance(value, types.BuiltinFunctionType)),
            *(getattr(builtins, name) for name in _BUILTINS.split()),
            *(getattr(np, name) for name in _NUMPY.split()),
            *(functools.reduce, warnings.warn, *REFLECTIVE, *torch_internals.pure_functions()),
        }
    )


def is_pure(function: Any) -> bool:
    return function in _functions()


def _is_compiled(kind: type) -> bool:
    slots = (types.MethodDescriptorType, types.WrapperDescriptorType)
    own = (each.__objclass__ for each in vars(kind).values() if type(each) in slots)
    return kind in own or getattr(vars(kind).get("__new__"), "__self__", None) is kind


def is_transparent(kind: type) -> bool:
    """Whether all that its instances hold can be guarded."""
    return all(base in _TRANSPARENT or not _is_compiled(base) for base in kind.__mro__)


def can_be_made(kind: type) -> bool:
    if issubclass(kind, (*CONSTANTS, BaseException)):
        return not issubclass(kind, (torch.Generator, np.datetime64))
    return all(base in _TRANSPARENT or base in _TEMPORARY or not _is_compiled(base) for base in kind.__mro__)
