"""Trees of the attributes of torch modules, such as agents and policies, and of callbacks.

An env's state is mostly restored by replaying its episode, but a learner has only its trees. So here an array
of any size is copied, and values are restored in place, because an optimiser may refer to them.
"""

import functools
import io
import logging
import pathlib
import types
import weakref
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from rl.core.changes import Keyed
from rl.state.introspection import members, module_of
from rl.state.trees import OpaqueError, Path, Reader, Tree, Writer, array_tree, as_numpy
from rl.system.authorship import is_shipped

_CONSTANT = ("constant",)  # The tree of a value that a restore leaves as it is.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_CONSTANTS = (
    *(types.ModuleType, weakref.ref, functools.partial, pathlib.PurePath, range, slice, logging.Logger),
    *(gymnasium.Space, np.dtype, np.ufunc, torch.dtype, torch.device),
)


def attributes(owner: object) -> dict[str, Any]:
    """An object's attributes. For a module, those that its `state_dict` and torch's bookkeeping lack."""
    found = members(owner)
    if isinstance(owner, nn.Module):
        found = {name: value for name, value in found.items() if name not in _OF_EVERY_MODULE}
        buffers = owner.named_buffers(recurse=False)
        found |= {name: buffer for name, buffer in buffers if name in owner._non_persistent_buffers_set}
    return found


def is_machinery(value: Any) -> bool:
    """Whether `value` is one of Manyfold's objects, such as the run or a buffer, which save themselves."""
    return is_shipped(module_of(type(value))) and not isinstance(value, (nn.Module, tuple))


class ModuleReader(Reader):
    """Never raises `OpaqueError`: it skips what it cannot read, and describes that in `unreadable`.

    `known` maps the ids of the modules and tensors that are saved elsewhere to their names.
    """

    def __init__(self, known: dict[int, str] | None = None, max_nodes: int = 2_000_000) -> None:
        super().__init__(max_nodes=max_nodes)
        self._known = known or {}
        self._ancestors: set[int] = set()  # The ids of the values that are being read.
        self.has_arrays = False
        self.unreadable: str | None = None

    def __call__(self, value: Any, path: Path = ()) -> Tree:
        try:
            return super().__call__(value, path)
        except OpaqueError as error:
            too_many = self.nodes > self._max_nodes
            self.unreadable = self.unreadable or (str(error) if too_many else f"a {type(value).__name__}")
            return _CONSTANT

    def _reference(self, value: Any, path: Path) -> Tree:
        if id(value) in self._known:
            return "same", self._known[id(value)]
        if isinstance(value, _CODE):  # Code is not restored, but its name shows when it was replaced.
            return "constant", str(getattr(value, "__name__", ""))
        is_log = isinstance(value, io.IOBase) and (value.closed or not value.readable())
        if is_log or id(value) in self._ancestors or isinstance(value, _CONSTANTS) or is_machinery(value):
            return _CONSTANT
        return None

    def _content(self, value: Any, path: Path) -> Tree:
        self._ancestors.add(id(value))
        try:
            if isinstance(value, np.ndarray):
                if value.dtype.kind not in "biufcSU":
                    raise OpaqueError
                self.has_arrays = True
            elif hasattr(value, "load_state_dict") and not isinstance(value, dict):
                return "state_dict", self(value.state_dict()), self(_beside_state_dict(value))
            return super()._content(np.asarray(value) if isinstance(value, np.ndarray) else value, path)
        finally:
            self._ancestors.discard(id(value))

    def _array(self, value: np.ndarray, path: Path) -> Tree:
        return array_tree(value)

    def _tensor(self, value: Any, path: Path) -> Tree:
        if value.layout != torch.strided:
            raise OpaqueError
        self.has_arrays = True
        trains = value.is_leaf and value.requires_grad
        return "tensor", array_tree(as_numpy(value)), str(value.dtype), str(value.device), trains

    def _container_details(self, value: Any, path: Path) -> tuple[Any, Tree]:
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return factory if isinstance(value, dict) else getattr(value, "maxlen", None), None


def _beside_state_dict(value: Any) -> dict[tuple[str, str], Any]:
    """The attributes that torch's `state_dict` leaves out, by their module's path and their name."""
    if isinstance(value, nn.Module):
        return {(path, n): v for path, part in value.named_modules() for n, v in attributes(part).items()}
    if not isinstance(value, torch.optim.Optimizer):
        return {}
    of_every_optimizer = vars(torch.optim.Optimizer([torch.zeros(())], {})).keys()
    return {("", name): field for name, field in vars(value).items() if name not in of_every_optimizer}


class ModuleWriter(Writer):
    """Restores the trees of a `ModuleReader`. `find` gives the module or tensor that has a `known` name."""

    in_place = True

    def _assign(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Keyed) and name in owner._key_names:
            owner.set_key(name, value, forced=True)
        else:
            (setattr if isinstance(owner, nn.Module) else object.__setattr__)(owner, name, value)

    def _value(self, tree: Tree, present: Any, path: Path) -> Any:
        match tree:
            case ("constant", *_):
                return present
            case "tensor", array, dtype, device, trains:
                values = torch.from_numpy(self(array)).to(getattr(torch, dtype.removeprefix("torch.")))
                return _restored_tensor(values, device, trains, present)
            case "state_dict", state, (_, _, beside, *_) if hasattr(present, "load_state_dict"):
                present.load_state_dict(self(state, _without_tensors(present.state_dict())))
                for key, field in beside:
                    module, name = self(key)
                    self.set(present.get_submodule(module) if module else present, name, field)
                return present
        return super()._value(tree, present, path)


def _restored_tensor(values: torch.Tensor, device: str, trains: bool, present: Any) -> torch.Tensor:
    if isinstance(present, torch.Tensor):
        device = str(present.device)
        fits = (present.shape, present.dtype) == (values.shape, values.dtype) and present.is_leaf
        if fits and (trains or present.is_contiguous()):
            present.detach().copy_(values)
            return present.requires_grad_(trains)
    device = device if torch.cuda.is_available() else "cpu"
    return values.to(device, copy=True).requires_grad_(trains)


def _without_tensors(state: Any) -> Any:
    """A `state_dict` shares its tensors with its object, and only `load_state_dict` may write to those."""
    if isinstance(state, dict):
        return {key: _without_tensors(value) for key, value in state.items()}
    return None if isinstance(state, (torch.Tensor, list)) else state
