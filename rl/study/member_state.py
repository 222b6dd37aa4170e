"""The process's state that each member of a batch must see as its own."""

import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig

from rl.compile import torch_internals
from rl.state import random_streams
from rl.state.rollback import Rollback
from rl.system.authorship import is_users
from rl.system.batch import current_member
from rl.system.signals import StopRequest


class MemberState:
    """The global random streams, torch's modes, Hydra's config, the working directory, what the watchdog
    watches, and the global variables and class attributes of the user's modules.

    `foreign` are the modules that were loaded before the sweep, and that the config does not name.
    """

    def __init__(self, stop: StopRequest, foreign: Collection[str]) -> None:
        self._stop, self._foreign, self._hydra = stop, foreign, HydraConfig.instance()
        self._outside = self._settings()
        self._variables: Rollback | None = None
        self._streams = random_streams.read()

    def _settings(self) -> tuple[Any, ...]:
        modes = torch.is_grad_enabled(), torch_internals.function_modes()
        return *modes, self._hydra.cfg, os.getcwd(), self._stop.watched

    def _set(self, settings: tuple[Any, ...]) -> None:
        gradients, modes, self._hydra.cfg, folder, self._stop.watched = settings
        torch.set_grad_enabled(gradients)
        torch_internals.set_function_modes(modes)
        if folder != os.getcwd():
            os.chdir(folder)

    def leave(self) -> None:
        self._streams = random_streams.read_again(self._streams)
        self._generators = [(each, each.get_state()) for each in random_streams.torch_generators()]
        self._inside = self._settings()
        self._set(self._outside)
        if self._variables is not None:
            self._variables.record()
            return
        self._variables = Rollback(*_users_code(self._foreign))
        if (names := self._variables.tensors()) and (member := current_member.get()):
            member.apart = f"{names[0] or 'a default argument'} holds a tensor; keep it on an object instead"

    def enter(self) -> None:
        assert self._variables is not None
        self._variables.restore()
        self._set(self._inside)
        random_streams.write(self._streams)
        for generator, state in self._generators:
            generator.set_state(state)


def _users_code(foreign: Collection[str]) -> Iterator[Any]:
    for name in [name for name in list(sys.modules) if name not in foreign and is_users(name)]:
        variables = getattr(sys.modules[name], "__dict__", {})
        has_source = "__file__" in variables or name == "__main__"  # torch makes many modules that have none.
        for value in list(variables.values()) if has_source else ():
            if isinstance(value, (type, types.FunctionType)) and value.__module__ == name:
                yield value
