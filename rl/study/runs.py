"""Finding the runs under some folders, and sorting them into groups."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rl.config.editions import PLAN
from rl.config.keys import differing_keys
from rl.core.errors import ConfigError
from rl.runs.code_changes import changed_modules
from rl.study.groups import Group, Run, cited
from rl.study.names import name_groups
from rl.study.plan import Plan

log = logging.getLogger(__name__)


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
    name_groups(groups)
    for group in groups:
        if changed := changed_modules(start for run in group.runs for start in run.starts):
            log.warning("The runs of %s in %s mix versions of %s.", group.variant, group.env, changed)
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
    group = next((group for group in groups if set(group.overrides) == set(cited(job))), None)
    if group is None:
        groups.append(group := Group(cited(job)))
    seed = next((value for key, _, value in (o.partition("=") for o in job) if key == "seed"), "0")
    if seed.isdigit() and int(seed) not in [run.seed for run in group.runs]:
        group.left_out.setdefault(int(seed), why)
