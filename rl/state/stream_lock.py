"""Threads share the global random streams, so the envs that use them take turns."""

import threading
import time
from collections.abc import Callable
from typing import Any

from rl.state.env_streams import Streams

_TRIAL = 2.0  # Seconds of steps without a draw, after which the envs step all at once.
# Seconds after which an env counts as waiting for the others: while the process is idle, and at most.
_PATIENCE = {False: (0.5, 10.0), True: (3.0, 60.0)}  # By whether any has drawn.


class StreamLock:
    """For the envs of one vector env. Once turns have `ended`, all share the streams that are in place."""

    def __init__(self) -> None:
        self.ended = False
        self.waited = False  # They ended because the envs seem to wait for one another.
        self._drawn = False
        self._spent = 0.0
        self._changed = threading.Condition()
        self._began: float | None = None  # Of the present turn.
        self._raced = False

    def run(self, streams: Streams, function: Callable[[], Any], is_step: bool = False) -> Any:
        if self.ended or not self._take():
            return function()
        try:
            with streams:
                return function()
        finally:
            with self._changed:
                self._drawn = self._drawn or streams.used()
                self._raced |= self.ended and self._drawn
                self._spent += (time.monotonic() - (self._began or 0)) * is_step
                self._began = None
                self._changed.notify()

    def _take(self) -> bool:
        with self._changed:
            idle_since, worked = time.monotonic(), time.process_time()
            while self._began is not None and not self.ended:
                if self._changed.wait(0.1) or self._began is None:
                    continue
                now, (idle, most) = time.monotonic(), _PATIENCE[self._drawn]
                if time.process_time() - worked > 0.05:
                    idle_since, worked = now, time.process_time()
                if now - max(idle_since, self._began) > idle or now - self._began > most:
                    self.ended = self.waited = True
                    self._changed.notify_all()
            if not self.ended:
                self._began = time.monotonic()
            return not self.ended

    def raced(self, shared: Streams) -> bool:
        """Between the vector env's calls, around which `shared` were in place. Ends the trial in time."""
        self.ended |= self._spent > _TRIAL and not self._drawn
        return self._raced or (self.ended and shared.used())
