"""The run folder: its lock, and its files apart from the checkpoints."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import filelock

from rl.core.errors import ConfigError
from rl.runs.migrations import migrate_summary
from rl.system.files import write_error, write_text


def read_summary(run_dir: Path) -> dict[str, Any]:
    """Empty if the run has no summary yet, or the file is damaged."""
    try:
        summary = dict(json.loads((run_dir / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    migrate_summary(summary)
    return summary


def with_paths_moved(state: Any, old: Path, new: Path) -> Any:
    """The state with its paths in the folder `old` moved to `new`. A callback may write to such a path."""
    if isinstance(state, str) and os.path.isabs(state) and state.isprintable():
        for folder in map(
            str, (Path(state), *Path(state).parents)
        ):  # One may be a link, or inside the other.
            if state.startswith(folder) and (real := Path(os.path.realpath(folder))) in (old, new):
                return state if real == new else f"{new}{state.removeprefix(folder)}"
    if type(state) is dict:
        return {key: with_paths_moved(value, old, new) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(with_paths_moved(each, old, new) for each in state)
    return state


def read_rows(run_dir: Path, size: int | None = None) -> list[dict[str, float]]:
    """The rows of `metrics.jsonl`, or of its first `size` bytes. A half-written last line is left out."""
    path, rows = run_dir / "metrics.jsonl", []
    lines = path.read_bytes()[:size].splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        if (row := _row(line)) is not None:
            rows.append(row)
        elif line.strip() and line.endswith(b"\n"):
            raise ConfigError(
                f"Line {number} of {path} is damaged. Restore the file, or delete the line to do without it."
            )
    return rows


def _row(line: bytes) -> dict[str, float] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "env_steps" in row else None


def final_value(run_dir: Path, summary: dict[str, Any], metric: str) -> float | None:
    """A finished run's last value of the metric. An evaluation's counts only if it is the final policy's."""
    if (key := "eval_return" if metric == "eval/return" else metric) in summary and "/" in metric:
        return summary[key]
    every = read_rows(run_dir)
    rows = [row for row in every if metric in row]
    if rows and summary.get("status") == "finished" and every[-1]["env_steps"] < summary["env_steps"]:
        raise ConfigError(
            f"{run_dir / 'metrics.jsonl'} ends at env step {every[-1]['env_steps']}, and the run at "
            f"{summary['env_steps']}, so its final {metric} is lost. Restore the file, or leave the run out."
        )
    is_stale = rows and metric.startswith("eval/") and rows[-1]["env_steps"] != summary["env_steps"]
    return rows[-1][metric] if rows and not is_stale else None


class RunFolder:
    """The folder is locked while this is open. The operating system releases the lock if the run dies."""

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

    def has_rows(self, after: int | None = None) -> bool:
        """`after` is an env step, up to which rows do not count."""
        if after is not None:
            lines = self._metrics.read_bytes().splitlines() if self._metrics.exists() else []
            return any(row and row["env_steps"] > after for row in map(_row, reversed(lines)))
        return self._metrics.exists() and self._metrics.stat().st_size > 0

    def metrics_size(self) -> int:
        """Flushes `metrics.jsonl` to the disk, and returns its size in bytes."""
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def cut_metrics(self, size: int, env_steps: int) -> bool:
        """Drops the rows after a checkpoint, which a resume logs again. False if earlier rows are lost."""
        self._metrics.touch()
        lines, kept, whole = self._metrics.read_bytes().splitlines(keepends=True), 0, True
        for line in (line for line in lines if line.endswith(b"\n")):
            row = _row(line)
            if kept == size or (row is not None and row["env_steps"] > env_steps):
                break
            kept, whole = kept + len(line), whole and row is not None
        os.truncate(self._metrics, kept)
        return whole and kept == size

    def copy_run(self, source: Path, record: dict[str, Any]) -> None:
        """Copies the run in `source`, which may be live or read-only. `record` is the copy's provenance.

        Runs nested in `source` are left out. So are W&B's files, which belong to the original's id.
        """
        partial, here = self.path / ".copy.partial", self.path.resolve()

        def belongs(path: Path) -> bool:
            apart = path.name in (".lock", "wandb", "provenance.json") or path.suffix == ".partial"
            return not (apart or here.is_relative_to(path) or (path / "provenance.json").exists())

        def copy(path: Path, target: Path) -> None:
            """Copies no permissions, unlike `shutil.copytree`."""
            if path.is_dir():
                target.mkdir()
                # A live run writes rows, then a checkpoint, then its summary. Copy in the opposite order.
                for inner in sorted(path.iterdir(), key=lambda inner: (inner.name != "summary.json", inner)):
                    if belongs(inner):
                        copy(inner, target / inner.name)
            elif path.is_file():
                shutil.copyfile(path, target)

        try:
            shutil.rmtree(partial, ignore_errors=True)
            copy(source, partial)
            self.write("provenance.json", json.dumps(record, indent=2) + "\n")
            for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.yaml"):
                if not (self.path / path.name).exists():  # The job's own log may be there already.
                    path.rename(self.path / path.name)
        except OSError as error:
            raise ConfigError(f"Cannot copy the run in {source} to {self.path}: {error}.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def close(self) -> None:
        """If no run ever began, the folder is left as it was found."""
        self._lock.release()
        if not (self.path / "config.yaml").exists() and not self._metrics.exists():
            with contextlib.suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
