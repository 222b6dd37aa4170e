"""Aggregates with stratified bootstrap intervals, as Agarwal et al. (2021) define them.

Each function takes one array of scores for each env, with the runs on its last axis.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES, CONFIDENCE = 10_000, 0.95


class Estimate(NamedTuple):
    value: Any
    low: Any  # NaN where an env has only one run.
    high: Any


def mean(*envs: np.ndarray) -> Any:
    return np.mean([scores.mean(-1) for scores in envs], 0)


def interquartile_mean(*envs: np.ndarray) -> Any:
    """Of all runs together. Every env weighs the same, also if some have fewer runs."""
    common = math.lcm(*(scores.shape[-1] for scores in envs))
    pooled = np.concatenate([scores.repeat(common // scores.shape[-1], -1) for scores in envs], -1)
    return stats.trim_mean(pooled, 0.25, axis=-1)


def probability_of_improvement(*both: np.ndarray) -> Any:
    """That a run of one variant beats a run of another in the same env; a tie counts half.

    The first half of the arguments are the one variant's envs, and the second half the other's.
    """
    pairs = zip(both[: len(both) // 2], both[len(both) // 2 :], strict=True)
    return np.mean([(np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) + 1) / 2 for x, y in pairs], 0)


def estimate(
    statistic: Callable[..., Any], envs: Sequence[np.ndarray], resamples: int = RESAMPLES
) -> Estimate:
    """A percentile interval, from resampling each env's runs on their own. It is the same every time."""
    value = statistic(*envs)
    if min(scores.shape[-1] for scores in envs) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    with warnings.catch_warnings(action="ignore"):  # Of equal scores, which are no problem here.
        interval = stats.bootstrap(
            envs,
            lambda *samples, axis: statistic(*samples),
            n_resamples=resamples,
            batch=500,
            axis=-1,
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    return Estimate(value, interval.low, interval.high)
