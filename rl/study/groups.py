"""A run as a report sees it, and a group: the runs that differ only in their seed."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.given import CODE_SETTINGS
from rl.config.keys import essentials, is_free, key_of
from rl.config.overrides import unescaped
from rl.core.score import Scoring
from rl.runs.folder import final_value, read_rows, read_summary
from rl.runs.lineage import Origin, lineage
from rl.runs.migrations import differing_keys, with_added_keys
from rl.runs.past_run import PastRun

CODE, FOLDER, EXTENDED = "code", "folder", "extended"  # Traits that are not config keys.
FORKED_AT, PARENT = "forked_at", "parent"  # The same. `parent.KEY` is a key's value before a fork.
LABEL = "label"
# A new version of one of these packages may change the task.
_SIMULATORS = (
    *("gymnasium", "gymnasium-robotics", "mujoco", "dm-control", "dm_control", "box2d", "box2d-py", "ale-py"),
    *("envpool", "minatar", "minigrid", "pettingzoo", "mpe2", "lbforaging", "highway-env", "vizdoom"),
    "smarts",
)


class Run:
    def __init__(self, path: Path) -> None:
        self.past, self.path, self.summary = PastRun(path), path, read_summary(path)
        record, templates = self.past.record, self.past.templates()
        self.config = self.past.saved()
        self.choices: dict[str, str | None] = record["choices"]
        self.overrides = variant_overrides(self.past.overrides())
        self.starts = [start for start in record["starts"] if not start.get("idle")]
        self.forks = lineage(record)  # Each stands for the starts of an ancestor.
        self.code = _history(map(_code, [*self.forks, *self.starts]))

        # Traits are everything but the seed and the code that decides the run's results.
        self.traits: dict[str, Any] = (
            with_added_keys(essentials(self.config)) | templates | {"ranks": record["ranks"]}
        )
        self.seed = int(self.traits.pop("seed"))
        self.seeds = (*(origin["seed"] for origin in self.forks), self.seed)  # With its ancestors'.
        self.traits |= _fork_traits(self.forks)
        label = templates.get(LABEL, self.config[LABEL])  # As typed, if it would differ by seed.
        self.traits[LABEL] = None if label is None else str(label).strip()
        self.scoring = Scoring(**self.config["score"])
        self.has_objects = any(k.endswith("._target_") and str(v)[:1] == "<" for k, v in self.traits.items())
        for name, text in _history(start.get("given", {}) for start in [*self.forks, *self.starts]).items():
            kind = self.code if name.startswith(CODE_SETTINGS) else self.traits
            kind[name.removeprefix(CODE_SETTINGS)] = text
        for key in {"init_from", "agent.teacher"} & {*templates}:  # Each seed is meant to have its own.
            self.traits.pop(f"{key}/weights", None)
        if record.get("dataset") and "dataset" not in templates:
            self.traits["dataset/contents"] = f"#{record['dataset']['sha256'][:10]}"
        if self.has_objects and not any("given" in start for start in self.starts[:1]):
            self.traits[FOLDER] = path  # Without fingerprints, the run cannot be matched with another.
        if budgets := _earlier_budgets(self.starts, self.config["total_steps"]):
            self.traits[EXTENDED] = ",".join(budgets)  # The schedules first ran over these budgets.

        score = self.summary.get("eval_return")
        self.is_evaluated = self.config["eval"]["episodes"] != 0
        self.finished = self.summary.get("status") == "finished" and (
            not self.is_evaluated or (score is not None and math.isfinite(score))
        )
        self.step: int | None = None  # The env step whose values the tables show. None: the last one.

    @property
    def own_from(self) -> int:
        """The env step up to which the run's rows are its parent's."""
        return int(self.forks[-1]["env_steps"]) if self.forks else 0

    @functools.cached_property
    def rows(self) -> list[dict[str, float]]:
        return read_rows(self.path)

    def value(self, metric: str) -> float | None:
        if self.step is None:
            found = final_value(self.path, self.summary, metric)
        else:
            found = next(
                (r[metric] for r in self.rows[::-1] if r["env_steps"] == self.step and metric in r), None
            )
        return found if found is not None and math.isfinite(found) else None

    def differences(self, other: "Run") -> list[str]:
        return differing_keys(self.traits, other.traits) + [CODE] * bool(self.other_code(other))

    def other_code(self, other: "Run") -> list[str]:
        """The modules and simulators whose versions differ between the two runs."""
        return sorted(name for name, version in self.code.items() if other.code.get(name, version) != version)


def _fork_traits(forks: list[Origin]) -> dict[str, str]:
    """Where the run's line was forked, and each value that a fork replaced, as `VALUE@STEP`."""
    parts: dict[str, list[str]] = {}
    for origin in forks:
        parts.setdefault(FORKED_AT, []).append(str(step := origin["due_at"]))
        for key, value in (origin["changed"] | {"total_steps": origin["total_steps"]}).items():
            parts.setdefault(f"{PARENT}.{key}", []).append(f"{value}@{step}")
    return {name: ",".join(texts) for name, texts in parts.items()}


