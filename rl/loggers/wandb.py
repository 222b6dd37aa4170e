"""Logging to Weights & Biases. If the client or the server fails, training continues and no row is lost."""

import hashlib
import itertools
import json
import logging
import os
import queue
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl.core import checks
from rl.loggers import Logger, video_path
from rl.loggers.wandb_client import Client, ClientError, Part, Processes, UnreachableError
from rl.system.batch import current_member
from rl.system.files import write_text

log = logging.getLogger(__name__)

_ADDRESS = "address.json"
_CLIENT_SECONDS = 10.0  # Allowed for the client's work in one call, in addition to the timeout.
_POLL_SECONDS = 1.0  # How often to check W&B's Stop button.
_INTERRUPTED_SECONDS = 60.0  # Half of Slurm's warning time. submitit requeues a job only after `close`.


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
        timeout: float = 15,
    ) -> None:
        if mode is not None:
            checks.one_of("mode", mode, ("online", "offline", "disabled"))
        given = {"project": project, "entity": entity, "group": group, "name": name, "mode": mode}
        self._options: dict[str, Any] = {k: str(v) for k, v in given.items() if v is not None}
        if tags:
            self._options["tags"] = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]
        self._uploader = _Uploader(checks.positive("timeout", timeout))

    @property
    def asks_to_stop(self) -> bool:
        return self._uploader.stopped

    def begin(self, run_dir: Path, run_id: str, label: str, config: dict[str, Any]) -> None:
        self._run_dir = run_dir.absolute()
        shared = {key: value for key, value in config.items() if key not in ("seed", "logger", "fork")}
        digest = hashlib.sha256(json.dumps(sorted(shared.items()), default=str).encode()).hexdigest()[:6]
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", "manyfold"),
            "group": os.environ.get("WANDB_RUN_GROUP", f"{label}-{digest}"),
            "name": os.environ.get("WANDB_NAME", f"{label}-seed{config['seed']}"),
        }
        defaults |= {"id": run_id} | (
            {"entity": entity} if (entity := os.environ.get("WANDB_ENTITY")) else {}
        )
        if "WANDB_SWEEP_ID" in os.environ:  # A W&B sweep's agent chose the id, and reads the result there.
            defaults["id"] = os.environ.get("WANDB_RUN_ID", run_id)
        options = defaults | _earlier_address(self._run_dir, run_id) | self._options
        self._uploader.begin(options | {"dir": str(self._run_dir), "config": config}, run_id)

    def log(self, row: dict[str, float]) -> None:
        clip = video_path(self._run_dir, row["env_steps"]) if "eval/return" in row else None
        self._uploader.add(row | {"eval/video": str(clip)} if clip and clip.exists() else row)

    def finish(self, summary: dict[str, Any]) -> None:
        self._uploader.finish(summary)

    def close(self) -> None:
        self._uploader.close()


def _earlier_address(run_dir: Path, run_id: str) -> dict[str, str]:
    """The id, project and entity that earlier starts logged to. Their environment variables may be gone."""
    try:
        return dict(json.loads((run_dir / "wandb" / _ADDRESS).read_bytes()).get(run_id, {}))
    except (OSError, ValueError):
        parts = sorted(
            run_dir.glob("wandb/*run-*/run-*.wandb"), key=lambda file: file.parent.name.partition("run-")[2]
        )
        return {"id": parts[0].stem.removeprefix("run-")} if parts else {}


