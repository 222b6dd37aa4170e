"""Child processes that never outlive their parent.

A child is a fresh interpreter, as under `multiprocessing`'s spawn, with three differences. It does
not import the main script again, so it stays small and scripts need no `__main__` guard. It leads
its own process group, so Ctrl-C reaches the parent alone and whatever the child starts ends with
it. And it holds a lifeline, a pipe whose closing kills that group.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import connection
from typing import Any

from rl.system.channel import Channel
from rl.system.shared import SharedMemory
from rl.system.signals import STOP_SIGNALS

_SETTINGS = "MANYFOLD_CHILD"
_BOOT = (
    f"import json, os, sys; settings = json.loads(os.environ.pop('{_SETTINGS}')); "
    "sys.path[:] = settings['path']; from rl.system.process import _run_child; _run_child(settings)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_LIFELINES: weakref.WeakSet[Any] = weakref.WeakSet()


def _disown_children() -> None:
    """A fork of the parent must neither keep its children alive nor end them."""
    for lifeline in _LIFELINES:
        lifeline.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_children)


class Child:
    """Runs `main(channel)` in a new process, which may map the given shared memories."""

    def __init__(
        self, name: str, main: Callable[[Channel], None], memories: Iterable[SharedMemory] = ()
    ) -> None:
        reader, child_writer = connection.Pipe(duplex=False)
        child_reader, writer = connection.Pipe(duplex=False)
        lifeline, self._lifeline = connection.Pipe(duplex=False)
        ends = (child_reader, child_writer, lifeline)
        handles = [end.fileno() for end in ends]
        settings = {
            "path": [os.fspath(entry) for entry in sys.path],
            "handles": handles,
            # Schedulers signal every process of a job. What the parent handles is its to act on.
            "leave": [int(number) for number in STOP_SIGNALS if callable(signal.getsignal(number))],
        }
        options: dict[str, Any]
        if sys.platform == "win32":
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            options = {
                "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
            }
        else:
            options = {"pass_fds": handles + [m.descriptor for m in memories], "process_group": 0}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, f"manyfold-{name}"],
            env={**_ONE_THREAD, **os.environ, _SETTINGS: json.dumps(settings)},
            stdin=subprocess.DEVNULL,
            **options,
        )
        for end in ends:
            end.close()
        self.pid = self._process.pid
        self.channel = Channel(reader, writer)
        _LIFELINES.add(self._lifeline)
        self.channel.send(main)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def cause_of_death(self) -> str:
        """Completes the sentence "The process ..."."""
        try:
            code = self._process.wait(2)
        except subprocess.TimeoutExpired:
            return "closed its pipe"
        if code >= 0:
            return f"exited with exit code {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        hint = "; the machine may be out of memory" if name == "SIGKILL" else ""
        return f"was killed by {name} (exit code {code}{hint})"

    def end(self, grace: float = 0.0) -> None:
        """Give the child `grace` seconds to exit, then kill it and all that it started."""
        if self._lifeline.closed:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._lifeline.close()
        self.channel.close()

    def hang_up(self) -> None:
        """The child's next `receive` raises `EOFError`, which asks it to clean up and exit."""
        if not self._lifeline.closed:
            self.channel.send(_HangUp())  # Closing is not enough: a fork of ours may hold the pipe.
            self.channel.close()


class _HangUp:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _raise_end_of_file, ()


def _raise_end_of_file() -> None:
    raise EOFError


def end_children(children: Sequence[Child], grace: float) -> None:
    """Ask all to exit, and kill those that have not after `grace` seconds."""
    deadline = time.monotonic() + grace
    try:
        for child in children:
            child.hang_up()
        for child in children:
            child.end(max(deadline - time.monotonic(), 0))
    finally:
        for child in children:
            child.end()


def _run_child(settings: dict[str, Any]) -> None:
    for number in settings["leave"]:
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, not inherited by what an env starts.
    kind = getattr(connection, "PipeConnection", connection.Connection)
    reader, writer, lifeline = (kind(handle) for handle in settings["handles"])
    if sys.platform != "win32":
        for handle in settings["handles"]:
            os.set_inheritable(handle, False)
    _die_with_parent(lifeline)
    channel = Channel(reader, writer)
    with contextlib.suppress(EOFError):
        channel.receive()(channel)


def kill_when_closed(reader: int, target: int) -> None:
    """On Linux: when a pipe's other end closes, the kernel kills this process, or if negative, group.

    So it works even on an env that is stuck holding the GIL.
    """
    import fcntl

    fcntl.fcntl(reader, fcntl.F_SETOWN, target)
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)


def _die_with_parent(lifeline: Any) -> None:
    if sys.platform == "linux":
        kill_when_closed(os.dup(lifeline.fileno()), -os.getpgrp())
        if lifeline.poll():  # The parent was already gone.
            os._exit(1)
        return

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
