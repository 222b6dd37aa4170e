"""Turning stop signals into a request that the training loop checks between rounds."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2")
GRACE_SECONDS = 20.0  # Schedulers commonly kill a job 30 s after their signal.
STARTING_SECONDS = 300.0  # Building simulators is allowed at least this long.
COMPILING, _COMPILING_SECONDS = -1, 3600.0  # The heartbeat of a `TorchSimulator` that starts, and its time.


def stop_signals() -> list[int]:
    """The signals that stop a run. SIGHUP is left out under `nohup`."""
    numbers = {name: getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
    return [n for name, n in numbers.items() if name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]


STOP_SIGNALS = stop_signals()


class Interrupted(SystemExit):
    """A stop signal has ended the run, which has saved what it could."""


class Stalled(BaseException):
    """Raised wherever the main thread is stuck. An env's `except Exception` does not catch this."""


class StopRequest:
    """Handles stop signals until `close`. A second Ctrl-C ends the process only with `in_own_process`."""

    def __init__(self, in_own_process: bool = True) -> None:
        self.signal: int | None = None
        self._exits, self._requeue = in_own_process, False
        self._before: dict[int, Any] = {}
        self.watched: tuple[Callable[[], int], float | None] | None = None
        self._struck: object = None  # The watch for which the watchdog has just sent SIGTERM.
        self._closed = threading.Event()
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in stop_signals()}
            self._watchdog = threading.Thread(target=self._watch, daemon=True)
            self._watchdog.start()

    def requested(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, frame: object) -> None:
        if self._struck is not None and number == signal.SIGTERM:
            struck, self._struck = self._struck, None
            if struck is self.watched:
                raise Stalled
            return
        self._requeue |= number == getattr(signal, "SIGUSR2", None) and callable(self._before[number])
        if self.signal is None:
            self.signal = number
            if number == signal.SIGINT:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nStopping after this round. Ctrl-C again exits without a checkpoint.\n")
        elif number == signal.SIGINT and self._exits:
            os._exit(128 + number)  # The children's lifelines end them.
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    def watching(self, heartbeat: Callable[[], int] = int, timeout: float | None = None) -> Self:
        """Its block raises `Stalled` after no heartbeat for `timeout`, or `GRACE_SECONDS` after a signal."""
        self.watched = heartbeat, timeout
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.unwatch()

    def unwatch(self) -> None:
        self.watched = None

    def _watch(self) -> None:
        last, since = None, 0.0
        while not self._closed.wait(0.25):
            if (watched := self.watched) is None:
                continue
            beats, now = watched[0](), time.monotonic()
            if (mark := (id(watched), beats, self.signal)) != last:
                last, since = mark, now
            limit = GRACE_SECONDS if self.signal else patience(watched[1], beats)
            if limit is not None and now - since >= limit:
                self._struck, since = watched, now
                if hasattr(signal, "pthread_kill"):  # This also interrupts a sleep or a wait.
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                else:
                    signal.raise_signal(signal.SIGTERM)

    def pass_on(self) -> None:
        """submitit requeues its job at SIGUSR2. Its handler gets the signal once the run is closed."""
        if self._requeue:
            signal.raise_signal(signal.SIGUSR2)

    def close(self) -> None:
        self._closed.set()
        if self._before:
            self._watchdog.join()
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class MemberStop(StopRequest):
    """A member shares its batch's handlers and watchdog. A `signal` that it sets itself stops it alone."""

    def __init__(self, shared: StopRequest) -> None:
        self._shared = shared
        self._own: int | None = None

    @property
    def signal(self) -> int | None:
        return self._own or self._shared.signal

    @signal.setter
    def signal(self, number: int | None) -> None:
        self._own = number

    def watching(self, heartbeat: Callable[[], int] = int, timeout: float | None = None) -> Self:
        self._shared.watching(heartbeat, timeout)
        return self

    def unwatch(self) -> None:
        self._shared.unwatch()


def patience(timeout: float | None, beats: int) -> float | None:
    """How long a heartbeat may stand still. The first beat may take longer, since envs are being built."""
    return timeout and max(timeout, {0: STARTING_SECONDS, COMPILING: _COMPILING_SECONDS}.get(beats, 0))
