"""`python train.py -m`: a run for every combination of the values."""

import logging
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

from rl.config.secrets import scrubbed_text
from rl.core import checks
from rl.core.errors import ConfigError, TrainingError
from rl.study.sweep import Outcome, Sweep

log = logging.getLogger(__name__)


def run_grid(sweep: Sweep, overrides: list[Any], max_batch_size: int | None = None) -> None:
    for override in overrides:
        if override.is_interval_sweep():
            raise ConfigError(f"{override.input_line} is no list. To search it, add hydra/sweeper=optuna.")
    (jobs,) = BasicSweeper.split_arguments(overrides, None)
    size = None if max_batch_size is None else checks.whole("hydra.sweeper.max_batch_size", max_batch_size)
    sweep.composed(jobs[0])  # So that a misspelt key leaves no folder.
    with sweep.opened():
        outcomes = sweep.run(jobs, batch=size)
    show(outcomes)
    log.info("For a table and figures: python -m rl.report %s", sweep.path)
    if failed := [outcome for outcome in outcomes if outcome.problem]:
        raise TrainingError(
            f"{len(failed)} of {len(outcomes)} jobs did not finish. The first, {failed[0].folder.name}: "
            f"{failed[0].problem}\nTo try them again, repeat the sweep with hydra.sweep.dir={sweep.path}"
        )


def show(outcomes: list[Outcome]) -> None:
    shared = set.intersection(*(set(outcome.overrides) for outcome in outcomes))
    for folder, overrides, score, problem in outcomes:
        own = scrubbed_text(" ".join(override for override in overrides if override not in shared))
        result = f"FAILED. {problem.splitlines()[0]}" if problem else f"{score:.1f}"
        log.info("%s  %s: %s", folder.name, own, result)
