"""The aggregates of Agarwal et al. (2021), with 95% intervals that hold for a few runs.

The paper's bootstrap is not used: with three runs, its interval covers the true mean only 75% of the time.
Each function takes one array of scores for each env, with the runs on its last axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from rl.core.numbers import CONFIDENCE, margin, t_quantile


class Estimate(NamedTuple):
    value: Any
    low: Any = math.nan  # NaN if the spread is unknown: an env has one run, or all scores are equal.
    high: Any = math.nan


def _around(value: Any, half_width: Any) -> Estimate:
    half_width = np.where(half_width > 1e-12 * np.abs(value), half_width, np.nan)
    return Estimate(value, value - half_width, value + half_width)


def _across(half_widths: list[Any]) -> Any:
    """The half-width for the mean over envs, valid for unequal variances (Banerjee's interval)."""
    return np.sqrt(np.sum(np.square(half_widths), 0)) / len(half_widths)


def _has_spread(envs: Sequence[np.ndarray]) -> bool:
    return min(scores.shape[-1] for scores in envs) > 1


def mean(envs: Sequence[np.ndarray]) -> Estimate:
    """The mean over envs of each env's mean score, with Student's t interval."""
    value = np.mean([scores.mean(-1) for scores in envs], 0)
    return _around(value, _across(list(map(margin, envs))) if _has_spread(envs) else np.nan)


def interquartile_mean(envs: Sequence[np.ndarray]) -> Estimate:
    """The interquartile mean of all runs together. Every env weighs the same, even with fewer runs.

    The interval is Tukey and McLaughlin's, from the scores clipped to their quartiles. With few runs that
    interval is often too narrow, so it is widened to at least the mean's interval.
    """
    common = math.lcm(*(scores.shape[-1] for scores in envs))
    pooled = np.sort(np.concatenate([scores.repeat(common // scores.shape[-1], -1) for scores in envs], -1))
    count = pooled.shape[-1]
    kept = pooled[..., count // 4 : count - count // 4]
    if not _has_spread(envs):
        return Estimate(kept.mean(-1))
    half_widths = []
    for scores in envs:
        runs, clipped = scores.shape[-1], np.clip(scores, kept[..., :1], kept[..., -1:])
        error = clipped.std(-1, ddof=1) / math.sqrt(runs) * count / kept.shape[-1]
        half_widths.append(t_quantile(runs - 2 * (runs // 4) - 1) * error)
    return _around(kept.mean(-1), np.maximum(_across(half_widths), _across(list(map(margin, envs)))))


def probability_of_improvement(one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> Estimate:
    """The probability that a run of `one` beats a run of `other` in the same env. A tie counts half.

    The estimate's variance is at most that of the share of wins among disjoint pairs of runs, so the interval
    is the Clopper-Pearson interval of that share.
    """
    signs = [
        np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in zip(one, other, strict=True)
    ]
    value = (np.mean(signs, 0) + 1) / 2
    if not _has_spread([*one, *other]):
        return Estimate(value)
    pairs, tail = len(one) * min(scores.shape[-1] for scores in (*one, *other)), (1 - CONFIDENCE) / 2
    wins, losses = value * pairs, (1 - value) * pairs
    low, high = stats.beta.ppf(tail, wins, losses + 1), stats.beta.ppf(1 - tail, wins + 1, losses)
    return Estimate(value, np.nan_to_num(low, nan=0.0), np.nan_to_num(high, nan=1.0))
