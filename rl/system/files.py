"""Writing a file so that a crash or a full disk leaves the old one."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rl.core.errors import ManyfoldError

_READER_SECONDS = 30.0


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace(partial, path)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def replace(source: Path, target: Path) -> None:
    """Retries on Windows, which refuses while a program such as a virus scanner has either file open."""
    deadline = time.monotonic() + _READER_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(0.05)
    os.replace(source, target)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_error(path: Path, error: OSError) -> ManyfoldError:
    return ManyfoldError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is intact; "
        "once that is fixed, a run can go on with resume=RUN_DIR."
    )
