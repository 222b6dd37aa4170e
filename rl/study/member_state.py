"""The process's state that each member of a batch must see as its own."""

import os
import sys
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig

from rl.compile import torch_internals
from rl.state import random_streams
from rl.state.rollback import ModuleRollback
from rl.system.authorship import is_users
from rl.system.batch import current_member
from rl.system.signals import StopRequest

_DEVICES = ("cpu", "cuda")


class MemberState:
    """The global random streams, torch's modes, Hydra's config, the working directory, the standard streams,
    what the watchdog watches, and the global variables and class attributes of the user's modules.

    A module that a member first imports once it trains is its own, and the others import it again.
    `foreign` are the modules that were loaded before the sweep, and that the config does not name.
    """

    def __init__(self, stop: StopRequest, foreign: Collection[str]) -> None:
        self._stop, self._foreign, self._hydra = stop, foreign, HydraConfig.instance()
        self._outside = self._settings()
        self._variables: ModuleRollback | None = None
        self._streams = random_streams.read()
        self._late: dict[str, ModuleType] = {}
        self._imported: set[str] = set()  # When its turn began.

    def _settings(self) -> tuple[Any, ...]:
        modes = torch.is_grad_enabled(), torch_internals.function_modes(), _autocast()
        return *modes, self._hydra.cfg, os.getcwd(), sys.stdout, sys.stderr, self._stop.watched

    def _set(self, settings: tuple[Any, ...]) -> None:
        gradients, modes, autocast, self._hydra.cfg, folder, *rest = settings
        sys.stdout, sys.stderr, self._stop.watched = rest
        torch.set_grad_enabled(gradients)
        torch_internals.set_function_modes(modes)
        _set_autocast(*autocast)
        if folder != os.getcwd():
            os.chdir(folder)

    def leave(self) -> None:
        self._streams = random_streams.read_again(self._streams)
        self._generators = [(each, each.get_state()) for each in random_streams.torch_generators()]
        self._step_out()
        if self._variables is not None:
            self._variables.record()
            return
        self._variables = ModuleRollback(list(self._users_modules(sys.modules).values()))
        if (names := self._variables.tensors()) and (member := current_member.get()):
            member.apart = f"{names[0] or 'a default argument'} holds a tensor; keep it on an object instead"

    def enter(self) -> None:
        assert self._variables is not None
        self._variables.restore()
        for name, module in self._late.items():
            package, _, last = name.rpartition(".")
            sys.modules[name] = module
            if package in sys.modules:
                setattr(sys.modules[package], last, module)
        if len(sys.modules) != len(self._imported):
            self._imported = set(sys.modules)
        self._set(self._inside)
        random_streams.write(self._streams)
        for generator, state in self._generators:
            generator.set_state(state)

    def end(self) -> None:
        """A later batch must not start from what this member has learnt."""
        self._step_out()
        if self._variables is not None:
            self._variables.rewind()

    def _step_out(self) -> None:
        self._inside = self._settings()
        self._set(self._outside)
        if self._variables is None:
            return
        if len(sys.modules) != len(self._imported):
            found = self._users_modules(set(sys.modules) - self._imported)
            self._late |= {name: module for name, module in found.items() if _can_be_imported_again(module)}
        for name in self._late:
            package, _, last = name.rpartition(".")
            sys.modules.pop(name, None)
            if package in sys.modules and package not in self._late:
                vars(sys.modules[package]).pop(last, None)

    def _users_modules(self, names: Iterable[str]) -> dict[str, ModuleType]:
        found = {n: sys.modules[n] for n in list(names) if n not in self._foreign and is_users(n)}
        return {  # torch makes many modules that have no source.
            name: module
            for name, module in found.items()
            if "__file__" in getattr(module, "__dict__", {}) or name == "__main__"
        }


def _can_be_imported_again(module: ModuleType) -> bool:
    return module.__spec__ is not None and str(module.__spec__.origin).endswith(".py")


def _autocast() -> tuple[Any, ...]:
    """Torch keeps its casts of the weights until the depth is 0, so a wrong depth would freeze them."""
    torch.autocast_increment_nesting()
    devices = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _DEVICES]
    return torch.autocast_decrement_nesting(), torch.is_autocast_cache_enabled(), devices


def _set_autocast(depth: int, caches: bool, devices: list[tuple[str, bool, torch.dtype]]) -> None:
    while torch.autocast_increment_nesting() <= depth:
        pass
    while torch.autocast_decrement_nesting() > depth:
        pass
    torch.set_autocast_cache_enabled(caches)
    for device, enabled, dtype in devices:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
