"""The lock that lets only one env thread at a time use the global random streams.

The lock is given up for good, so that the threads run in parallel, if no env draws during a trial period. It
is also given up if the envs seem to wait for one another, since holding it would then be a deadlock.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from rl.state.env_streams import Streams

_TRIAL = 2.0  # Seconds of steps without a draw, after which the lock is given up.
# Seconds until the lock's holder counts as waiting for another env: if the process is idle, and in any case.
_PATIENCE = {False: (0.5, 10.0), True: (3.0, 60.0)}  # By whether any env has drawn.


class StreamLock:
    """Serves the envs of one vector env. Once locking has `ended`, they all share the global streams."""

    def __init__(self) -> None:
        self.ended = False
        self.waited = False  # Whether locking ended because the envs seem to wait for one another.
        self._drawn = False
        self._spent = 0.0
        self._changed = threading.Condition()
        self._began: float | None = None  # When the present holder took the lock.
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
        """Waits for the lock. Returns False if locking ends first."""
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
        """Whether an env has drawn without the lock. Also ends the trial period when that is due.

        Call it between the vector env's calls. `shared` are the streams that were entered around them.
        """
        self.ended |= self._spent > _TRIAL and not self._drawn
        return self._raced or (self.ended and shared.used())
