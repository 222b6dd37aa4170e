"""One start of a run: its config, its folder, and the bookkeeping around the loop."""

import contextlib
import json
import logging
import os
import shlex
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rl.cli.config import GROUPS, Config, recipe, refuse_unknown_keys
from rl.cli.launch import plain_errors
from rl.cli.past_run import PastRun, add_import_paths, resolved
from rl.cli.secrets import scrubbed_config
from rl.core.errors import ConfigError, ManyfoldError
from rl.core.settings import Settings
from rl.core.terminal import show_messages
from rl.loggers import Logger
from rl.runtime.run_folder import RunFolder
from rl.runtime.signals import StopRequest

if TYPE_CHECKING:
    import torch

    from rl.accel.compile import Accelerator
    from rl.core.spec import EnvSpec
    from rl.runtime.training import Training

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
        from rl.runtime.checkpoints import Checkpoints

        checkpoints = Checkpoints(self.folder.path)
        logged = self.folder.path / "metrics.jsonl"
        if not self.resuming or not (checkpoints.steps() or (logged.exists() and logged.stat().st_size)):
            return None
        return checkpoints.load()

    def blueprint(
        self, spec: "EnvSpec", device: "torch.device", storage: "torch.device", wrap: "Accelerator"
    ) -> dict[str, Any]:
        """What each checkpoint says of itself: how to build its agent, and what its bits depend on."""
        from rl.cli.provenance import arithmetic

        numerics = {"device": device.type, "buffer.storage": storage.type, "threads": self.settings.threads}
        return {
            "agent": scrubbed_config(self.config["agent"]),
            "net": self.config["net"],
            "spec": spec.to_json(),
            "import_paths": self.record["import_paths"],
            "numerics": numerics | {"compiled": wrap.inductor} | arithmetic(),
        }

    def run(self, training: "Training", saved: dict[str, Any] | None) -> dict[str, Any]:
        """Train, and leave a summary whatever happens. Returns it, unless the run was cut short."""
        from rl.cli.provenance import provenance
        from rl.runtime import loop

        training.prepare(saved)
        choices, public = self.record["choices"], scrubbed_config(self.config)
        log.info("Run folder: %s\nPreset: %s", self.folder.path, self.config["preset"] or "none")
        self.record["starts"].append(provenance(self.overrides, self.record["import_paths"]))
        self.folder.write("provenance.json", json.dumps(self.record, indent=2) + "\n")
        self.folder.write("config.yaml", OmegaConf.to_yaml(public))
        self.logger.begin(self.folder.path, self.record["id"], f"{choices['env']}-{choices['agent']}", public)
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
        log.info(
            "Finished %s env steps in %.1f s of training. Evaluation return: %.1f",
            *(f"{summary['env_steps']:,}", summary["train_seconds"], summary["eval_return"]),
        )
        return summary


@contextlib.contextmanager
def open_job(composed: DictConfig) -> Iterator[Job]:
    """Checks all that needs no torch. Whatever the job opens is closed, however it ends."""
    show_messages()
    hydra = HydraConfig.get()
    path, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_remove_if_empty, path)  # Hydra has made it, and bad input should leave nothing.
        # In a sweep an error must stay an exception, which Hydra holds until the other jobs have run.
        if hydra.mode != RunMode.MULTIRUN:
            cleanup.enter_context(plain_errors())
        cleanup.callback(os.chdir, Path.cwd())
        if composed.get("resume") and composed.get("repeat"):
            raise ConfigError("resume continues a run and repeat starts it anew. Give only one.")
        resuming = bool(composed.get("resume"))
        if origin := composed.get("resume") or composed.get("repeat"):
            past = PastRun(str(origin))
            config, record = past.overridden(composed, overrides, resuming), past.record
            if resuming:
                _remove_if_empty(path)
                path = past.path
            past.enter()
        else:
            config, record = resolved(composed), _new_record(hydra)
            add_import_paths(record["import_paths"])
        if not resuming:
            record |= {"id": uuid.uuid4().hex[:12], "starts": []}
        refuse_unknown_keys(config)
        settings = Settings.of(config)
        stop = cleanup.enter_context(contextlib.closing(StopRequest()))
        folder = cleanup.enter_context(contextlib.closing(RunFolder(path, resuming)))
        logger = cleanup.enter_context(contextlib.closing(recipe(config["logger"], "logger")()))
        yield Job(config, settings, folder, logger, stop, record, overrides, resuming, cleanup)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not folder.samefile(Path.cwd()):
            folder.rmdir()


def _new_record(hydra: Any) -> dict[str, Any]:
    sources = hydra.runtime.config_sources
    folders = [source.path for source in sources if source.provider == "command-line"]
    return {
        "choices": {group: hydra.runtime.choices.get(group) for group in (*GROUPS, "experiment")},
        "working_directory": str(Path.cwd()),
        "import_paths": [*folders, str(Path.cwd())],
    }
