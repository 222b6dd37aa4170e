"""W&B's client, in a separate process. Each client writes one part of a W&B run."""

import contextlib
import gc
import itertools
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rl.system.channel import Channel
from rl.system.process import Child

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B itself reports 255 after Ctrl-C.
_DYING_SECONDS = 5.0


class Part(NamedTuple):
    folder: Path
    url: str | None = None  # None: offline.
    reason: str = ""  # Why the part is offline. Empty if the user chose offline mode.


class ClientError(Exception):
    """The client has failed and must be replaced. A client that hangs raises `TimeoutError` instead."""


class UnreachableError(ClientError):
    """The run could not begin online. The message completes "W&B is offline, as ..."."""


class _Process:
    """The child, and a thread that hands each of its answers to the client that waits for it."""

    def __init__(self) -> None:
        self._child = Child("wandb", _serve)
        self._process = psutil.Process(self._child.pid)
        self.inboxes: dict[int, queue.SimpleQueue[Any]] = {}
        self.failure: Exception | None = None
        self._killed = False
        self._reader = threading.Thread(target=self._read, name="wandb-answers", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        try:
            while True:
                client, answer = self._child.channel.receive()
                self.inboxes[client].put(answer)
        except (EOFError, OSError):
            cause = None if self._killed else ClientError(f"its process {self._child.cause_of_death()}")
            self.failure = cause or TimeoutError("its process hung")
        for inbox in list(self.inboxes.values()):
            inbox.put(self.failure)

    def call(self, client: int, method: str, arguments: tuple[Any, ...]) -> Any:
        self._child.channel.send((client, method, arguments))
        if isinstance(answer := self.failure or self.inboxes[client].get(), Exception):
            raise answer
        return answer

    def kill(self) -> None:
        """W&B's core leaves the process group, so each child is killed by pid."""
        self._killed = True
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self) -> None:
        self.kill()
        self._reader.join(_DYING_SECONDS)
        self._child.end()


class Processes:
    """One process serves all runs of a batch. A run that has failed in it goes on in a second, and so on."""

    def __init__(self) -> None:
        self._live: dict[Any, _Process] = {}
        self._lock, self._numbers = threading.Lock(), itertools.count()

    def join(self, key: Any) -> tuple[_Process, int]:
        with self._lock:
            if key not in self._live or self._live[key].failure:
                self._live[key] = _Process()
            process, number = self._live[key], next(self._numbers)
            process.inboxes[number] = queue.SimpleQueue()
        return process, number

    def leave(self, process: _Process, number: int) -> None:
        with self._lock:
            if process.inboxes.pop(number, None) is None or process.inboxes:
                return
            self._live = {key: each for key, each in self._live.items() if each is not process}
        process.close()


class Client:
    """Calls the methods of a `_Session` in a child process, which serves all clients with the same `key`."""

    def __init__(self, processes: Processes, key: Any) -> None:
        self._processes = processes
        self._process, self._number = processes.join(key)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.call(self._number, method, arguments)

    def kill(self) -> None:
        """Ends a call that hangs, and with it those of the process's other clients. Safe from any thread."""
        self._process.kill()

    def close(self) -> None:
        self._processes.leave(self._process, self._number)


def _serve(channel: Channel) -> None:
    import wandb  # noqa: F401  Imported now, while the learner builds the run.

    gc.freeze()
    core, sending = _Core(), threading.Lock()
    sessions: dict[int, tuple[_Session, ThreadPoolExecutor]] = {}

    def answer(client: int, session: _Session, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(session, method)(*arguments)
        except Exception as error:
            core.open.discard(session)
            kind = next((k for k in (TimeoutError, UnreachableError) if isinstance(error, k)), ClientError)
            result = kind(_first_line(error))
        with sending:
            channel.send((client, result))

    while True:
        client, *call = channel.receive()
        if client not in sessions:  # Each has a thread, so that one slow upload delays no other.
            sessions[client] = _Session(core), ThreadPoolExecutor(1)
        sessions[client][1].submit(answer, client, sessions[client][0], *call)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class _Core:
    """What the sessions share. It receives W&B's terminal output, the only place where W&B reports that the
    server refused rows. That does not say whose, so all sessions then send theirs again.
    """

    def __init__(self) -> None:
        self.gave_up = False
        self.open: set[_Session] = set()
        self.lock = threading.Lock()  # Held while W&B's core process starts or ends.

    def info(self, message: str) -> None:
        self.gave_up |= "Fatal error while uploading" in message

    warning = error = info


class _Session:
    def __init__(self, core: _Core) -> None:
        self._core, self._stopped = core, threading.Event()

    def start(self, options: dict[str, Any], timeout: float, learner: int) -> Part | None:
        """Returns None if W&B is disabled. `learner` is the pid of the process that trains."""
        import wandb

        if os.environ.get("WANDB_RUN_ID") != options["id"]:  # Under a sweep's agent W&B would ignore our id.
            os.environ.pop("WANDB_SWEEP_ID", None)
        given = {"mode": options.pop("mode")} if "mode" in options else {}
        with self._core.lock:
            chosen = wandb.setup(wandb.Settings(silent=True, **given)).settings
            mode, reason = chosen.mode, ""
            if mode == "disabled":
                return None
            wandb.termsetup(chosen, self._core)
            self._core.open.add(self)
        # W&B's metadata would describe this process, not the learner. provenance.json has the learner's.
        settings: dict[str, Any] = {
            "silent": True,
            "console": "off",
            "disable_git": True,
            "x_disable_meta": True,
            "reinit": "create_new",
        }
        settings |= {"x_stats_pid": learner, "x_stats_track_process_tree": True, "stop_fn": self._stopped.set}
        options["resume"] = "allow"  # Offline too: `wandb sync` needs this option to join the parts.
        if mode not in ("offline", "dryrun"):
            limits = {"init_timeout": timeout, "finish_timeout": timeout, "finish_timeout_raises": True}
            try:
                # This process has no terminal, so W&B cannot ask for a key.
                return self._begun(wandb.init(**options, settings=settings | limits))
            except wandb.Error as error:
                if "No API key" not in str(error):  # W&B's core would go on trying, under this run's id.
                    raise UnreachableError(f"it could not connect ({_first_line(error)})") from None
                reason = "it has no API key"
        return self._begun(wandb.init(**options, mode="offline", settings=settings))._replace(reason=reason)

    def _begun(self, run: Any) -> Part:
        self._run = run
        run.define_metric("*", step_metric="env_steps")
        folder = Path(run.dir).parent
        return Part(folder) if run.offline else Part(folder, run.url)

    def was_stopped(self) -> bool:
        """Whether the Stop button, or a W&B sweep's early termination, has stopped the run."""
        return self._stopped.is_set()

    def next_step(self) -> int:
        """W&B's number for the next row. Before the first `log`, the number is 0 even for a resumed run."""
        return int(self._run.step)

    def log(self, row: dict[str, Any], step: int | None) -> None:
        """`step` counts rows, not env steps. W&B drops a row whose step is below the last one logged."""
        import wandb

        if "eval/video" in row:
            row["eval/video"] = wandb.Video(row["eval/video"], format="mp4")
        self._run.log(row, step=step, commit=True)

    def finish(self, summary: dict[str, Any]) -> None:
        import wandb

        self._run.summary.update(summary)
        self._run.finish(exit_code=_EXIT_CODES[summary["status"]])
        with self._core.lock:
            self._core.open.discard(self)
            if not self._core.open:
                wandb.teardown()
        if self._core.gave_up:
            raise ClientError("the server refused some of it")
