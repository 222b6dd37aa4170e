"""The env step at which an env's runs are compared."""

import bisect
import logging

from rl.core.errors import ConfigError
from rl.study.groups import Group, Run

log = logging.getLogger(__name__)

_NEAR = 1.02  # Rollouts differ in size, so a row up to 2% past a step counts as that step.


def choose_steps(groups: list[Group], metric: str, wanted: int | None) -> None:
    """Sets `step` for one env's runs: `wanted`, or else the last step at which every run has `metric`."""
    runs = [_LoggedSteps(run, group, metric) for group in groups for run in group.runs]
    # Up to its start a fork has its parent's values, so the runs are compared after the last fork.
    shared = max((run.run.own_from for run in runs if run.run.own_from < run.end), default=0)
    if wanted is None and any(run.budget <= shared for run in runs):
        runs = [run for run in runs if run.budget > shared]
        log.info("The runs in %s that ended before its last fork are shown at their own end.", groups[0].env)
    if not runs or (wanted is None and len({run.budget for run in runs}) == 1):
        return
    least = min(runs, key=lambda run: run.budget)
    steps = {step for run in runs for step in (run.budget, *run.steps) if step <= least.end}
    steps |= {step for run in runs if run.every for step in range(run.every, least.budget, run.every)}
    for step in (
        sorted((step for step in steps if step > shared), reverse=True) if wanted is None else [wanted]
    ):
        if all(run.at(step) for run in runs):
            for run in runs:
                run.run.step = None if run.at(step) == run.end else run.at(step)
            log.info("The runs in %s are compared at env step %s.", groups[0].env, f"{step:,}")
            return
    lacking = next(run.run.path for run in runs if not run.at(wanted or least.end))
    if wanted is not None:
        raise ConfigError(
            f"--step is {wanted}, and {lacking} has no {metric} there. Leave it out, or give another."
        )
    raise ConfigError(
        f"The runs in {groups[0].env} have unequal budgets, and no step at which all measured {metric}: "
        f"{least.run.path} ended at env step {least.end:,}, and {lacking} has none there. Train with one "
        "total_steps or eval.every, or give --step final to compare each at its own end."
    )


class _LoggedSteps:
    """The env steps at which one run logged the metric."""

    def __init__(self, run: Run, group: Group, metric: str) -> None:
        self.run, self.end = run, int(run.summary["env_steps"])
        # A seed that a callback stopped early counts with its last policy up to the other seeds' end.
        self.budget = min(
            int(run.config["total_steps"]), max(member.summary["env_steps"] for member in group.runs)
        )
        self.every = int(run.config["eval" if metric.startswith("eval/") else "log"]["every"] or 0)
        self.steps = sorted({int(row["env_steps"]) for row in run.rows if metric in row})

    def at(self, step: int) -> int | None:
        """The env step of the row that counts as `step`. Rows are logged only at a rollout's end."""
        if min(self.budget, self.end) <= step <= max(self.budget, self.end):
            return self.end
        if (place := bisect.bisect_left(self.steps, step)) == len(self.steps):
            return None
        was_due = self.every and step % self.every == 0 and self.steps[place] < step + self.every
        return self.steps[place] if was_due or self.steps[place] <= _NEAR * step else None
