"""The report's aggregates, and whether their intervals cover what they claim."""

import numpy as np
import pytest
from scipy import stats

from rl.core.numbers import shown, t_quantile
from rl.study import statistics

REPEATS = 4000  # A coverage of 95% is then measured to about 0.35%.


@pytest.mark.slow
def test_the_aggregates_agree_with_rliable():
    from rliable import metrics

    one, other = np.random.default_rng(0).normal([0, 5, 1], [1, 3, 0.2], (2, 7, 3)).round(1)  # With ties.
    assert statistics.mean(one.T).value == pytest.approx(metrics.aggregate_mean(one))
    assert statistics.interquartile_mean(one.T).value == pytest.approx(metrics.aggregate_iqm(one))
    wanted = metrics.probability_of_improvement(one, other)
    assert statistics.probability_of_improvement(one.T, other.T).value == pytest.approx(wanted)


def coverage(estimate, truth):
    return np.mean((estimate.low <= truth) & (truth <= estimate.high))


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 10, 30])
@pytest.mark.parametrize("spreads", [[1], [1, 1, 1], [0.1, 5]])
def test_the_intervals_cover_95_percent(seeds, spreads):
    random = np.random.default_rng(seeds)
    one, other = ([random.normal(7, spread, (REPEATS, seeds)) for spread in spreads] for _ in range(2))
    assert 0.94 < coverage(statistics.mean(one), 7) < (0.96 if spreads == [1] else 1.01)
    assert coverage(statistics.interquartile_mean(one), 7) > 0.94
    for lead in (0, 1, 3):
        ahead = [scores + lead * spread for scores, spread in zip(one, spreads, strict=True)]
        estimate = statistics.probability_of_improvement(ahead, other)
        assert coverage(estimate, stats.norm.cdf(lead / 2**0.5)) > 0.94


@pytest.mark.parametrize("share", [0.03, 0.3, 0.5, 0.96])
def test_a_comparisons_interval_holds_when_seeds_either_solve_the_task_or_fail(share):
    solved = np.random.default_rng(0).random((REPEATS, 5)) < share
    assert coverage(statistics.probability_of_improvement([2.0 * solved], [np.ones((1, 5))]), share) > 0.94


@pytest.mark.parametrize(("seeds", "covered"), [(3, 0.88), (30, 0.92)])
def test_a_means_interval_on_skewed_scores_covers_what_the_manual_says(seeds, covered):
    scores = np.random.default_rng(0).exponential(1, (REPEATS, seeds))
    assert coverage(statistics.mean([scores]), 1) == pytest.approx(covered, abs=0.015)


def test_ten_clear_wins_are_significant():
    estimate = statistics.probability_of_improvement([np.arange(10, 20)], [np.arange(10)])
    assert estimate == pytest.approx((1, 0.025**0.1, 1))


def test_each_env_weighs_the_same():
    envs = np.zeros(6), np.array([10.0, 10])
    assert (statistics.mean(envs).value, statistics.interquartile_mean(envs).value) == (5, 5)


@pytest.mark.parametrize("scores", [[3.0], [0.1] * 3, [0.0] * 5])
def test_runs_that_show_no_spread_get_no_interval(scores):
    for aggregate in (statistics.mean, statistics.interquartile_mean):
        assert np.isnan(aggregate([np.array(scores)])[1:]).all()


def test_the_t_quantile_is_scipys():
    degrees = [1, 2, 3, 9, 41, 99_999]
    assert list(map(t_quantile, degrees)) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-5)


def test_a_score_keeps_its_digits():
    scores = (0.0017, -1.23456e-7, 0, 21.5, -183.44, 12345.67)
    assert list(map(shown, scores)) == ["0.0017", "-1.235e-07", "0.0", "21.5", "-183.4", "12345.7"]
