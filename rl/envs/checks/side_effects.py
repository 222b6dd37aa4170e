"""Stops a wrapper on trial before it writes synthetic steps to a file, a socket, a queue or a logger."""

import io
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_BUILTIN_WRITERS = {
    *("open", "write", "writelines", "writerow", "writerows", "truncate", "tofile", "dump", "print"),
    *("mkdir", "rename", "unlink", "system", "fork", "fork_exec", "connect", "execute", "executemany"),
    *("sendall", "sendto", "put_nowait"),
}
_WRITING_PACKAGES = {"queue", "multiprocessing", "subprocess", "socket", "wandb", "tensorboard", "h5py"}


class SideEffect(BaseException):
    """Not an `Exception`, so that the wrapper's and the logging module's handlers let it through."""


def call_without_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises `SideEffect` in place of the function's first write. Printing counts as a write.

    A profile hook sees writes to files that are already open, which an audit hook would not.
    """
    previous: Any = sys.getprofile()
    sys.setprofile(_stop_at_write)
    try:
        return function(*arguments)
    finally:
        stopped = sys.getprofile() is None  # Python removes a hook that has raised.
        # A running cProfile is no function, and installs itself.
        previous.enable() if hasattr(previous, "enable") else sys.setprofile(previous)
        if stopped:
            raise SideEffect


def _stop_at_write(frame: FrameType, event: str, builtin: Any) -> None:
    if event == "c_call":
        if builtin.__name__ in _BUILTIN_WRITERS and not isinstance(
            builtin.__self__, (io.StringIO, io.BytesIO)
        ):
            raise SideEffect
    elif event == "call":
        module = frame.f_globals.get("__name__", "")
        if module == "torch.serialization" or module.partition(".")[0] in _WRITING_PACKAGES:
            raise SideEffect
