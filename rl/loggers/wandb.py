"""Weights & Biases, in a process of its own: whatever it does there, the run goes on."""

import gc
import hashlib
import json
import logging
import netrc
import os
import queue
import shlex
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from rl.core import checks
from rl.loggers import Logger
from rl.system.channel import Channel
from rl.system.messages import show_messages
from rl.system.process import Child, end_children

log = logging.getLogger(__name__)

_FINISH_SECONDS = 120.0


class WandbLogger(Logger):
    """conf/logger/wandb.yaml explains the arguments."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
    ) -> None:
        if mode is not None:
            checks.one_of("mode", mode, ("online", "offline", "disabled"))
        given = {"project": project, "entity": entity, "group": group, "name": name, "mode": mode}
        self._options: dict[str, Any] = {k: str(v) for k, v in given.items() if v is not None}
        if tags:
            self._options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]
        self._process = Child("wandb", _serve)  # Now, so that it imports while the run is built.
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Through a thread, since a pipe that nobody reads would block the learner.
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        self._began = False

    def _send(self) -> None:
        while (message := self._messages.get()) is not None:
            self._process.channel.send(message)

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        shared = {key: value for key, value in config.items() if key not in ("seed", "logger")}
        digest = hashlib.sha256(json.dumps(sorted(shared.items()), default=str).encode()).hexdigest()[:6]
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", "manyfold"),
            "group": os.environ.get("WANDB_RUN_GROUP", f"{label}-{digest}"),
            "name": os.environ.get("WANDB_NAME", f"{label}-seed{config['seed']}"),
        }
        if "WANDB_SWEEP_ID" in os.environ:  # Its agent has chosen the id, and looks for the result there.
            run_id = os.environ.get("WANDB_RUN_ID", run_id)
        self._messages.put(defaults | self._options | {"id": run_id, "dir": str(run_dir), "config": config})
        self._began = True

    def log(self, row: dict[str, float]) -> None:
        self._messages.put(row)

    def finish(self, summary: dict[str, Any]) -> None:
        self._messages.put(summary)

    def close(self) -> None:
        self._messages.put(None)
        self._sender.join(_FINISH_SECONDS if self._began else 1.0)
        if self._began and not self._sender.is_alive():
            end_children([self._process], _FINISH_SECONDS)
        self._process.end()
        if self._began and self._process.exit_code:
            log.warning(
                "W&B did not finish: its process %s. metrics.jsonl is whole.", self._process.cause_of_death()
            )


def _serve(channel: Channel) -> None:
    show_messages()
    try:
        import wandb

        gc.freeze()  # So that this process exits sooner; the command waits for it.
        run = _started(wandb, channel.receive())
        run.define_metric("*", step_metric="env_steps")
        while "status" not in (row := channel.receive()):
            run.log(row)  # Without `step=`, which would drop an evaluation that comes late.
        run.summary.update(row)
        run.finish(exit_code=int(row["status"] == "failed"))
    except EOFError:
        raise
    except Exception as error:
        log.warning("W&B failed and is now off; the run goes on, and metrics.jsonl has it all: %s", error)


def _started(wandb: Any, options: dict[str, Any]) -> Any:
    mode = options.pop("mode", None) or os.environ.get("WANDB_MODE")
    # Its own notes on the machine and the code would describe this process; the run folder has ours.
    settings = {"silent": True, "console": "off", "disable_git": True, "x_disable_meta": True}
    reason = "W&B is offline"
    if mode == "disabled":
        return wandb.init(mode=mode)
    if mode != "offline" and not _has_key():
        reason += ", as it has no API key"
    elif mode != "offline":
        try:
            run = wandb.init(**options, mode=mode, resume="allow", settings=settings | {"init_timeout": 30})
            if not run.offline:
                log.info("W&B: %s", run.url)
            return run
        except Exception as error:
            reason += f", as it could not connect ({str(error).splitlines()[0]})"
            wandb.teardown()
    run = wandb.init(**options, mode="offline", settings=settings)
    log.info("%s. To upload the run: wandb sync %s", reason, shlex.quote(str(Path(run.dir).parent)))
    return run


def _has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "")).netloc
    for path in (os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"):
        try:
            hosts = netrc.netrc(path).hosts if path else {}
        except (OSError, netrc.NetrcParseError):
            continue
        if host in hosts or any("wandb" in known for known in hosts):
            return True
    return False
