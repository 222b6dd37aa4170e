"""Undoing the side effects of a trial call, such as asking a policy for actions only to check them.

A tree (trees.py) holds values, and can go into a checkpoint. A `Rollback` holds references, so it can put
back any object, but only in this process. Env processes import this module, so it must not import torch.
"""

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl.state.introspection import closure, names_used, saves_itself
from rl.state.random_streams import generator_state, is_generator, set_generator_state
from rl.state.trees import as_numpy
from rl.system.authorship import is_users

_SCALARS = (type(None), bool, int, float, str, bytes, np.generic)
_PLAIN = (*_SCALARS, np.ndarray, np.dtype, np.random.Generator, dict, list, tuple, set, collections.deque)
# A larger container or array is taken for a data set, which a trial does not change.
_MOST_PARTS, _MOST_ITEMS, _MOST_NUMBERS = 50_000, 5_000, 2**22


class _Part(NamedTuple):
    """One thing that can change: a container, an array, a random generator or a variable."""

    name: str  # Describes the variable or class attribute that leads to the part. May be empty.
    read: Callable[[], Any]  # Gives a list of references, an array, or a random generator's state.
    write: Callable[[Any], Any]
    is_tensor: bool = False


class Rollback:
    """Records the state that `roots` can reach, except through the objects in `but`.

    The record covers containers, arrays, torch modules without their parameters, and the user's objects. It
    includes the class attributes, closures and global variables of the user's code. `foreign` adds the
    objects of installed packages.
    """

    def __init__(self, *roots: Any, but: Iterable[Any] = (), foreign: bool = False) -> None:
        self._foreign = foreign
        self._parts: list[_Part] = []
        seen, waiting = {id(each): each for each in but}, collections.deque(("", root) for root in roots)
        while waiting and len(self._parts) < _MOST_PARTS:
            name, value = waiting.popleft()
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._enter(name, value))
        self.record()

    def record(self) -> None:
        """Takes the present state of the parts that were found at first."""
        self._contents = [part.read() for part in self._parts]

    def tensors(self) -> list[str]:
        """The variables and class attributes that lead to a tensor."""
        return [part.name for part in self._parts if part.is_tensor]

    def restore(self) -> None:
        """Swaps the recorded state with the present one, so a second call undoes the first."""
        present = [part.read() for part in self._parts]
        for part, now, before in zip(self._parts, present, self._contents, strict=True):
            if not _same(now, before):
                part.write(before)
        self._contents = present

    def changed(self) -> list[str]:
        """The variables and class attributes that have other values now."""
        pairs = zip(self._parts, self._contents, strict=True)
        return list(dict.fromkeys(p.name for p, before in pairs if p.name and not _same(p.read(), before)))

    def numbers(self) -> list[Any]:
        """The recorded floats and arrays, for comparing two records."""
        flat = (item for held in self._contents for item in (held if type(held) is list else [held]))
        return [
            np.asarray(item).tobytes() for item in flat if isinstance(item, (float, np.number, np.ndarray))
        ]

    def _enter(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Records the parts of `value` itself, and yields the values to which it refers."""
        if part := _data(name, value):
            self._parts.append(part)
        if isinstance(value, (dict, list, tuple, set, collections.deque)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items if len(value) <= _MOST_ITEMS else ():
                # Each torch module has a dozen empty dicts for hooks, which would use up `_MOST_PARTS`.
                if not (type(key) is str and "_hooks" in key and isinstance(item, dict) and not item):
                    yield name, item
        elif isinstance(value, type):
            yield from self._enter_class(value)
        elif isinstance(value, types.FunctionType):
            yield from self._enter_function(value)
        elif isinstance(value, (types.MethodType, functools.partial, staticmethod, classmethod, property)):
            links = ("__self__", "__func__", "func", "args", "keywords", "fget")
            yield from ((name, getattr(value, link, None)) for link in links)
        elif not part and not isinstance(value, types.ModuleType) and hasattr(value, "__dict__"):
            torch, module = sys.modules.get("torch"), type(value).__module__
            holds = isinstance(value, (types.SimpleNamespace, *([torch.nn.Module] if torch else [])))
            installed = self._foreign and module.partition(".")[0] not in sys.stdlib_module_names
            if (holds or installed or is_users(module)) and not (torch and torch.is_tensor(value)):
                yield from ((name, vars(value)), ("", type(value)))

    def _enter_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        yield from (("", base) for base in kind.__bases__)
        by_user = is_users(kind.__module__)
        self._parts.append(_Part("", lambda: _pairs(vars(kind)), functools.partial(_set_class, kind)))
        for key, member in list(vars(kind).items()):
            if (by_user and not key.startswith("__")) or key == "forward":
                name = f"the class attribute {kind.__name__}.{key}"
                self._parts.append(_Part(name, functools.partial(_entry, vars(kind), key), lambda _: None))
                yield from [(name, member)] if by_user else ()
            elif by_user and isinstance(member, types.FunctionType):
                yield "", member

    def _enter_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        if not is_users(function.__globals__.get("__name__", "__main__")):
            yield "", getattr(function, "__wrapped__", None)
            return
        yield "", (function.__defaults__, function.__kwdefaults__, vars(function))
        for key, cell in closure(function).items():
            yield (name := f"the variable {key}"), cell.cell_contents
            read, write = functools.partial(_in_cell, cell), functools.partial(_set_cell, cell)
            self._parts.append(_Part(name, read, write))
        names, spaces = sorted(names_used(function.__code__)), [function.__globals__]
        for space in spaces:  # The list grows by the user's modules, to find `settings.SCALE`.
            for key in filter(space.__contains__, names):
                value, name = space[key], f"the global variable {key}"
                read, write = functools.partial(_entry, space, key), functools.partial(_set_entry, space, key)
                self._parts.append(_Part(name, read, write))
                yield name, value
                is_users_module = isinstance(value, types.ModuleType) and is_users(value.__name__)
                if is_users_module and all(vars(value) is not other for other in spaces):
                    spaces.append(vars(value))


class ModuleRollback(Rollback):
    """Records all variables of the modules that are its roots, also those that are first assigned later.

    It adds parameters, and installed packages' objects that are plain data or have a `state_dict`. Other
    objects, such as a writer, may belong to a thread.
    """

    def __init__(self, modules: list[types.ModuleType]) -> None:
        self._modules = modules
        super().__init__(*modules)
        self._first = self._contents

    def rewind(self) -> None:
        """Puts back the state that was recorded at first."""
        self._contents = self._first
        self.restore()

    def _enter(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield from super()._enter(name, value)
        torch = sys.modules["torch"]
        if isinstance(value, types.ModuleType):
            yield from self._enter_module(value) if value in self._modules else ()
        elif isinstance(value, torch.nn.Parameter):  # An optimiser may move it to other memory.
            self._parts.append(_Part(name, lambda: [value.data, value.grad], functools.partial(_move, value)))
            yield name, value.data
        elif not isinstance(value, (type, types.FunctionType, torch.Tensor)) and hasattr(value, "__dict__"):
            plain = (*_PLAIN, torch.Tensor)
            if saves_itself(value) or all(isinstance(each, plain) for each in vars(value).values()):
                yield name, vars(value)

    def _enter_module(self, module: types.ModuleType) -> Iterator[tuple[str, Any]]:
        read, write = lambda: _pairs(_variables(module)), functools.partial(_set_variables, module)
        self._parts.append(_Part("", read, write))
        for key, value in _variables(module).items():
            if not isinstance(value, (type, types.FunctionType)) or value.__module__ == module.__name__:
                yield f"the global variable {key}", value


@contextlib.contextmanager
def undone(*roots: Any, but: Iterable[Any] = ()) -> Iterator[None]:
    """A context after which the state that `roots` can reach is as it was before."""
    before = Rollback(*roots, but=but)
    try:
        yield
    finally:
        before.restore()


def _data(name: str, value: Any) -> _Part | None:
    if isinstance(value, dict):
        return _Part(name, lambda: _pairs(value), functools.partial(_set_dict, value))
    if isinstance(value, (list, set, collections.deque)):
        add = value.update if isinstance(value, set) else value.extend
        return _Part(name, lambda: list(value), lambda items: (value.clear(), add(items)))
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _MOST_NUMBERS:
        return _Part(name, value.copy, functools.partial(np.copyto, value)) if value.dtype != object else None
    if is_generator(value):
        return _Part(name, lambda: [generator_state(value)], lambda held: set_generator_state(value, held[0]))
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor and value.layout == torch.strided:
        return _tensor(name, value.data, torch) if 0 < value.numel() <= _MOST_NUMBERS else None
    return None


def _tensor(name: str, data: Any, torch: Any) -> _Part:
    def write(values: np.ndarray) -> None:
        with torch.inference_mode():  # A tensor that was made in this mode can be written only in it.
            data.copy_(torch.from_numpy(values))

    return _Part(name, lambda: as_numpy(data).copy(), write, is_tensor=True)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return bool(one.shape != other.shape or one.tobytes() == other.tobytes())
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _pairs(mapping: Any) -> list[Any]:
    return [*mapping.keys(), *mapping.values()]


def _paired(content: list[Any]) -> dict[Any, Any]:
    return dict(zip(content[: len(content) // 2], content[len(content) // 2 :], strict=True))


def _set_dict(mapping: dict[Any, Any], content: list[Any]) -> None:
    mapping.clear()
    for key, value in _paired(content).items():
        mapping[key] = value


def _set_class(kind: type, content: list[Any]) -> None:
    members = _paired(content)
    for key in vars(kind).keys() - members.keys():
        type.__delattr__(kind, key)
    for key, member in members.items():
        if key not in vars(kind) or vars(kind)[key] is not member:
            type.__setattr__(kind, key, member)


def _variables(module: types.ModuleType) -> dict[str, Any]:
    """Imports are left out, since a package gets a submodule as an attribute only once."""
    every = vars(module).items()
    return {key: value for key, value in every if key[:2] != "__" and type(value) is not types.ModuleType}


def _set_variables(module: types.ModuleType, content: list[Any]) -> None:
    variables = _paired(content)
    for key in _variables(module).keys() - variables.keys():
        del vars(module)[key]
    vars(module).update(variables)


def _move(parameter: Any, content: list[Any]) -> None:
    parameter.data, parameter.grad = content


def _entry(space: Any, key: str) -> list[Any]:
    return [space[key]] if key in space else []


def _set_entry(space: dict[str, Any], key: str, content: list[Any]) -> None:
    space.update(zip([key], content, strict=False))


def _in_cell(cell: types.CellType) -> list[Any]:
    return [cell.cell_contents]


def _set_cell(cell: types.CellType, content: list[Any]) -> None:
    cell.cell_contents = content[0]
