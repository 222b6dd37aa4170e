"""What FlashSAC adds to SAC. test_recent.py has the tests that it shares with other agents."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

from rl.core.rows import Transitions
from rl.nets import UnitResidual
from rl.nets.layers import BatchNorm
from rl.nets.normalizers import ReturnScale
from rl.ops.distributions import repeated
from rl.runs.checkpoints import Checkpoints
from tests.agents.test_recent import InModes
from tests.commands import DATASETS, SMALL, train
from tests.probes import Sampler

NET = partial(UnitResidual, width=8, blocks=1)


def trial_of(**settings):
    return InModes("flashsac", partial(Sampler, "unit", "unit"), net=NET, **settings)


class Fixed(nn.Module):
    """Two critics that give these probabilities everywhere."""

    def __init__(self, *probabilities):
        super().__init__()
        self.logits = tensor(probabilities).log().view(2, 1, 1, -1)

    def forward(self, inputs):
        return self.logits.expand(-1, len(inputs), -1, -1)


def test_the_critics_loss_by_hand():
    agent = trial_of(atoms=3).agent
    agent.atoms.div_(5)
    agent.critics = Fixed([0.5, 0.25, 0.25], [0.1, 0.2, 0.7])
    agent.target_critics = Fixed([0.1, 0.1, 0.8], [0.2, 0.6, 0.2])  # The second has the lower mean.
    agent.return_scale.divisor.fill_(4)
    seen, actions = {"observation": torch.zeros(2, 1, 1)}, torch.zeros(2, 1, 1)
    agent.next_actions = lambda *_: (seen["observation"], actions, tensor([[0.2], [9.0]]))
    batch = Transitions(
        seen, actions, tensor([[2.0], [-1.0]]), tensor([[0.5], [0.0]]), seen, tensor([[1.0], [0.5]])
    )
    loss, metrics = agent.critic_loss(batch, None)
    # The atoms move to 0.1, 0.6 and 1.1 in the first sample. The second terminates, with -0.25.
    targets = [0, 0.2 * 0.9 + 0.6 * 0.4, 0.2 * 0.1 + 0.6 * 0.6 + 0.2], [0.25, 0.75, 0]
    logs = [math.log(0.5 * 0.1) / 2, math.log(0.25 * 0.2) / 2, math.log(0.25 * 0.7) / 2]
    first, second = (-sum(m * log for m, log in zip(each, logs, strict=True)) for each in targets)
    assert loss.item() == pytest.approx((first + 0.5 * second) / 2)
    assert metrics["q"].item() == pytest.approx(4 * (-0.25 + 0.6) / 2)
    assert metrics["td_errors"].flatten().tolist() == pytest.approx([4 * 0.425, 4 * 0.425])


def test_weights_keep_their_norms_while_they_learn():
    trial = trial_of(learning_rate=0.1)
    nets = trial.agent.critics, trial.agent.policy.actor
    before = [net.head.weight.clone() for net in nets]
    trial.run(3)
    for net, first in zip(nets, before, strict=True):
        assert (net.head.weight - first).abs().max() > 0.1
        wide, norm = net.blocks[0][:2]
        for lengths in net.head.weight.norm(dim=-2), wide.weight.norm(dim=-2), net.gain.norm(dim=-1) / 8**0.5:
            torch.testing.assert_close(lengths, torch.ones_like(lengths))
        assert (norm.gain.square() + norm.bias.square()).mean().item() == pytest.approx(1, abs=1e-5)


def test_each_network_sees_both_observations_in_one_batch_and_the_target_follows_every_update():
    trial = trial_of(learning_starts=1000, tau=1.0)
    trial.run(1)
    agent, (batch, _), passes = trial.agent, trial.buffer.sample(), []
    nets = {"actor": agent.policy.actor, "critics": agent.critics, "target": agent.target_critics.net}
    for name, net in nets.items():
        note = partial(
            lambda name, norm, given: passes.append((name, norm.training, given[0].shape[-2])), name
        )
        net.embedding[0].register_forward_pre_hook(note)
    with trial.mode:
        agent.update(batch, agent.noise(batch.actions), False)
        assert all(torch.equal(*pair) for pair in agent.target_critics.pairs())
        assert passes == [("actor", False, 32), ("target", True, 64), ("critics", True, 64)]
        agent.update(batch, agent.noise(batch.actions), True)
    assert passes[6:] == [("actor", True, 64), ("critics", False, 32)]


@pytest.mark.parametrize("copies", [None, 2])
def test_batch_norm_equals_torchs(copies):
    torch.manual_seed(0)
    ours, theirs = BatchNorm(3, copies), nn.BatchNorm1d(3, momentum=None)
    inputs = (5 + 2 * torch.randn(*[copies] * bool(copies), 7, 3)).requires_grad_()
    slopes, last = torch.randn(7, 3), (-1,) * bool(copies)
    with torch.no_grad():
        ours.gain.copy_(theirs.weight.normal_()), ours.bias.copy_(theirs.bias.normal_())
    for _ in "training", "evaluation":
        found = []
        for outputs, layer in (ours(inputs)[last], ours), (theirs(inputs[last]), theirs):
            of_inputs, *others = torch.autograd.grad(outputs, (inputs, *layer.parameters()), slopes)
            found.append([outputs, of_inputs, *(each.reshape(-1, 3)[-1] for each in others)])
        torch.testing.assert_close(*found)
        ours.eval(), theirs.eval()


def test_batch_norm_follows_an_offset_at_once_and_later_at_its_momentum():
    layer = BatchNorm(1, momentum=0.25)
    for offset, mean in zip([1000, 1000, 1003, 1005, 1010], [1000, 1000, 1001, 1002, 1004], strict=True):
        layer(torch.full((4, 1), float(offset)))
        assert layer.running_mean.item() == pytest.approx(mean)


def rows_of(rewards, first, terminated):
    fields = {
        "rewards": tensor(rewards).float(),
        "first": tensor(first) > 0,
        "terminated": tensor(terminated) > 0,
    }
    return {name: field.view(-1, 1, 1) for name, field in fields.items()}


@pytest.mark.parametrize(("terminated", "sums"), [(0, [4, 6, 7, 7.5]), (1, [4, 6, 4, 6])])
@pytest.mark.parametrize("most", [2, 100])
def test_the_sum_of_rewards_restarts_after_a_termination_only(terminated, sums, most):
    scale = ReturnScale((1, 1), 0.5, most)
    scale.observe(rows_of([0, 4, 4], [1, 0, 0], [0, 0, terminated]))
    scale.observe(rows_of([4, 99, 4, 4], [0, 1, 0, 0], [terminated, 0, 0, 0]))
    wanted = max(sums) / 2 if most == 2 else tensor(sums).double().std(correction=0).item()
    assert scale.divisor.item() == pytest.approx(wanted)


def test_rewards_keep_their_scale_until_one_is_paid():
    scale = ReturnScale((1, 1), 0.5, 5)
    scale.observe(rows_of([0, 0, 0], [1, 0, 0], [0, 0, 0]))
    assert scale.divisor == 1


def test_a_repeats_length_has_the_chance_of_its_inverse_square():
    generator = torch.Generator().manual_seed(0)
    noise = repeated(torch.randn(20_000, 1, 2, generator=generator), 3, generator)
    lengths = noise[:, 0].unique_consecutive(dim=0, return_counts=True)[1]
    assert (lengths.bincount() / len(lengths)).tolist() == pytest.approx(
        [0, 36 / 49, 9 / 49, 4 / 49], abs=0.01
    )


@given(st.integers(1, 9), st.integers(1, 9))
def test_repeated_noise_is_the_same_envs_own_draws_in_order(steps, longest):
    draws = torch.arange(steps * 6.0).view(steps, 3, 1, 2)
    noise = repeated(draws, longest, torch.Generator().manual_seed(steps))
    assert torch.equal(noise[0], draws[0]) and set(noise.diff(dim=0).flatten().tolist()) <= {0, 6}
    assert longest > 1 or torch.equal(noise, draws)


@pytest.mark.parametrize(("envs", "ratio"), [(1, 1), (8, 0.25)])
def test_by_default_it_makes_two_updates_for_a_step_of_all_envs(envs, ratio):
    assert trial_of(num_envs=envs, replay_ratio=None).agent.needs.updates_per_step == ratio


@pytest.mark.slow
def test_a_dataset_sets_the_scale_of_rewards():
    train(
        "run", *SMALL["flashsac"], f"dataset={DATASETS / 'pendulum'}", "dataset_share=0.5", "total_steps=16"
    )
    assert Checkpoints(Path("run")).load()["agent"]["return_scale.moments.count"] > 100
