"""Printing the package's log, and surviving a closed terminal or pipe."""

import logging
import os
import sys
from typing import Any

from rl.system import ranks
from rl.system.batch import current_member


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if member := current_member.get():  # A batch says each thing once.
            if (text := record.getMessage()) in (said := member.batch.shared(set)):
                return
            said.add(text)
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar may be on this line.
        print(f"{clear}{prefix}{record.getMessage()}", file=sys.stderr, flush=True)


def show_messages() -> None:
    """Prints what the package logs. Only commands call this, so importing `rl` leaves logging alone."""
    logger = logging.getLogger("rl")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.WARNING if ranks.rank() else logging.INFO)


class _Output:
    """A standard stream that discards its output once its reader has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def outlive_the_readers() -> None:
    """Keeps any `print`, including an env's, from ending the run after `| head` or a closed terminal."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # Closed from the start.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _Output(stream))
