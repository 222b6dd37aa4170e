"""Stopping all of a sweep's local jobs: the process that gets a signal writes its number to a file."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rl.core.errors import TrainingError
from rl.system.signals import STOP_SIGNALS, StopRequest

_in_worker = False


class StopFile:
    def __init__(self, sweep_dir: Path) -> None:
        self._path = sweep_dir / ".stop"

    def signal(self) -> int | None:
        try:
            return int(self._path.read_text() or signal.SIGTERM)  # Empty while it is being written.
        except FileNotFoundError:
            return None

    def write(self, number: int) -> None:
        with contextlib.suppress(OSError), self._path.open("x") as file:
            file.write(str(int(number)))

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)


def become_worker(sweeper: int) -> None:
    """Makes a joblib worker ignore stop signals. If an idle worker died, joblib would kill the busy ones."""
    global _in_worker
    _in_worker = True
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def die_with_sweeper() -> None:
        while os.getppid() == sweeper:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=die_with_sweeper, daemon=True).start()


@contextlib.contextmanager
def in_sweep(sweep_dir: Path, stop: StopRequest) -> Iterator[None]:
    """A context for one job, which stops when the sweep does, and stops the sweep when it gets a signal."""
    file, done = StopFile(sweep_dir), threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if number := file.signal():
                stop.signal = stop.signal or number

    try:
        if number := file.signal():
            sys.exit(128 + number)
        if _in_worker:
            threading.Thread(target=watch, daemon=True).start()
        yield
    except SystemExit:
        if _in_worker:  # On a `SystemExit`, joblib would kill the other jobs before they have saved.
            raise TrainingError("The job was interrupted.") from None
        raise
    finally:
        done.set()
        if stop.signal:
            file.write(stop.signal)
