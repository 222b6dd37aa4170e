"""One start of a run: the bookkeeping around the loop."""

import contextlib
import json
import logging
import shlex
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from rl.config.nodes import Config
from rl.config.secrets import scrubbed_config
from rl.core.errors import ManyfoldError
from rl.core.settings import Settings
from rl.loggers import Logger
from rl.runs.code_changes import changed_modules
from rl.runs.folder import RunFolder
from rl.system import ranks
from rl.system.signals import StopRequest

if TYPE_CHECKING:
    import torch

    from rl.accel.compile import Accelerator
    from rl.core.spec import EnvSpec
    from rl.training.training import Training

log = logging.getLogger(__name__)


@dataclass
class Job:
    config: Config
    settings: Settings
    folder: RunFolder
    logger: Logger
    stop: StopRequest
    record: dict[str, Any]  # The content of provenance.json.
    overrides: list[str]
    resuming: bool
    cleanup: contextlib.ExitStack

    def closing(self, part: Any) -> Any:
        self.cleanup.callback(part.close)
        return part

    def checkpoint(self) -> dict[str, Any] | None:
        """The state to go on from; None for a new run, or one that died before its first save."""
        from rl.runs.checkpoints import Checkpoints
        from rl.system import distributed

        checkpoints, logged = Checkpoints(self.folder.path), self.folder.path / "metrics.jsonl"
        has_rows = logged.exists() and logged.stat().st_size > 0
        began = distributed.all_reduce_max(has_rows) or distributed.all_reduce_min(len(checkpoints.steps()))
        return checkpoints.load_together() if self.resuming and began else None

    def blueprint(
        self, spec: "EnvSpec", device: "torch.device", storage: "torch.device", wrap: "Accelerator"
    ) -> dict[str, Any]:
        """What each checkpoint says of itself: how to build its agent, and what its bits depend on."""
        from rl.runs.provenance import arithmetic

        numerics = {"device": device.type, "buffer.storage": storage.type, "threads": self.settings.threads}
        return {
            "agent": scrubbed_config(self.config["agent"]),
            "net": self.config["net"],
            "spec": spec.to_json(),
            "import_paths": self.record["import_paths"],
            "numerics": numerics | {"compiled": wrap.inductor, "onednn": wrap.onednn} | arithmetic(),
        }

    def _introduce(self) -> None:
        from rl.runs.provenance import provenance

        choices, public = self.record["choices"], scrubbed_config(self.config)
        log.info("Run folder: %s\nPreset: %s", self.folder.path, self.config["preset"] or "none")
        self.record["starts"].append(provenance(self.overrides, self.record["import_paths"]))
        if changed := changed_modules(self.record["starts"][-2:]):
            log.warning("The code of %s has changed since this run's last start.", changed)
        self.folder.write("provenance.json", json.dumps(self.record, indent=2) + "\n")
        self.folder.write("config.yaml", OmegaConf.to_yaml(public))
        self.logger.begin(self.folder.path, self.record["id"], f"{choices['env']}-{choices['agent']}", public)

    def run(self, training: "Training", saved: dict[str, Any] | None) -> dict[str, Any]:
        """Train, and leave a summary whatever happens. Returns it, unless the run was cut short."""
        from rl.training import loop

        training.prepare(saved)
        if not ranks.rank():
            self._introduce()
        if saved and saved["blueprint"]["env_steps"] >= self.settings.total_steps:
            log.info("This run has reached its total_steps. Give a larger one to train on.")
        try:
            with contextlib.closing(training.terminal):
                training.begin(saved)
                if saved:
                    saved.clear()  # It maps the checkpoint's file, which would stay in memory and on disk.
                status = loop.run(training, self.stop)
        except Exception as error:
            with contextlib.suppress(ManyfoldError):  # The disk may be full.
                self.logger.finish(training.write_summary("failed", scrubbed_config(str(error))))
            raise
        summary = training.write_summary(status)
        self.logger.finish(summary)
        if self.stop.signal is not None and status == "interrupted":
            log.info(
                "Interrupted at env step %d. To go on: resume=%s",
                summary["env_steps"],
                shlex.quote(str(self.folder.path)),
            )
            sys.exit(128 + self.stop.signal)
        if ranks.rank():
            return summary
        log.info(
            "Finished %s env steps in %.1f s of training. Evaluation return: %.1f",
            *(f"{summary['env_steps']:,}", summary["train_seconds"], summary["eval_return"]),
        )
        return summary
