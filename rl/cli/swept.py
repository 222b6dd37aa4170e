"""A job's side of a sweep whose launcher runs it in another process."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rl.core.errors import TrainingError
from rl.runtime.signals import StopRequest

SWEEPER = "MANYFOLD_SWEEPER"  # The variable that holds the sweeper's process id.
STOP_FILE = ".stop"


@contextlib.contextmanager
def under_joblib(sweep_dir: Path, stop: StopRequest) -> Iterator[None]:
    """The job stops when the sweep is asked to, and dies with it."""
    sweeper = int(os.environ.get(SWEEPER, os.getpid()))
    if sweeper == os.getpid():  # With one job at a time, joblib starts no process.
        yield
        return
    _die_with(sweeper)
    if (sweep_dir / STOP_FILE).exists():
        raise TrainingError("The sweep was stopped before this job began.")
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if stop.signal is None and (sweep_dir / STOP_FILE).exists():
                stop.signal = signal.SIGTERM

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except SystemExit:  # At that, joblib would kill the other jobs before they have saved.
        raise TrainingError("The job was interrupted.") from None
    finally:
        done.set()


@functools.cache
def _die_with(sweeper: int) -> None:
    def watch() -> None:
        while os.getppid() == sweeper:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
