"""Gives a sweep's job a new process once an earlier job has built a simulator in this one."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton

from rl.system.process import end_children
from rl.system.remote import Remote
from rl.system.resources import simulators_built
from rl.system.sweep_stop import StopFile, become_worker

_spent: set[str] = set()  # The sweeps that have built a simulator in this process.


class Task:
    """Hydra's task function for the sweep in `folder`. A launcher may send it to another process."""

    def __init__(self, function: Callable[[Any], Any], folder: Path) -> None:
        self._function, self._stop, self._sweep = function, StopFile(folder), uuid.uuid4().hex

    def __call__(self, config: Any) -> Any:
        if self._sweep in _spent and not self._stop.signal():  # A stopped job exits before it builds.
            return _in_new_process(self._function, config)
        before = len(simulators_built)
        try:
            return self._function(config)
        finally:
            if len(simulators_built) > before:
                _spent.add(self._sweep)


def _in_new_process(function: Callable[[Any], Any], config: Any) -> Any:
    job = Remote("The job", _Job)
    try:
        job.ask("run", function, config, Singleton.get_state())
        return job.answer()
    finally:
        end_children([job.process], grace=5.0)


class _Job:
    def run(self, function: Callable[[Any], Any], config: Any, hydra_state: Any) -> Any:
        become_worker(os.getppid())
        Singleton.set_state(hydra_state)
        return function(config)

    def close(self) -> None:
        pass
