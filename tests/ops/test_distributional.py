import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from rl.ops.distributional import categorical_projection, quantile_losses
from rl.ops.returns import q_lambda

ATOMS = tensor([-2.0, -1, 0, 1, 2])


def test_quantile_losses_are_means_over_the_targets_at_each_quantiles_own_level():
    # Levels 1/4 and 3/4. From 0 the errors are 0.5, 3 and -1; from 2 they are -1.5, 1 and -3.
    losses = quantile_losses(tensor([[0.0, 2.0]]), tensor([[0.5, 3.0, -1.0]]))
    wanted = [(0.125 / 4 + 2.5 / 4 + 0.5 * 3 / 4) / 3, (1 / 4 + 0.5 * 3 / 4 + 2.5 / 4) / 3]
    assert losses.tolist() == [pytest.approx(wanted)]


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([-1.0, 2.0], [0, 0.4, 0, 0, 0.6]),
        ([0.25, 0.5], [0, 0, 0.3 + 0.3, 0.1 + 0.3, 0]),
        ([-9.0, 9.0], [0.4, 0, 0, 0, 0.6]),
        ([0.0, 0.0], [0, 0, 1, 0, 0]),
    ],
)
def test_a_projection_on_between_and_past_the_atoms(values, wanted):
    assert categorical_projection(tensor([0.4, 0.6]), tensor(values), ATOMS).tolist() == pytest.approx(wanted)


@given(st.lists(st.one_of(st.floats(-3, 3, width=32), st.integers(-3, 3)), min_size=1, max_size=9))
def test_a_projection_keeps_the_mass_and_the_clipped_mean(values):
    masses = torch.arange(len(values)).float().softmax(0)
    projected = categorical_projection(masses, tensor(values).float(), ATOMS)
    assert projected.min() >= 0 and projected.sum() == pytest.approx(1, abs=1e-5)
    assert projected @ ATOMS == pytest.approx(masses.numpy() @ np.clip(values, -2, 2), abs=1e-5)


@given(st.lists(st.one_of(st.floats(-3, 3, width=32), st.integers(-3, 3)), min_size=1, max_size=9))
def test_a_gpus_projection_equals_a_cpus(values):
    class OnGpu(torch.Tensor):
        is_cpu = False

    masses, values = torch.arange(2.0 * len(values)).view(2, -1).softmax(1), tensor(values).float()
    theirs = categorical_projection(masses, values.as_subclass(OnGpu), ATOMS).as_subclass(torch.Tensor)
    torch.testing.assert_close(categorical_projection(masses, values, ATOMS), theirs)


def test_a_projection_passes_nan_on():
    assert categorical_projection(tensor([1.0]), tensor([torch.nan]), ATOMS).isnan().any()


def test_q_lambda_across_a_time_out_and_a_termination():
    """Steps 0 and 1 end in a time-out, step 2 is the reset, and step 4 terminates."""
    rewards, best = tensor([1.0, 2, 0, 3, 4]), tensor([9.0, 10, 20, 30, 40, 50])
    valid, continues = tensor([1, 1, 0, 1, 1]).bool(), tensor([1, 1, 1, 1, 0]).bool()
    second = 2 + 0.5 * 20
    wanted = [1 + 0.5 * (0.75 * 10 + 0.25 * second), second, 0, 3 + 0.5 * (0.75 * 40 + 0.25 * 4), 4]
    assert q_lambda(rewards, best, valid, continues, 0.5, 0.25).tolist() == pytest.approx(wanted)
