"""Calling a run's callbacks, and the view of the run that they are given."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rl.core.agent import Buffer
from rl.core.callback import Callback
from rl.core.errors import ConfigError
from rl.core.rows import stacked_numbers
from rl.nets.modes import TrainingMode
from rl.state.attributes import Attributes
from rl.system import distributed
from rl.training.metrics import MetricTracker
from rl.training.parts import Parts

_RESERVED = ("env_steps", "seconds", "train_seconds", "status", "eval/return")


class LiveRun:
    """The `run` that callbacks are given. `rl.core.callback.RunView` documents it."""

    def __init__(self, parts: Parts, tracker: MetricTracker, folder: Path) -> None:
        self.agent, self.folder = parts.agent, folder
        self._live: tuple[Parts, MetricTracker] | None = parts, tracker
        self._final_steps = 0
        self.stopped = False
        self.rows: list[dict[str, float]] = []  # Logged by a callback, and not yet written.

    def close(self) -> None:
        """A callback may keep this object after the run, and must not keep the buffer and envs with it."""
        self._final_steps, self._live = self.env_steps, None

    def _while_live(self) -> tuple[Parts, MetricTracker]:
        if self._live is None:
            raise ConfigError("The run has ended, and keeps only its agent, env_steps and folder.")
        return self._live

    @property
    def buffer(self) -> Buffer:
        return self._while_live()[0].buffer

    @property
    def env_steps(self) -> int:
        return self._live[1].env_steps if self._live else self._final_steps

    def log(self, metrics: dict[str, Any]) -> None:
        for name in metrics:
            if name in _RESERVED or not isinstance(name, str):
                raise ConfigError(f"A callback cannot log under the name {name!r}. Use one like my/metric.")
        values = {name: stacked_numbers(name, [value]).item() for name, value in metrics.items()}
        if finite := {name: value for name, value in values.items() if math.isfinite(value)}:
            self.rows.append(self._while_live()[1].stamp() | finite)

    def stop(self) -> None:
        self.stopped = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._while_live()[0].source.call(method, *args, **kwargs)


class Callbacks:
    """A callback's exception is kept in `failure`, so that the run can save a checkpoint before it ends."""

    def __init__(
        self, callbacks: dict[str, Callback], view: LiveRun, write_row: Callable[[dict[str, float]], None]
    ) -> None:
        for name, callback in callbacks.items():
            if not isinstance(callback, Callback):
                raise ConfigError(f"callbacks.{name} must be a subclass of rl.Callback, not {callback!r}.")
        self._callbacks, self.view, self._write_row = callbacks, view, write_row
        self._attributes = {
            name: Attributes(callback, view.agent)
            for name, callback in callbacks.items()
            if not _overrides(callback, "state_dict")
        }
        self.want_scores = any(_overrides(callback, "on_evaluation") for callback in callbacks.values())
        self.follow_rounds = any(_overrides(callback, "on_round") for callback in callbacks.values())
        self.events = 0  # Counts the calls of callbacks, other than those after each round.
        self.training_mode: TrainingMode | None = None  # The run sets it after `on_start`.
        self.failure: Exception | None = None

    def start(self, chosen: Callable[[str], bool]) -> None:
        """Calls `on_start` of the callbacks whose names are chosen. Their rows wait for `write_rows`."""
        self._call([each for name, each in self._callbacks.items() if chosen(name)], "on_start", ())

    def call(self, hook: str, *arguments: Any) -> None:
        self._call(self._callbacks.values(), hook, arguments)
        if self.view.rows:
            self.write_rows()

    def _call(self, callbacks: Iterable[Callback], hook: str, arguments: tuple[Any, ...]) -> None:
        mode = self.training_mode
        for callback in callbacks:
            self.events += hook != "on_round"
            try:
                with contextlib.nullcontext() if mode is None else mode.heeding_calls():
                    getattr(callback, hook)(self.view, *arguments)
            except Exception as error:
                self.failure = self.failure or error

    def write_rows(self) -> None:
        while self.view.rows:
            self._write_row(self.view.rows.pop(0))

    def on_scores(self, rows: list[dict[str, float]]) -> None:
        """Only rank 0 evaluates, and its rows go to the callbacks of every rank."""
        for row in json.loads(distributed.broadcast(json.dumps(rows))):
            self.call("on_evaluation", row)

    def have_failed(self) -> bool:
        """Whether a callback has raised on any rank. The ranks also agree here on whether to stop."""
        if not self._callbacks:
            return False
        self.view.stopped = bool(distributed.all_reduce_max(self.view.stopped))
        return bool(distributed.all_reduce_max(self.failure is not None))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: (attributes.changes(), attributes.unsaved())
            if (attributes := self._attributes.get(name))
            else callback.state_dict()
            for name, callback in self._callbacks.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons why the callbacks were not restored exactly."""
        self.view.rows, lost = [], []
        for name, callback in self._callbacks.items():
            if name not in state:  # A fork has added it.
                continue
            if name in self._attributes:
                changes, unsaved = state[name]
                missing = self._attributes[name].load(changes) + unsaved
                lost += [f"callbacks.{name} has no state_dict that saves its {path}" for path in missing]
            elif _overrides(callback, "load_state_dict"):
                callback.load_state_dict(state[name])
            else:
                lost.append(f"callbacks.{name} has a state_dict but no load_state_dict")
        return lost


def _overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)
