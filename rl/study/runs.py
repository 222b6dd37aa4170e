"""Finding the runs under some folders, and sorting them into groups."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from rl.config.keys import is_under
from rl.core.errors import ConfigError, suggestion
from rl.runs.sweep_plan import PLAN, Plan
from rl.study.groups import CODE, EXTENDED, FOLDER, FORKED_AT, Group, Run, variant_overrides
from rl.study.names import name_groups

log = logging.getLogger(__name__)


def grouped(folders: Sequence[Path], pooled: Sequence[str] = ()) -> list[Group]:
    """The groups, sorted by env and variant. Runs that differ only in `pooled` traits share a group."""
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
    runs = list(map(Run, sorted(paths)))
    known = {CODE, FOLDER, EXTENDED, *(key for run in runs for key in run.traits)}
    for name in pooled:
        if not any(is_under(key, [name]) for key in known):
            raise ConfigError(f"--pool names {name}, which these runs do not have. {suggestion(name, known)}")
    if FOLDER not in pooled:
        for alike in _partition(runs, pooled):
            _mark_unexplained(alike)
    groups = list(map(_group, _partition(runs, pooled)))
    for path in sorted({path.resolve() for folder in folders for path in folder.rglob(PLAN)}):
        plan = Plan.read(path)
        for name, job in plan.jobs.items():
            if (run_folder := (path.parent / name).resolve()) not in paths and not _is_trial(
                run_folder, folders
            ):
                _note_missing_job(job, "failed" if name in plan.errors else "missing", groups)
    name_groups(groups, pooled)
    for group in groups:
        for other in (other for other in groups if _place(other) == _place(group)):
            for seed in {run.seed for run in other.runs} - {run.seed for run in group.runs}:
                group.left_out.setdefault(seed, "missing")
    return sorted(groups, key=lambda group: (group.env, group.variant))


def _place(group: Group) -> tuple[str, object]:
    """Groups at one place are expected to have the same seeds."""
    return group.env, group.setting(FORKED_AT)


def _partition(runs: list[Run], pooled: Sequence[str]) -> list[list[Run]]:
    kinds: list[list[Run]] = []
    for run in runs:
        for kind in kinds:
            if all(is_under(key, pooled) for other in kind for key in run.differences(other)):
                kind.append(run)
                break
        else:
            kinds.append([run])
    return kinds


def _result(run: Run) -> tuple[object, ...]:
    return run.seeds, run.summary.get("weights_sha256"), run.summary["eval_return"]


def _contradict(runs: list[Run]) -> bool:
    """Whether two runs with the same traits and seed ended with different results."""
    return any(
        one.seeds == other.seeds and _result(one) != _result(other) and not one.differences(other)
        for one, other in itertools.combinations([run for run in runs if run.finished], 2)
    )


def _mark_unexplained(alike: list[Run]) -> None:
    """If runs contradict each other, something unrecorded changed. Their folders then tell them apart."""
    if _contradict(alike):
        parents = {run.path.parent for run in alike}
        suffice = not any(_contradict([run for run in alike if run.path.parent == p]) for p in parents)
        for run in alike:
            run.traits[FOLDER] = run.path.parent if suffice else run.path


def _group(members: list[Run]) -> Group:
    counted: dict[tuple[object, ...], Run] = {}
    for run in (run for run in members if run.finished):
        if (first := counted.setdefault(_result(run), run)) is not run:
            log.info("%s has the seed and the result of %s, and counts only once.", run.path, first.path)
    group = Group(members[0].overrides, members, sorted(counted.values(), key=lambda run: run.seeds))
    for run in members:
        if run.seed not in [counts.seed for counts in group.runs]:
            group.left_out[run.seed] = "failed" if run.summary.get("status") == "failed" else "unfinished"
    return group


def _is_trial(run: Path, folders: Sequence[Path]) -> bool:
    """A search's trials chose its winner, so their scores are biased. They count only if asked for."""
    trials = run.parent.parent
    given = any(folder.resolve().is_relative_to(trials) for folder in folders)
    return trials.name == "trials" and trials.with_name("study.db").exists() and not given


def _note_missing_job(job: list[str], why: str, groups: list[Group]) -> None:
    """Lists the seed of a planned job that left no run folder as left out."""
    group = next((group for group in groups if set(group.overrides) == set(variant_overrides(job))), None)
    if group is None:
        groups.append(group := Group(variant_overrides(job)))
    seed = next((value for key, _, value in (o.partition("=") for o in job) if key == "seed"), "0")
    if seed.isdigit() and int(seed) not in [run.seed for run in group.runs]:
        group.left_out.setdefault(int(seed), why)
