"""An exception holds the variables of every function that it passed through, for as long as it is kept."""

import contextlib
from traceback import walk_tb
from types import FrameType

from rl.system.authorship import is_shipped


def forget_locals(error: BaseException) -> None:
    """Those of Manyfold's finished functions, and of the user's that hold the buffer.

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
    """With its callers, which are not in the traceback of an error that was caught and raised later."""
    with contextlib.suppress(RuntimeError):  # At the first that is still running.
        while frame is not None:
            caller = frame.f_back
            if _holds_the_run(frame):
                frame.clear()
                frame.f_locals  # noqa: B018  Before Python 3.13 it is a copy, which reading renews.
            frame = caller


def _holds_the_run(frame: FrameType) -> bool:
    kinds = {base.__module__ for value in frame.f_locals.values() for base in type(value).__mro__}
    ours = is_shipped(frame.f_globals.get("__name__"))
    return ours or any(kind.startswith(("rl.buffers.", "rl.training.run")) for kind in kinds)
