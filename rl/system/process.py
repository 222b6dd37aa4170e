"""Child processes that never outlive their parent.

A child is a fresh interpreter, as under `multiprocessing`'s spawn, with three differences. It does
not import the main script again, so it stays small and scripts need no `__main__` guard. It leads
its own process group, so Ctrl-C reaches the parent alone and whatever the child starts ends with
it. And it holds a lifeline, a pipe whose closing kills that group. On Windows a job
object is both the group and the lifeline.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import connection
from typing import Any

from rl.system.channel import Channel, ParentChannel
from rl.system.messages import outlive_the_readers
from rl.system.mujoco_log import no_log_file
from rl.system.shared import SharedMemory
from rl.system.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

_DYING_SECONDS = 10.0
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


if sys.platform == "win32":
    import ctypes
    import uuid
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenJobObjectW.restype = wintypes.HANDLE

    def _checked(result: int | None) -> wintypes.HANDLE:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return wintypes.HANDLE(result)

    class _Job:
        """A job object. Windows kills its processes when its handle closes, as at the parent's death."""

        def __init__(self) -> None:
            self.name = f"manyfold-{uuid.uuid4().hex}"
            job = _checked(_kernel.CreateJobObjectW(None, self.name))
            self.close = weakref.finalize(self, _kernel.CloseHandle, job)
            self.close.atexit = False  # Owners that clean up at the exit come first.
            limits = (wintypes.DWORD * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, which is class 9.
            limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            _checked(_kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits)))

        @property
        def closed(self) -> bool:
            return not self.close.alive

    def _join_job(name: str) -> None:
        """The child joins by itself, because in a virtual environment the parent sees only a launcher."""
        if not (found := _kernel.OpenJobObjectW(1, False, name)):  # JOB_OBJECT_ASSIGN_PROCESS
            os._exit(1)  # The parent is already gone.
        job, this_process = wintypes.HANDLE(found), wintypes.HANDLE(-1)
        _checked(_kernel.AssignProcessToJobObject(job, this_process))
        _kernel.CloseHandle(job)

else:
    os.register_at_fork(after_in_child=_disown_children)


class Child:
    """Runs `main(channel)` in a new process, which may map the given shared memories.

    The child inherits the parent's environment variables, and `environment` overrides them.
    """

    def __init__(
        self,
        name: str,
        main: Callable[[Channel], None],
        memories: Iterable[SharedMemory] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        reader, child_writer = connection.Pipe(duplex=False)
        child_reader, writer = connection.Pipe(duplex=False)
        ends = [child_reader, child_writer]
        handles = [end.fileno() for end in ends]
        settings: dict[str, Any] = {
            "path": [os.fspath(entry) for entry in sys.path],
            "handles": handles,
            # Schedulers signal every process of a job. The child ignores those that the parent handles.
            "leave": [int(number) for number in STOP_SIGNALS if callable(signal.getsignal(number))],
        }
        options: dict[str, Any]
        if sys.platform == "win32":
            self._lifeline = _Job()
            settings["lifeline"] = self._lifeline.name
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            options = {
                "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
            }
        else:
            lifeline, self._lifeline = connection.Pipe(duplex=False)
            ends.append(lifeline)
            settings["lifeline"] = lifeline.fileno()
            inherited = [*handles, lifeline.fileno(), *(memory.descriptor for memory in memories)]
            options = {"pass_fds": inherited, "process_group": 0}
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, f"manyfold-{name}"],
            env={**_ONE_THREAD, **os.environ, **(environment or {}), _SETTINGS: json.dumps(settings)},
            stdin=subprocess.DEVNULL,
            **options,
        )
        for end in ends:
            end.close()
        self._name, self.pid = name, process.pid
        self.channel = ParentChannel(reader, writer, lambda: process.poll() is None)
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
        if code > 0xFFFF:  # Windows' crashes are known by their codes in hexadecimal.
            return f"crashed with exit code 0x{code:X}"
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
        self._lifeline.close()
        self.channel.close()
        try:
            self._process.wait(_DYING_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning(
                "The %s process (pid %d) was killed but has not ended. It may be stuck in a driver.",
                self._name,
                self.pid,
            )

    def hang_up(self) -> None:
        """The child's next `receive` raises `EOFError`, which asks it to clean up and exit."""
        if self._lifeline.closed:
            return
        if sys.platform != "win32":
            self.channel.send(_HangUp())  # Closing is not enough: a fork of ours may hold the pipe.
        self.channel.close()


class _HangUp:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _raise_end_of_file, ()


def _raise_end_of_file() -> None:
    raise EOFError


def end_children(children: Sequence[Child], grace: float) -> None:
    """Asks the children to exit, and kills any that still run after `grace` seconds."""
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
    outlive_the_readers()
    no_log_file()
    for number in settings["leave"]:
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, not inherited by what an env starts.
    if sys.platform == "win32":
        _join_job(settings["lifeline"])
        for handle in settings["handles"]:
            os.set_handle_inheritable(handle, False)
        channel = Channel(*map(connection.PipeConnection, settings["handles"]))
    else:
        for handle in (*settings["handles"], settings["lifeline"]):
            os.set_inheritable(handle, False)
        _die_with_parent(connection.Connection(settings["lifeline"]))
        channel = Channel(*map(connection.Connection, settings["handles"]))
    with contextlib.suppress(EOFError):
        channel.receive()(channel)


def kill_when_closed(reader: int, target: int) -> None:
    """Has Linux kill `target` when the pipe's other end closes. A negative `target` is a process group.

    The kernel sends the signal, so this works even on an env that is stuck holding the GIL.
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
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
