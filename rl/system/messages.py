"""Notes and warnings for the person at the terminal."""

import logging
import sys

from rl.system import ranks


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar may be on this line.
        print(f"{clear}{prefix}{record.getMessage()}", file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print what the package logs. Commands call this; as a library it leaves logging alone."""
    logger = logging.getLogger("rl")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.WARNING if ranks.rank() else logging.INFO)