class _Uploader:
    """A thread that sends one start's rows to a W&B client, and to a new client if the first one fails.

    Each client writes one part: a folder under `wandb/`. Rows that may not have reached the server end up in
    an offline part. `wandb sync` uploads the offline parts and skips the online ones, so one sync of the
    folder always completes the run.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._member = member = current_member.get()
        self._processes, self._clients = member.batch.shared(Processes) if member else Processes(), 1
        self._client = Client(
            self._processes, 1
        )  # Started now, so that wandb is imported while the run is built.
        self._inbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._rows: list[str] = []  # As JSON, which is smaller than a dict and cannot change.
        self._has_all = False
        self._summary: dict[str, Any] = {"status": "failed"}  # Used if `close` comes without `finish`.
        self._thread: threading.Thread | None = None
        self._answered = time.monotonic()
        self._abandoned = False
        self.stopped = False  # Whether W&B asked the run to stop.

    def begin(self, options: dict[str, Any], run_id: str) -> None:
        self._options, self._folder, self._run_id = options, Path(options["dir"], "wandb"), run_id
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def add(self, row: dict[str, Any]) -> None:
        if self._thread and self._thread.is_alive():
            self._inbox.put(json.dumps(row))

    def finish(self, summary: dict[str, Any]) -> None:
        self._summary = dict(summary)
        self._inbox.put(None)

    def close(self) -> None:
        """Waits as long as the client makes progress, and kills a client that hangs."""
        if self._thread is None:
            self._client.close()
            return
        self._inbox.put(None)
        began = self._answered = time.monotonic()
        while self._thread.is_alive():
            now = time.monotonic()
            self._abandoned = self._summary["status"] == "interrupted" and now - began > _INTERRUPTED_SECONDS
            if self._abandoned or now - self._answered > self._timeout + _CLIENT_SECONDS:
                self._answered = now
                self._client.kill()
            self._thread.join(0.1 / (len(self._member.batch.members) if self._member else 1))
            if self._member:  # The others train, or finish their uploads, meanwhile.
                self._member.end_turn()

    def _run(self) -> None:
        try:
            part = self._deliver()
            if part and part.url and self._has_offline_parts():
                # Syncing those parts would restore their old summary and config, so add a newer part.
                self._replace_client(offline=True)
                self._call("start", self._options | {"mode": "offline"}, self._timeout, os.getpid())
                self._call("finish", self._summary)
                log.info("W&B lacks an earlier part of this run. To upload it: %s", self._sync())
        except Exception as error:
            log.warning("W&B failed and is now off; the run goes on, and metrics.jsonl has it all: %s", error)
            if any(self._folder.glob("*/*.wandb")):
                log.warning("To upload what W&B has saved: %s", self._sync("--include-online"))
        finally:
            self._client.close()

    def _deliver(self) -> Part | None:
        """Sends all rows. Tries twice in the user's mode, and then offline.

        A client can fail in an ordinary run: a scheduler's SIGTERM, for example, ends W&B's core process.
        """
        first: int | None = None  # The server's number for this start's first row.
        part, offline, reason = None, False, ""
        for attempt in itertools.count(1):
            try:
                options = self._options | ({"mode": "offline"} if offline else {})
                broken, part = part, self._call("start", options, self._timeout, os.getpid())
                if part is None:
                    break
                address = {key: options[key] for key in ("id", "project", "entity") if key in options}
                write_text(self._folder / _ADDRESS, json.dumps({self._run_id: address}) + "\n")
                if broken and not broken.url:
                    shutil.rmtree(broken.folder, ignore_errors=True)  # The new part gets all the rows again.
                if not broken or broken.url != part.url:
                    self._announce(part, part.reason or reason)
                for place, row in enumerate(self._every_row()):
                    # Rows are numbered, so that W&B skips the rows that the server already has.
                    self._call(
                        "log", json.loads(row), first + place if part.url and first is not None else None
                    )
                    if part.url and first is None:
                        first = self._call("next_step") - 1
                self._call("finish", self._summary)
                break
            except (ClientError, TimeoutError) as error:
                if offline:
                    raise
                offline = attempt == 2 or isinstance(error, (TimeoutError, UnreachableError))
                reason = str(error) if isinstance(error, UnreachableError) else f"the upload failed ({error})"
                self._replace_client(offline)
        return part

    def _every_row(self) -> Iterator[str]:
        """Yields this start's rows from the first one, and waits for new rows until the run ends."""
        yield from self._rows
        looked = time.monotonic()
        while not self._has_all:
            if time.monotonic() - looked >= _POLL_SECONDS:
                self.stopped, looked = self.stopped or self._call("was_stopped"), time.monotonic()
            try:
                row = self._inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if row is None:
                self._has_all = True
            else:
                self._rows.append(row)
                yield row

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._client.call(method, *arguments)
        finally:
            self._answered = time.monotonic()

    def _replace_client(self, offline: bool) -> None:
        self._client.close()
        if self._abandoned:
            raise TimeoutError("the run was interrupted, and could wait no longer")
        self._clients += 1
        self._client = Client(self._processes, (self._clients, offline))

    def _announce(self, part: Part, reason: str) -> None:
        if part.url:
            log.info("W&B: %s", part.url)
        else:
            log.info("W&B is offline%s. To upload the run: %s", reason and f", as {reason}", self._sync())

    def _has_offline_parts(self) -> bool:
        files = self._folder.glob("offline-*/*.wandb")
        return any(not file.with_suffix(".wandb.synced").exists() for file in files)

    def _sync(self, *flags: str) -> str:
        words = ["wandb", "sync", *flags, str(self._folder)]
        return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
