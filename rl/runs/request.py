"""What one start of a run was asked to do, and its record in the run folder."""

import json
import logging
import sys
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from rl.config.given import Fingerprints, Given, changed_objects, with_objects
from rl.config.keys import MOVABLE, NUMERICS, essentials, key_of
from rl.config.nodes import Config
from rl.config.secrets import scrubbed_config
from rl.core.settings import Settings
from rl.loggers import Logger
from rl.runs.code_changes import changed_modules, code_hashes
from rl.runs.folder import RunFolder
from rl.runs.lineage import lineage
from rl.runs.migrations import differing_keys
from rl.runs.past_run import hydra_keys
from rl.system import ranks

log = logging.getLogger(__name__)


@dataclass
class Request:
    config: Config
    settings: Settings
    files: RunFolder
    record: dict[str, Any]  # The content of provenance.json.
    overrides: list[str]
    resuming: bool
    given: Given  # The objects that were passed to `rl.fit`.
    objects: Fingerprints  # The fingerprints of those objects.

    def buildable(self) -> Config:
        """The config, with `rl.fit`'s objects in place of their names. Only rank 0 has a logger."""
        config = with_objects(self.config, self.given)
        return config | {"logger": {"_target_": "rl.loggers.Logger"}} if ranks.rank() else config

    def blueprint(self) -> dict[str, Any]:
        """The config that a checkpoint needs in order to build its agent again."""
        nodes = {"agent": scrubbed_config(self.config["agent"]), "net": self.config["net"]}
        nodes["seed"] = self.settings.first_seed  # A network may draw constants when it is built.
        nodes["dataset"] = self.record.get("dataset")  # What the run has read: a resume needs the same.
        nodes["wrappers"] = [node["_target_"] for node in self.config["wrappers"].values()]
        nodes |= {group: self.config[group] for group in ("critic_net", "memory_net", "schedules")}
        return nodes | {"import_paths": self.record["import_paths"]}

    def introduce(self, logger: Logger) -> None:
        """Records this start in the run folder, and begins the logger."""
        choices, public = self.record["choices"], scrubbed_config(self.config)
        log.info("Run folder: %s\nPreset: %s", self.files.path, self.config["preset"] or "none")
        self._note_start()
        self.files.write("config.yaml", OmegaConf.to_yaml(public))
        public |= {"given": self.objects} if self.given else {}
        if forks := lineage(self.record):
            public |= {"fork": forks[-1]["path"], "forked_at": [origin["due_at"] for origin in forks]}
        name = f"{choices['env']}-{self.settings.label or choices['agent']}"
        logger.begin(self.files.path, self.record["id"], name, public)

    def note_idle_start(self) -> None:
        """Records that a scheduler has started a finished run again. A `resume=` of one is not recorded."""
        if not ranks.rank() and "resume" not in map(key_of, self.overrides):
            self._note_start(idle=True)

    def _note_start(self, **more: bool) -> None:
        from rl.runs.provenance import provenance  # It imports torch.

        paths = self.record["import_paths"]
        start = provenance(self.overrides, paths, self.code(), self.settings.save_diff)
        self.record["starts"].append(start | {"given": self.objects} | more)
        self.files.write("provenance.json", json.dumps(self.record, indent=2) + "\n")

    def code(self) -> dict[str, str]:
        return code_hashes(self.record["import_paths"], self.config)

    def origin(self) -> dict[str, Any]:
        """The code, packages and settings that this start trains with, for its checkpoints."""
        from rl.runs.provenance import packages

        imported = {
            name: version for name, version in packages().items() if name.replace("-", "_") in sys.modules
        }
        return {"code": self.code(), "packages": imported, "config": self.essentials(), "given": self.objects}

    def essentials(self) -> dict[str, Any]:
        """The settings that a resume must keep."""
        values = json.loads(json.dumps(essentials(scrubbed_config(self.config)), default=str))
        return {
            key: value for key, value in values.items() if key not in ("total_steps", *NUMERICS, *MOVABLE)
        }

    def changes_since(self, origin: dict[str, Any] | None) -> list[str]:
        """How this start differs from a checkpoint's `origin`, or without one from the recorded starts."""
        starts = [origin] if origin else [start for start in self.record["starts"] if not start.get("idle")]
        now, before = self.origin(), starts[-1] if starts else {}
        changed = changed_modules([*starts, now])
        found = [f"the code of {changed} has changed"] if changed else []
        if changed := changed_objects([before, now]):
            found.append(f"what rl.fit was given has changed: {changed}")
        for name, version in now["packages"].items():
            if name != "torch" and (was := before.get("packages", {}).get(name, version)) != version:
                found.append(f"{name} was {was} and is now {version}")
        edited = differing_keys(before.get("config", now["config"]), now["config"])
        moved = hydra_keys(self.record) if "copied_from" in self.record else []
        return found + [f"{key} has been edited in config.yaml" for key in edited if key not in moved]
