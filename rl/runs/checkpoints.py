"""A run's `checkpoints/` folder: which files it keeps, and which one to open."""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rl.core.errors import ConfigError
from rl.runs import archive
from rl.runs.folder import read_rows, read_summary
from rl.runs.migrations import migrate_checkpoint
from rl.system import distributed, ranks
from rl.system.files import replace

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"
        self._best = self._folder / "best.ckpt"

    def _path(self, env_steps: int) -> Path:
        return self._folder / f"step-{env_steps:012d}.ckpt"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (path.stem.removeprefix("step-") for path in self._folder.glob("step-*.ckpt"))
        return sorted((int(name) for name in names if name.isdigit()), reverse=True)

    def save(self, env_steps: int, parts: dict[str, Any], keep: int) -> None:
        self._folder.mkdir(exist_ok=True)
        archive.write(self._path(env_steps), parts)
        distributed.all_reduce_max(0)  # No rank drops an old checkpoint before all have the new one.
        for old in self.steps()[keep:]:
            # On Windows, a file that another program is reading stays until the next save.
            with contextlib.suppress(PermissionError):
                self._path(old).unlink()

    def save_best(self, parts: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        archive.write(self._best, parts)

    def roll_back(self, env_steps: int) -> None:
        """Removes unfinished files, and sets aside later checkpoints, which are damaged on some rank."""
        for path in self._folder.glob(".*.partial"):
            path.unlink()
        for path in (self._path(step) for step in self.steps() if step > env_steps):
            replace(path, path.with_suffix(".damaged"))

    def load_together(self) -> dict[str, Any]:
        """Loads the checkpoint of the newest step that is undamaged on every rank."""
        steps, damage = self.steps(), f"{self._folder.parent} holds no checkpoint."
        while (step := distributed.all_reduce_min(steps[0] if steps else -1)) >= 0:
            saved = None
            try:
                saved = migrate_checkpoint(archive.read(self._path(step))) if step in steps else None
            except archive.DamagedCheckpointError as error:
                damage = str(error)
                if step > steps[-1]:
                    log.warning("%s Training again from the checkpoint before it.", error)
            if distributed.all_reduce_min(saved is not None) and saved:
                return saved
            steps = [earlier for earlier in steps if earlier < step]
        if ranks.count() > 1:
            damage = f"The ranks have no whole checkpoint in common; this one looked in {self._folder}."
        raise ConfigError(f"{damage} Restore the files, or train it anew with repeat=RUN_DIR.")

    def load(self, which: str | int = "final", parts: Collection[str] | None = None) -> dict[str, Any]:
        """Loads exactly the checkpoint that is asked for, or raises. "final" is the run's newest."""
        summary, steps = (
            read_summary(self._folder.parent),
            self.steps(),
        )  # A live run writes its summary last.
        paths = {str(step): self._path(step) for step in steps}
        paths = ({"best": self._best} if self._best.exists() else {}) | paths
        name = (
            str(steps[0])
            if which == "final" and steps
            else str(int(which) if str(which).isdigit() else which)
        )
        if name not in paths and not steps:
            raise ConfigError(f"{self._folder.parent} holds no checkpoint. Give the folder of a run.")
        if name not in paths:
            why = (
                ", since it has had no evaluation with a score"
                if name == "best" and summary.get("best_eval_return") is None
                else ""
            )
            raise ConfigError(
                f"The run has no policy {which!r}{why}. Choose from: final, {', '.join(paths)}."
            )
        try:
            if which == "final":
                self._refuse_stale(steps[0], summary, list(paths))
            return migrate_checkpoint(archive.read(paths[name], parts))
        except archive.DamagedCheckpointError as error:
            fix = self._fix([other for other in paths if other != name], resumes=which == "final")
            raise archive.DamagedCheckpointError(f"{error} {fix}") from None

    def _refuse_stale(self, newest: int, summary: dict[str, Any], kept: list[str]) -> None:
        run_dir, reached = self._folder.parent, summary.get("env_steps", 0)
        if summary.get("status") in ("finished", "interrupted") and newest < reached:
            raise ConfigError(f"The final checkpoint, {self._path(reached)}, is missing. {self._fix(kept)}")
        if not newest and (reached or any(row["env_steps"] for row in read_rows(run_dir))):
            raise ConfigError(
                f"The run in {run_dir} has saved nothing since it began to train. {self._fix(kept)}"
            )
        if summary.get("status") != "finished":
            log.info("The run in %s has not finished. Its newest policy is of env step %d.", run_dir, newest)

    def _fix(self, others: list[str], resumes: bool = True) -> str:
        if not others:
            return "Restore it, or train the run anew with repeat=RUN_DIR."
        first = f"Train on from an earlier one with resume={self._folder.parent}" if resumes else "Restore it"
        return f"{first}, or ask for another policy: {', '.join(others)}."
