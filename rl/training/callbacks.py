"""Calling a run's callbacks, and what they may do to it."""

import contextlib
import json
import math
from typing import TYPE_CHECKING, Any

from rl.core.callback import Callback
from rl.core.errors import ConfigError
from rl.core.rows import stacked_numbers
from rl.state.attributes import Attributes
from rl.system import distributed

if TYPE_CHECKING:
    from rl.core.agent import Buffer
    from rl.training.run import Run

_RESERVED = ("env_steps", "seconds", "train_seconds", "status", "eval/return")


class Callbacks:
    """It is also the `run` that they are given. One that raises ends the run, but only after a checkpoint."""

    def __init__(self, run: "Run", callbacks: dict[str, Any]) -> None:
        for name, callback in callbacks.items():
            if not isinstance(callback, Callback):
                raise ConfigError(f"callbacks.{name} must be a subclass of rl.Callback, not {callback!r}.")
        self._run, self._callbacks = run, callbacks
        self._attributes = {
            name: Attributes(own, run.agent)
            for name, own in callbacks.items()
            if not _overrides(own, "state_dict")
        }
        self.agent, self.folder, self.last_step = run.agent, run.files.path, 0
        self.listen = any(_overrides(callback, "on_evaluation") for callback in callbacks.values())
        self.stopped = False
        self.failure: Exception | None = None
        self.rows: list[dict[str, float]] = []  # Logged, and not yet written.

    @property
    def buffer(self) -> "Buffer":
        return self._live().buffer

    @property
    def env_steps(self) -> int:
        return self._run.tracker.env_steps if hasattr(self._run, "tracker") else self.last_step

    def _live(self) -> "Run":
        """A callback that keeps this object after the run must not keep the buffer and the envs with it."""
        if not hasattr(self._run, "buffer"):
            raise ConfigError("The run has ended, and keeps only its agent, env_steps and folder.")
        return self._run

    def log(self, metrics: dict[str, Any]) -> None:
        for name in metrics:
            if name in _RESERVED or not isinstance(name, str):
                raise ConfigError(f"A callback cannot log under the name {name!r}. Use one like my/metric.")
        values = {name: stacked_numbers(name, [value]).item() for name, value in metrics.items()}
        if finite := {name: value for name, value in values.items() if math.isfinite(value)}:
            self.rows.append(self._live().tracker.stamp() | finite)

    def stop(self) -> None:
        self.stopped = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._live().source.call(method, *args, **kwargs)

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks.values():
            try:
                with (
                    contextlib.nullcontext()
                    if hook == "on_start"
                    else self._run.training_mode.heeding_calls()
                ):
                    getattr(callback, hook)(self, *arguments)
            except Exception as error:
                self.failure = self.failure or error
        if hook != "on_start":
            self.write_rows()

    def write_rows(self) -> None:
        while self.rows:
            self._run.log(self.rows.pop(0))

    def on_scores(self, rows: list[dict[str, float]]) -> None:
        """Rank 0 alone has scored, and every rank's callbacks hear of it."""
        for row in json.loads(distributed.broadcast(json.dumps(rows))):
            self.call("on_evaluation", row)

    def have_failed(self) -> bool:
        """On any rank. The ranks then also agree on whether to stop."""
        if not self._callbacks:
            return False
        self.stopped = bool(distributed.all_reduce_max(self.stopped))
        return bool(distributed.all_reduce_max(self.failure is not None))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: (own.changes(), own.unsaved())
            if (own := self._attributes.get(name))
            else callback.state_dict()
            for name, callback in self._callbacks.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons why that was not exact."""
        self.rows, lost = [], []
        for name, callback in self._callbacks.items():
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
