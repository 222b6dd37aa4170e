"""The real functions against numbers worked out by hand or by SciPy."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from torch import tensor

from rl.core.rows import real_steps, valid_transitions
from rl.nets.actions import BoxScaler, stochastic_head
from rl.nets.normalizers import Moments, RewardNormalizer
from rl.ops import distributions, losses, returns
from rl.ops.schedules import Schedule, ramp

NAN = math.nan


def flags(text):
    return tensor([letter == "x" for letter in text])


def near(values):
    return pytest.approx(values, rel=1e-5, abs=1e-6)


def test_which_pairs_of_rows_are_transitions():
    # A termination, a time-out, and then both from a simulator that resets within the step.
    rows = {"first": flags("x.x.xxx"), "terminated": flags(".x...x."), "truncated": flags("...x..x")}
    assert valid_transitions(rows).tolist() == flags("x.x.x.").tolist()
    assert real_steps(rows).tolist() == flags("x.x.xx").tolist()


@pytest.mark.parametrize(
    ("continues", "wanted"),
    [
        # gamma = lambda = 0.5. Deltas: 1 + 10 - 10 = 1; 2 + 15 - 20 = -3; masked; 4 + 25 - 40 = -11.
        ("xxxx", [1 - 0.25 * 3, -3, 0, -11]),
        # A termination drops the 15: 2 - 20 = -18.
        ("x.xx", [1 - 0.25 * 18, -18, 0, -11]),
    ],
)
def test_advantages_bootstrap_a_time_out_and_cut_the_trace(continues, wanted):
    values = tensor([10, 20, 30, 40, 50.0])
    got = returns.advantages(tensor([1, 2, NAN, 4]), values, flags("xx.x"), flags(continues), 0.5, 0.5)
    assert got.tolist() == near(wanted)


@pytest.mark.parametrize(
    ("valid", "continues", "wanted"),
    [
        ("xxx", "xxx", (3, 0.125, 3)),
        ("xx.", "xxx", (2, 0.25, 2)),
        ("x.x", "xxx", (1, 0.5, 1)),
        ("xxx", "x.x", (2, 0, 2)),
    ],
)
def test_n_step_returns(valid, continues, wanted):
    got = returns.n_step_returns(tensor([1, 2, 4.0]), flags(valid), flags(continues), 0.5)
    assert [part.item() for part in got] == near(wanted)


def test_losses():
    ratios, advantages = tensor([1.5, 0.5, 1.5, 0.5, 1.1]), tensor([2, 2, -2, -2, 1.0])
    assert losses.clipped_surrogate(ratios, advantages, tensor(0.2)).tolist() == near([2.4, 1, -3, -1.6, 1.1])
    assert losses.huber(tensor([0.5, -3])).tolist() == near([0.125, 2.5])
    valid = tensor([1, 1, 0, 1.0])
    assert losses.standardized(tensor([1, 3, 99, 5.0]), valid)[[0, 1, 3]].tolist() == near([-1, 0, 1])
    fit = losses.explained_variance(
        tensor([1, 2, 7, 3.0]), tensor([0, 2, 0, 4.0]), losses.mask_weights(valid)
    )
    assert fit.item() == near(0.75)


def test_gaussians():
    means, log_stds, noise = tensor([0.3, -1.0]), tensor([-0.5, 0.2]), tensor([0.7, -0.4])
    reference, raw = stats.norm(means, log_stds.exp()), means + log_stds.exp() * noise
    assert distributions.gaussian_log_probs(means, log_stds, raw).item() == near(reference.logpdf(raw).sum())
    assert distributions.gaussian_entropies(log_stds).item() == near(reference.entropy().sum())
    actions, log_prob = distributions.squashed_gaussian(means, log_stds, noise)
    points, h = actions.double().numpy(), 1e-6
    density = (reference.cdf(np.arctanh(points + h)) - reference.cdf(np.arctanh(points - h))) / (2 * h)
    assert log_prob.item() == pytest.approx(np.log(density).sum(), abs=1e-4)
    assert distributions.squashed_gaussian(tensor([50.0]), tensor([0.0]), tensor([0.0]))[1].isfinite()


def test_categoricals_of_unequal_sizes():
    head = stochastic_head("ppo", spaces.MultiDiscrete([2, 3]), 0.0)
    outputs = tensor([0.25, 0.75, 1e9, 0.2, 0.3, 0.5]).log()
    log_prob, entropy = head.log_prob_and_entropy(outputs, tensor([1, 0]))
    assert log_prob.item() == near(math.log(0.75 * 0.2))
    assert entropy.item() == near(stats.entropy([0.25, 0.75]) + stats.entropy([0.2, 0.3, 0.5]))
    drawn = head.actions(outputs, head.noise((20_000,), torch.Generator().manual_seed(0)))
    counts = (3 * drawn[:, 0] + drawn[:, 1]).bincount()
    assert stats.chisquare(counts, 20_000 * np.outer([0.25, 0.75], [0.2, 0.3, 0.5]).ravel()).pvalue > 0.001


def test_actions_are_scaled_to_the_bounds():
    most = np.finfo(np.float32).max
    scaler = BoxScaler(spaces.Box(np.float32([2, -np.inf, 0, -most]), np.float32([6, np.inf, np.inf, most])))
    actions = tensor([[0.5, 7, 7, 7], [-3, -7, -7, -7]])
    assert scaler(actions).tolist() == [[5, 7, 7, 7], [2, -7, 0, -7]]


def test_moments_match_numpy_and_skip_masked_samples():
    data = np.random.default_rng(0).normal(1e4, 0.01, (30, 2))
    moments, valid = Moments((2,)), np.arange(30) % 3 > 0
    for part in np.split(np.arange(30), [1, 8]):
        moments.add(tensor(np.where(valid[:, None], data, NAN)[part]), tensor(valid[part]))
    assert moments.mean.tolist() == pytest.approx(data[valid].mean(0), rel=1e-12)
    assert moments.variance.tolist() == pytest.approx(data[valid].var(0), rel=1e-7)


def test_rewards_are_scaled_by_the_spread_of_running_returns():
    normalizer = RewardNormalizer((1, 1), gamma=0.5)

    def scaled(rewards, first):
        rows = {"rewards": tensor(rewards), "first": flags(first), "terminated": flags("." * len(first))}
        return normalizer({name: field.view(-1, 1, 1) for name, field in rows.items()}).flatten().tolist()

    assert scaled([0, 2, 4.0], "x..") == near([2 / 1.5, 4 / 1.5])  # Running returns 2 and 5.
    spread = np.std([2, 5, 3.5, 8])  # The episode goes on with 2.5 + 1, and a new one starts at 8.
    assert scaled([4, 1, NAN, 8], "..x.") == near([1 / spread, 0, 8 / spread])


def test_schedules():
    for shape, wanted in (("constant", 8), ("linear", 6), ("cosine", 4 + 8**0.5)):
        schedule = Schedule("rate", 8, shape)
        schedule.set(0.25)
        assert schedule.value.item() == near(wanted)
    assert [ramp(1, 0.2, done, 0.5) for done in (0, 0.25, 0.9)] == near([1, 0.6, 0.2])


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 9, 200])
def test_sums_over_time_equal_the_recursions_at_any_length(steps):
    random = torch.Generator().manual_seed(steps)
    rewards, draws = torch.rand(2, steps, 3, generator=random, dtype=torch.float64)
    goes_on, values = draws > 0.05, torch.zeros(steps + 1, 3, dtype=torch.float64)
    past, future = [torch.ones(3)], [0]
    for t in range(steps):
        past.append(rewards[t] + 0.875 * goes_on[t] * past[-1])
        future.insert(0, rewards[-1 - t] + 0.875 * goes_on[-1 - t] * future[0])
    found = returns.running_returns(rewards, ~goes_on, past[0], 0.875)
    torch.testing.assert_close(found, torch.stack(past[1:]))
    found = returns.advantages(rewards, values, draws >= 0, goes_on, 0.875, 1)
    torch.testing.assert_close(found, torch.stack(future[:-1]))
