"""A run's `checkpoints/` folder: which files it keeps, and which one to open."""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rl.core.errors import ConfigError
from rl.runs import archive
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
            # On Windows, one that another program is reading stays until the next save.
            with contextlib.suppress(PermissionError):
                self._path(old).unlink()

    def save_best(self, parts: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        archive.write(self._best, parts)

    def roll_back(self, env_steps: int) -> None:
        """Remove unfinished files, and set aside those past this step, which are damaged on some rank."""
        for path in self._folder.glob(".*.partial"):
            path.unlink()
        for path in (self._path(step) for step in self.steps() if step > env_steps):
            replace(path, path.with_suffix(".damaged"))

    def load_together(self) -> dict[str, Any]:
        """The newest checkpoint of which every rank has a whole one."""
        if ranks.count() == 1:
            return self.load()
        steps = self.steps()
        while (step := distributed.all_reduce_min(steps[0] if steps else -1)) >= 0:
            saved = None
            try:
                saved = archive.read(self._path(step)) if step in steps else None
            except archive.DamagedCheckpointError as error:
                log.warning("%s Falling back to the checkpoint before it.", error)
            if distributed.all_reduce_min(saved is not None) and saved:
                return saved
            steps = [earlier for earlier in steps if earlier < step]
        raise ConfigError(f"The ranks have no whole checkpoint in common; this one looked in {self._folder}.")

    def load(self, which: str | int = "final", parts: Collection[str] | None = None) -> dict[str, Any]:
        """The final one is the newest that is whole."""
        steps = self.steps()
        if which == "final" and steps:
            for step in steps[:-1]:
                try:
                    return archive.read(self._path(step), parts)
                except archive.DamagedCheckpointError as error:
                    log.warning("%s Falling back to the checkpoint before it.", error)
            return archive.read(self._path(steps[-1]), parts)
        if which == "best" and self._best.exists():
            return archive.read(self._best, parts)
        if str(which).isdigit() and int(which) in steps:
            return archive.read(self._path(int(which)), parts)
        if not steps:
            raise ConfigError(f"{self._folder.parent} holds no checkpoint. Give the folder of a run.")
        choices = ["final", *(["best"] if self._best.exists() else []), *map(str, steps)]
        raise ConfigError(f"The run has no policy {which!r}. Choose from: {', '.join(choices)}.")
