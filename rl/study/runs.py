"""Finding runs, and grouping those that differ only in their seed."""

import json
import logging
import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.cli.past_run import PastRun, differing_keys, essentials, is_free
from rl.core.errors import ConfigError
from rl.runtime.run_folder import read_summary
from rl.study.plan import PLAN, Plan

log = logging.getLogger(__name__)

_ALWAYS_NAMED = ("buffer", "vec", "ranks")  # Other keys name only the variants that override them.


class Run:
    def __init__(self, path: Path) -> None:
        past, self.path, self.summary = PastRun(path), path, read_summary(path)
        self.config = essentials(past.saved()) | {"ranks": past.record.get("ranks", 1)}
        self.seed: int = int(self.config.pop("seed"))
        self.choices: dict[str, str | None] = past.record["choices"]
        self.config_dirs: list[str] = past.record["import_paths"][:-1]
        self.overrides = _cited(past.overrides())
        score = self.summary.get("eval_return")
        self.finished = (
            self.summary.get("status") == "finished" and score is not None and math.isfinite(score)
        )

    def rows(self) -> list[dict[str, float]]:
        """Without a last line that was only half written."""
        path, rows = self.path / "metrics.jsonl", []
        lines = path.read_bytes().splitlines() if path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                rows.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                if number < len(lines):
                    log.warning("Line %d of %s is damaged, and the curves leave it out.", number, path)
        return rows


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _cited(overrides: Iterable[str]) -> list[str]:
    return [o for o in overrides if _key(o) not in ("seed", "sweep") and not is_free(o)]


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

    def setting(self, key: str) -> Any:
        """A group's choice, or a key's value."""
        if self.example is None:
            return next((o.partition("=")[2] for o in self.overrides if _key(o) == key), None)
        return self.example.choices[key] if key in self.example.choices else self.example.config.get(key)

    @property
    def command(self) -> str:
        seeds = ",".join(map(str, sorted([*(run.seed for run in self.runs), *self.left_out])))
        folders = [
            word
            for path in (self.example.config_dirs if self.example else ())
            for word in ("--config-dir", path)
        ]
        return shlex.join([*folders, *self.overrides, f"seed={seeds}"])


def grouped(folders: Sequence[Path]) -> list[Group]:
    """Sorted by env and variant."""
    paths: set[Path] = set()
    for folder in folders:
        found = {
            path.parent.resolve()
            for path in folder.rglob("provenance.json")
            if path.with_name("config.yaml").exists()
        }
        if not found:
            raise ConfigError(f"{folder} holds no run. Give run folders, or folders that contain them.")
        paths |= {path for path in found if not _is_trial(path, folders)}
    groups: list[Group] = []
    for run in map(Run, sorted(paths)):
        group = next(
            (g for g in groups if g.example and not differing_keys(g.example.config, run.config)), None
        )
        if group is None:
            groups.append(group := Group(run.overrides, example=run))
        group.add(run)
    for path in sorted({path.resolve() for folder in folders for path in folder.rglob(PLAN)}):
        plan = Plan.read(path)
        for name, job in plan.jobs.items():
            if (own := (path.parent / name).resolve()) not in paths and not _is_trial(own, folders):
                _note_runless(job, "failed" if name in plan.errors else "missing", groups)
    _name(groups)
    for group in groups:
        for other in (other for other in groups if other.env == group.env):
            for seed in {run.seed for run in other.runs} - {run.seed for run in group.runs}:
                group.left_out.setdefault(seed, "missing")
    return sorted(groups, key=lambda group: (group.env, group.variant))


def _is_trial(run: Path, folders: Sequence[Path]) -> bool:
    """A search's trials picked its winner, and would flatter it. They count only if their folder is given."""
    trials = run.parent.parent
    given = any(folder.resolve().is_relative_to(trials) for folder in folders)
    return trials.name == "trials" and trials.with_name("study.db").exists() and not given


def _note_runless(job: list[str], why: str, groups: list[Group]) -> None:
    group = next((group for group in groups if set(group.overrides) == set(_cited(job))), None)
    if group is None:
        groups.append(group := Group(_cited(job)))
    seed = next((value for key, _, value in (o.partition("=") for o in job) if key == "seed"), "0")
    if seed.isdigit() and int(seed) not in [run.seed for run in group.runs]:
        group.left_out.setdefault(int(seed), why)


def _name(groups: list[Group]) -> None:
    """An env's and a variant's names hold what was chosen or overridden, as far as it tells groups apart."""
    started = [group for group in groups if group.example]
    keys = list(
        dict.fromkeys(
            [
                *_ALWAYS_NAMED,
                *(_key(o) for group in groups for o in group.overrides),
            ]
        )
    )
    of_env = [key for key in keys if key.startswith("env.")]
    for group in groups:
        choice = group.setting("env") or started[0].setting("env")
        peers = [peer for peer in groups if peer.setting("env") in (choice, None)]
        own = [key for key in of_env if _varies(key, peers) and (key, choice) != ("env.id", "gym")]
        group.env = " ".join(
            [str(group.setting("env.id") if choice == "gym" else choice), *_settings(group, own)]
        )
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    varied = [key for key in keys if key not in (*of_env, "env", "agent", "experiment")]
    varied = [key for key in varied if any(_varies(key, peers) for peers in by_env.values())]
    for peers in by_env.values():
        for group in peers:
            agent = group.setting("agent") or started[0].setting("agent")
            own = [key for key in varied if key in (*_ALWAYS_NAMED, *map(_key, group.overrides))]
            group.variant = " ".join([str(agent), *_settings(group, own)])
        names = [group.variant for group in peers]
        for group in peers:
            if names.count(group.variant) > 1 and (experiment := group.setting("experiment")):
                group.variant += f" experiment={experiment}"
        _refuse_namesakes(peers)


def _varies(key: str, groups: list[Group]) -> bool:
    """A job that never started has only the text of its overrides."""
    known = [g.setting(key) for g in groups if g.example or g.setting(key) is not None]
    return len(set(map(str, known))) > 1


def _settings(group: Group, keys: list[str]) -> list[str]:
    values = {key: group.setting(key) for key in keys}
    shown = {
        k: f"{v:.4g}" if isinstance(v, float) and float(f"{v:.4g}") == v else v for k, v in values.items()
    }
    return [f"{key}={value}".replace(" ", "") for key, value in shown.items() if value is not None]


def _refuse_namesakes(groups: list[Group]) -> None:
    seen: dict[str, Run] = {}
    for group in groups:
        if group.example and (first := seen.setdefault(group.variant, group.example)) is not group.example:
            key = differing_keys(first.config, group.example.config)[0]
            raise ConfigError(
                f"{first.path} and {group.example.path} were started alike, but their configs differ: "
                f"{key} is {first.config.get(key)} and {group.example.config.get(key)}. A preset may have "
                "changed between them. They cannot be averaged; report them separately."
            )
