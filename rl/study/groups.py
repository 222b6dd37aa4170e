"""A run as a report sees it, and the runs that differ only in their seed."""

import logging
import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.keys import essentials, is_free, key_of
from rl.config.overrides import unescaped
from rl.runs.folder import final_value, read_rows, read_summary
from rl.runs.past_run import PastRun

log = logging.getLogger(__name__)


class Run:
    def __init__(self, path: Path) -> None:
        past, self.path, self.summary = PastRun(path), path, read_summary(path)
        self.config = essentials(past.saved()) | past.templates() | {"ranks": past.record.get("ranks", 1)}
        self.seed: int = int(self.config.pop("seed"))
        self.choices: dict[str, str | None] = past.record["choices"]
        self.config_dirs: list[str] = past.record["import_paths"][:-1]
        self.starts: list[dict[str, Any]] = past.record["starts"]
        self.overrides = cited(past.overrides())
        self.score = score = self.summary.get("eval_return")  # What the tables show.
        self.finished = (
            self.summary.get("status") == "finished" and score is not None and math.isfinite(score)
        )

    def rows(self) -> list[dict[str, float]]:
        return read_rows(self.path)

    def final(self, metric: str) -> float | None:
        return final_value(self.path, self.summary, metric)


def cited(overrides: Iterable[str]) -> list[str]:
    """Those that define the variant."""
    return [unescaped(o) for o in overrides if key_of(o) not in ("seed", "sweep") and not is_free(o)]


@dataclass
class Group:
    """The runs of one variant in one env."""

    overrides: list[str]
    runs: list[Run] = field(default_factory=list)  # Finished, one for each seed, in order.
    left_out: dict[int, str] = field(default_factory=dict)  # The other seeds, and why.
    example: Run | None = None  # None if no job of it ever started.
    env: str = ""
    variant: str = ""

    def add(self, run: Run) -> None:
        if run.seed in [known.seed for known in self.runs]:
            log.warning("%s repeats seed %d of another run, and counts only once.", run.path, run.seed)
        elif run.finished:
            self.runs = sorted([*self.runs, run], key=lambda run: run.seed)
            self.left_out.pop(run.seed, None)
        else:
            self.left_out[run.seed] = "failed" if run.summary.get("status") == "failed" else "unfinished"

    def score_by(self, metric: str) -> None:
        """Runs that lack it are left out."""
        for run in self.runs:
            run.score = run.final(metric)
        self.left_out |= {run.seed: f"no {metric}" for run in self.runs if run.score is None}
        self.runs = [run for run in self.runs if run.score is not None]

    def setting(self, key: str) -> Any:
        """A group's choice, or a key's value."""
        if self.example is None:
            return next((o.partition("=")[2] for o in self.overrides if key_of(o) == key), None)
        return self.example.choices[key] if key in self.example.choices else self.example.config.get(key)

    @property
    def command(self) -> str:
        seeds = ",".join(map(str, sorted([*(run.seed for run in self.runs), *self.left_out])))
        own = self.example.config_dirs if self.example else ()
        folders = [word for path in own for word in ("--config-dir", path)]
        return shlex.join([*folders, *self.overrides, f"seed={seeds}"])
