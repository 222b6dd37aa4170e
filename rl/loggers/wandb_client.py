"""W&B's client, in a separate process. Each such process writes one part of a W&B run."""

import contextlib
import gc
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rl.system.channel import Channel
from rl.system.process import Child

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B itself reports 255 after Ctrl-C.


class Part(NamedTuple):
    folder: Path
    url: str | None = None  # None: offline.
    reason: str = ""  # Why the part is offline. Empty if the user chose offline mode.


class ClientError(Exception):
    """The client has failed and must be replaced. A client that hangs raises `TimeoutError` instead."""


class Client:
    """Calls the methods of a `_Session` in a child process. `kill` ends a call that hangs."""

    def __init__(self) -> None:
        self._child = Child("wandb", _serve)
        self._process = psutil.Process(self._child.pid)
        self._killed = False

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._child.channel.send((method, arguments))
            answer = self._child.channel.receive()
        except (EOFError, OSError):
            if self._killed:
                raise TimeoutError("its process hung") from None
            raise ClientError(f"its process {self._child.cause_of_death()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        """Safe from any thread. W&B's core leaves the process group, so each child is killed by pid."""
        self._killed = True
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self) -> None:
        self.kill()
        self._child.end()


def _serve(channel: Channel) -> None:
    import wandb  # noqa: F401  Imported now, while the learner builds the run.

    gc.freeze()
    session = _Session()
    while True:
        method, arguments = channel.receive()
        try:
            answer = getattr(session, method)(*arguments)
        except Exception as error:
            kind = TimeoutError if isinstance(error, TimeoutError) else ClientError
            answer = kind(_first_line(error))
        channel.send(answer)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class _Output:
    """Receives W&B's terminal output, the only place where W&B reports that the server refused rows."""

    gave_up = False

    def info(self, message: str) -> None:
        self.gave_up |= "Fatal error while uploading" in message

    warning = error = info


class _Session:
    def __init__(self) -> None:
        self._stopped = threading.Event()

    def start(self, options: dict[str, Any], timeout: float, learner: int) -> Part | None:
        """Returns None if W&B is disabled. `learner` is the pid of the process that trains."""
        import wandb

        if os.environ.get("WANDB_RUN_ID") != options["id"]:  # Under a sweep's agent W&B would ignore our id.
            os.environ.pop("WANDB_SWEEP_ID", None)
        given = {"mode": options.pop("mode")} if "mode" in options else {}
        chosen = wandb.setup(wandb.Settings(silent=True, **given)).settings
        mode, reason = chosen.mode, ""
        if mode == "disabled":
            return None
        self._output = _Output()
        wandb.termsetup(chosen, self._output)
        # W&B's metadata would describe this process, not the learner. provenance.json has the learner's.
        settings: dict[str, Any] = {
            "silent": True,
            "console": "off",
            "disable_git": True,
            "x_disable_meta": True,
        }
        settings |= {"x_stats_pid": learner, "x_stats_track_process_tree": True, "stop_fn": self._stopped.set}
        options["resume"] = "allow"  # Offline too: `wandb sync` needs this option to join the parts.
        if mode not in ("offline", "dryrun"):
            limits = {"init_timeout": timeout, "finish_timeout": timeout, "finish_timeout_raises": True}
            try:
                # This process has no terminal, so W&B cannot ask for a key.
                return self._begun(wandb.init(**options, settings=settings | limits))
            except wandb.Error as error:
                has_no_key = "No API key" in str(error)
                reason = "it has no API key" if has_no_key else f"it could not connect ({_first_line(error)})"
                wandb.teardown()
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
        wandb.teardown()
        if self._output.gave_up:
            raise ClientError("the server refused some of it")
