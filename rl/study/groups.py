"""A run as a report sees it, and the runs that differ only in their seed."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.keys import essentials, is_free, key_of
from rl.config.overrides import unescaped
from rl.runs.folder import final_value, read_rows, read_summary
from rl.runs.migrations import differing_keys, with_added_keys
from rl.runs.past_run import PastRun

CODE, FOLDER, EXTENDED = "code", "folder", "extended"  # What tells runs apart, besides keys and objects.
# Another version of one of these may be another task.
_SIMULATORS = (
    *("gymnasium", "gymnasium-robotics", "mujoco", "dm-control", "dm_control", "box2d", "box2d-py", "ale-py"),
    *(
        "envpool",
        "minatar",
        "minigrid",
        "pettingzoo",
        "mpe2",
        "lbforaging",
        "highway-env",
        "vizdoom",
        "smarts",
    ),
)


class Run:
    def __init__(self, path: Path) -> None:
        self.past, self.path, self.summary = PastRun(path), path, read_summary(path)
        record, templates = self.past.record, self.past.templates()
        self.config = self.past.saved()
        self.choices: dict[str, str | None] = record["choices"]
        self.overrides = cited(self.past.overrides())
        self.starts = [start for start in record["starts"] if not start.get("idle")]
        self.code = _history(map(_code, self.starts))

        # All else that decides its results, by name.
        self.traits: dict[str, Any] = (
            with_added_keys(essentials(self.config)) | templates | {"ranks": record["ranks"]}
        )
        self.seed = int(self.traits.pop("seed"))
        self.has_objects = any(k.endswith("._target_") and str(v)[:1] == "<" for k, v in self.traits.items())
        self.traits |= _history(start.get("given", {}) for start in self.starts)
        if "init_from" in templates:  # Each seed is meant to have a source of its own.
            self.traits.pop("init_from/weights", None)
        if self.has_objects and not any("given" in start for start in self.starts[:1]):
            self.traits[FOLDER] = path  # It has no fingerprints, so nothing shows that it is like another.
        if budgets := _earlier_budgets(self.starts, self.config["total_steps"]):
            self.traits[EXTENDED] = ",".join(budgets)  # Its schedules were stretched over those.

        score = self.summary.get("eval_return")
        self.finished = (
            self.summary.get("status") == "finished" and score is not None and math.isfinite(score)
        )
        self.step: int | None = None  # Where the tables take its values. None: at its end.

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
        """The modules and simulators of which the two ran different versions."""
        return sorted(name for name, own in self.code.items() if other.code.get(name, own) != own)


def _code(start: dict[str, Any]) -> dict[str, str]:
    packages = {name: own for name, own in start.get("packages", {}).items() if name in _SIMULATORS}
    no_result = ("rl.study", "rl.loggers", "rl.report")
    return {name: own for name, own in start["code"].items() if not name.startswith(no_result)} | packages


def _history(starts: Iterable[dict[str, str]]) -> dict[str, str]:
    """Each name's value, or its values in turn if it changed between a run's starts."""
    values: dict[str, list[str]] = {}
    for start in starts:
        for name, value in start.items():
            values.setdefault(name, []).append(value)
    return {name: ">".join(value for value, _ in itertools.groupby(own)) for name, own in values.items()}


def _earlier_budgets(starts: list[dict[str, Any]], total_steps: int) -> list[str]:
    """The `total_steps` that a run had before a resume raised it."""
    typed = [{key_of(o): o.partition("=")[2] for o in start["overrides"]} for start in starts]
    raised = [own["total_steps"] for own in typed[1:] if {"resume", "total_steps"} <= own.keys()]
    budgets = dict.fromkeys([typed[0].get("total_steps", "preset"), *raised] if raised else [])
    return [text for text in budgets if not _is_number(text, total_steps)]


def _is_number(text: str, number: float) -> bool:
    try:
        return float(text) == number
    except ValueError:
        return False


def is_under(key: str, names: Iterable[str]) -> bool:
    """Whether it is one of them, or a part of one."""
    return any(key == name or key.startswith((f"{name}.", name.rstrip("/") + "/")) for name in names)


def cited(overrides: Iterable[str]) -> list[str]:
    """Those that define the variant."""
    return [unescaped(o) for o in overrides if key_of(o) not in ("seed", "sweep") and not is_free(o)]


@dataclass
class Group:
    """The runs of one variant in one env."""

    overrides: list[str]
    members: list[Run] = field(default_factory=list)  # Empty if no job of it ever started.
    runs: list[Run] = field(default_factory=list)  # Those that count, in the order of their seeds.
    left_out: dict[int, str] = field(default_factory=dict)  # The other seeds, and why.
    env: str = ""
    variant: str = ""
    code: int = 0  # Which of the report's versions of the code it ran.

    @property
    def example(self) -> Run | None:
        return next(iter(self.runs + self.members), None)

    def leave_out(self, runs: list[Run], why: str) -> None:
        self.left_out |= {run.seed: why for run in runs}
        self.runs = [run for run in self.runs if run not in runs]

    def differences(self, other: "Group") -> list[str]:
        """Those between its first run and the other's runs, and the other way round."""
        pairs = [
            (one.members[0], run)
            for one, two in ((self, other), (other, self))
            if one.members
            for run in two.members
        ]
        return list(dict.fromkeys(key for ours, theirs in pairs for key in ours.differences(theirs)))

    def setting(self, key: str) -> Any:
        """A group's choice, or a trait's value."""
        if not self.members:
            return next((o.partition("=")[2] for o in self.overrides if key_of(o) == key), None)
        first = self.members[0]
        return self.code if key == CODE else first.choices.get(key, first.traits.get(key))
