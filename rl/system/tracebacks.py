"""Freeing a failed run's memory, which an exception keeps alive through its traceback's local variables."""

import contextlib
from traceback import walk_tb
from types import FrameType

from rl.system.authorship import is_shipped


def forget_locals(error: BaseException) -> None:
    """Clears the locals of Manyfold's finished functions, and of any function that holds the run or buffer.

    The traceback prints as before, and a debugger still finds the variables of the user's other functions.
    """
    errors, seen = [error], set()
    while errors:
        if id(error := errors.pop()) in seen:
            continue
        seen.add(id(error))
        errors += [other for other in (error.__cause__, error.__context__) if other is not None]
        for frame, _ in walk_tb(error.__traceback__):
            _clear(frame)


def _clear(frame: FrameType | None) -> None:
    """Clears the frame's callers too, which the traceback lacks if the error was raised again."""
    with contextlib.suppress(RuntimeError):  # Raised at the first frame that is still running.
        while frame is not None:
            caller = frame.f_back
            if _holds_the_run(frame):
                frame.clear()
                frame.f_locals  # noqa: B018  Before Python 3.13, reading refreshes a cached copy.
            frame = caller


def _holds_the_run(frame: FrameType) -> bool:
    kinds = {base.__module__ for value in frame.f_locals.values() for base in type(value).__mro__}
    ours = is_shipped(frame.f_globals.get("__name__"))
    return ours or any(kind.startswith(("rl.buffers.", "rl.training.run")) for kind in kinds)