def _code(start: dict[str, Any]) -> dict[str, str]:
    packages = {name: version for name, version in start.get("packages", {}).items() if name in _SIMULATORS}
    no_result = ("rl.study", "rl.loggers", "rl.report")
    return packages | {name: sha for name, sha in start["code"].items() if not name.startswith(no_result)}


def _history(starts: Iterable[dict[str, str]]) -> dict[str, str]:
    """Each name's value. A value that changed between a run's starts is written as `old>new`."""
    values: dict[str, list[str]] = {}
    for start in starts:
        for name, value in start.items():
            values.setdefault(name, []).append(value)
    return {
        name: ">".join(value for value, _ in itertools.groupby(history)) for name, history in values.items()
    }


def _earlier_budgets(starts: list[dict[str, Any]], total_steps: int) -> list[str]:
    """The `total_steps` that a run had before a resume raised it."""
    typed = [{key_of(o): o.partition("=")[2] for o in start["overrides"]} for start in starts]
    raised = [keys["total_steps"] for keys in typed[1:] if {"resume", "total_steps"} <= keys.keys()]
    budgets = dict.fromkeys([typed[0].get("total_steps", "preset"), *raised] if raised else [])
    return [text for text in budgets if not _is_number(text, total_steps)]


def _is_number(text: str, number: float) -> bool:
    try:
        return float(text) == number
    except ValueError:
        return False


def variant_overrides(overrides: Iterable[str]) -> list[str]:
    """The overrides that define the variant: its label, and all keys but the seed that change a result."""
    kept = (o for o in overrides if key_of(o) == LABEL or not is_free(o))
    return [unescaped(o) for o in kept if key_of(o) not in ("seed", "sweep")]


@dataclass
class Group:
    """The runs of one variant in one env."""

    overrides: list[str]
    members: list[Run] = field(default_factory=list)  # Empty if none of the group's jobs started.
    runs: list[Run] = field(default_factory=list)  # The members that count, sorted by seed.
    left_out: dict[int, str] = field(default_factory=dict)  # Each other seed, with the reason.
    env: str = ""
    variant: str = ""
    code: int = 0  # The number of the group's code version in this report.

    @property
    def example(self) -> Run | None:
        return next(iter(self.runs + self.members), None)

    def leave_out(self, runs: list[Run], why: str) -> None:
        self.left_out |= {run.seed: why for run in runs}
        self.runs = [run for run in self.runs if run not in runs]

    def differences(self, other: "Group") -> list[str]:
        """The traits in which either group's first run differs from any run of the other group."""
        pairs = [
            (one.members[0], run)
            for one, two in ((self, other), (other, self))
            if one.members
            for run in two.members
        ]
        return list(dict.fromkeys(key for ours, theirs in pairs for key in ours.differences(theirs)))

    def setting(self, key: str) -> Any:
        """The choice for a config group, or the value of a trait."""
        if not self.members:
            return next((o.partition("=")[2] for o in self.overrides if key_of(o) == key), None)
        first = self.members[0]
        return self.code if key == CODE else first.choices.get(key, first.traits.get(key))
