"""`python train.py -m`: a run for every combination of the values."""

import itertools
import logging
import math
from typing import Any

from rl.config.limits import MOST_JOBS
from rl.config.overrides import unescaped
from rl.config.secrets import scrubbed_text
from rl.core import checks
from rl.core.errors import ConfigError, TrainingError
from rl.core.numbers import shown
from rl.study.sweep import Outcome, Sweep

log = logging.getLogger(__name__)


def run_grid(sweep: Sweep, overrides: list[Any], max_batch_size: int | None = None) -> None:
    for override in overrides:
        if override.is_interval_sweep():
            raise ConfigError(f"{override.input_line} is no list. To search it, add hydra/sweeper=optuna.")
    values = {override.get_key_element(): values_of(override) for override in overrides}
    if (count := math.prod(map(len, values.values()))) > MOST_JOBS:
        swept = " x ".join(key.lstrip("+~") for key, options in values.items() if len(options) > 1)
        raise ConfigError(
            f"The sweep over {swept} has {count:,} jobs, and the limit is {MOST_JOBS:,}. Split it."
        )
    lines = [[f"{key}={value}" for value in options] for key, options in values.items()]
    jobs = [list(job) for job in itertools.product(*lines)]
    if not jobs:
        raise ConfigError("The sweep has no jobs: one of its ranges is empty.")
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


def values_of(override: Any) -> list[str]:
    """The override's values as text. A range's length is checked before the range is listed."""
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if override.is_range_sweep():
        span = override.value()
        if not span.step or (span.stop - span.start) / span.step > MOST_JOBS:
            raise ConfigError(
                f"{override.input_line} has more values than the limit of {MOST_JOBS:,} jobs. Split it."
            )
    return list(override.sweep_string_iterator())


def show(outcomes: list[Outcome]) -> None:
    """Logs a line for each job, with the overrides that set it apart and its score."""
    shared = set.intersection(*(set(outcome.overrides) for outcome in outcomes))
    for folder, overrides, score, problem in outcomes:
        varied = scrubbed_text(" ".join(unescaped(o) for o in overrides if o not in shared))
        finished = "finished, with evaluation off or no score" if score is None else shown(score)
        result = f"FAILED. {problem.splitlines()[0]}" if problem else finished
        log.info("%s  %s: %s", folder.name, varied, result)
