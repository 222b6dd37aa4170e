"""W&B's client, in a process of its own. Each process writes one part of a run."""

import contextlib
import gc
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rl.system.channel import Channel
from rl.system.process import Child


class Part(NamedTuple):
    folder: Path
    url: str | None = None  # None: offline.
    held: int = 0  # The rows of this run that the server had already.
    reason: str = ""  # Why it is offline, unless that was asked for.


class ClientError(Exception):
    """The client is of no further use. `TimeoutError` says the same of one that waited in vain."""


class Client:
    """Calls the methods of a `_Session` in a new process, and waits for each until `kill`."""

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
        """From any thread. W&B's core leads a session of its own, so it has to be found."""
        self._killed = True
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self) -> None:
        self.kill()
        self._child.end()


def _serve(channel: Channel) -> None:
    import wandb  # noqa: F401  Now, while the run is built.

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
    """Takes what W&B would print. Only there does it say that the server has refused some rows."""

    gave_up = False

    def info(self, message: str) -> None:
        self.gave_up |= "Fatal error while uploading" in message

    warning = error = info


class _Session:
    def start(self, options: dict[str, Any], timeout: float) -> Part | None:
        """None if W&B is disabled."""
        import wandb
        from wandb.sdk.lib import wbauth

        given = {"mode": options.pop("mode")} if "mode" in options else {}
        chosen = wandb.setup(wandb.Settings(silent=True, **given)).settings
        mode, reason = chosen.mode, ""
        if mode == "disabled":
            return None
        self._output = _Output()
        wandb.termsetup(chosen, self._output)
        # Its own notes on the machine and the code would describe this process; the run folder has ours.
        settings = {"silent": True, "console": "off", "disable_git": True, "x_disable_meta": True}
        options["resume"] = "allow"  # Offline too: `wandb sync` needs it to join the parts.
        if mode not in ("offline", "dryrun"):
            limits = {"init_timeout": timeout, "finish_timeout": timeout, "finish_timeout_raises": True}
            try:
                # The lookup of `wandb.login`, which would go on to edit the user's settings file.
                if wbauth.authenticate_session(host=chosen.base_url, source="manyfold", prompt=False):
                    return self._begun(wandb.init(**options, settings=settings | limits))
                reason = "it has no API key"
            except wandb.Error as error:
                reason = f"it could not connect ({_first_line(error)})"
                wandb.teardown()
        return self._begun(wandb.init(**options, mode="offline", settings=settings))._replace(reason=reason)

    def _begun(self, run: Any) -> Part:
        self._run = run
        run.define_metric("*", step_metric="env_steps")
        folder = Path(run.dir).parent
        return Part(folder) if run.offline else Part(folder, run.url, run.summary.get("_step", -1) + 1)

    def log(self, row: dict[str, Any]) -> None:
        import wandb

        if "eval/video" in row:
            row["eval/video"] = wandb.Video(row["eval/video"], format="mp4")
        self._run.log(row)  # Without `step=`, which would drop an evaluation that comes late.

    def finish(self, summary: dict[str, Any]) -> None:
        import wandb

        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["status"] == "failed"))
        wandb.teardown()
        if self._output.gave_up:
            raise ClientError("the server refused some of it")
