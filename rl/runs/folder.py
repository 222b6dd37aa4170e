"""The run folder: its lock, and its files apart from the checkpoints."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import filelock

from rl.core.errors import ConfigError
from rl.system.files import write_error, write_text

log = logging.getLogger(__name__)


def read_summary(run_dir: Path) -> dict[str, Any]:
    """Empty for a run that has none yet, or a damaged one."""
    try:
        return dict(json.loads((run_dir / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def read_rows(run_dir: Path) -> list[dict[str, float]]:
    """Without a last line that was only half written."""
    path, rows = run_dir / "metrics.jsonl", []
    lines = path.read_bytes().splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            if number < len(lines):
                log.warning("Line %d of %s is damaged, and is left out.", number, path)
    return rows


def final_value(run_dir: Path, summary: dict[str, Any], metric: str) -> float | None:
    """Of a finished run: the last that was logged. An evaluation's must be of the final policy."""
    if (key := "eval_return" if metric == "eval/return" else metric) in summary and "/" in metric:
        return summary[key]
    rows = [row for row in read_rows(run_dir) if metric in row]
    is_stale = rows and metric.startswith("eval/") and rows[-1]["env_steps"] != summary["env_steps"]
    return rows[-1][metric] if rows and not is_stale else None


class RunFolder:
    """Locked while open. The lock is the operating system's, so a dead run's does not count."""

    def __init__(self, path: Path, resuming: bool) -> None:
        self.path = path
        self._metrics = path / "metrics.jsonl"
        self._lock = filelock.FileLock(path / ".lock")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ConfigError(
                f"Another run is live in {path}. Wait for it or stop it, or choose another hydra.run.dir."
            ) from None
        except OSError as error:
            raise write_error(path, error) from error
        taken = ("config.yaml", "metrics.jsonl", "summary.json", "checkpoints")
        if not resuming and (found := [name for name in taken if (path / name).exists()]):
            self.close()
            raise ConfigError(
                f"{path} already holds a run ({found[0]}). Continue it with resume={path}, "
                "or choose another hydra.run.dir."
            )

    def write(self, name: str, text: str) -> None:
        write_text(self.path / name, text)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write("summary.json", json.dumps(summary, indent=2) + "\n")

    def log(self, row: dict[str, float]) -> None:
        try:
            with self._metrics.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
        except OSError as error:
            raise write_error(self._metrics, error) from error

    def has_rows(self) -> bool:
        return self._metrics.exists() and self._metrics.stat().st_size > 0

    def metrics_size(self) -> int:
        """The bytes logged so far, which are on the disk when this returns."""
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def cut_metrics(self, size: int) -> None:
        """Drop the rows after a checkpoint; the resumed run logs them again."""
        if self.metrics_size() > size:
            os.truncate(self._metrics, size)

    def close(self) -> None:
        """If no run ever began, the folder is left as it was found."""
        self._lock.release()
        if not (self.path / "config.yaml").exists() and not self._metrics.exists():
            with contextlib.suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
