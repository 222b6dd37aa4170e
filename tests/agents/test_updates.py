"""Single updates, on networks small enough to work out by hand."""

import math
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import tensor

from rl.agents.a2c import A2C
from rl.agents.dqn import DQN
from rl.agents.ppo import PPO
from rl.agents.sac import SAC
from rl.agents.td3 import TD3
from rl.buffers.prioritized import PrioritizedBuffer
from rl.core.rows import Transitions, valid_transitions
from rl.core.spec import EnvSpec
from rl.nets import MLP
from tests.probes import UNIT, Clock, Sampler
from tests.rollouts import AGENTS, OFF_POLICY, ON_POLICY, Trial, action_space_for

LINEAR = partial(MLP, hidden=[])
TWO_ACTIONS, ONE_TORQUE = EnvSpec(UNIT, spaces.Discrete(2)), EnvSpec(UNIT, UNIT)


def fill(net, weights, biases=0.0):
    weight, bias = net.parameters()
    weight.data.copy_(tensor(weights).view_as(weight))
    bias.data.copy_(tensor(biases))


def near(value):
    return pytest.approx(value, rel=1e-4, abs=1e-6)


def on_policy_metrics(kind, **settings):
    """The policy picks action 1 with 0.75 and the critic says 1. The third sample is masked."""
    agent = kind(TWO_ACTIONS, LINEAR, normalize_advantages=False, **settings)
    fill(agent.policy.actor, [0, math.log(3)])
    fill(agent.critic, [1.0])
    batch = {
        "features": torch.ones(3, 1),
        "actions": tensor([[1], [0], [0]]),
        "log_probs": tensor([0.5, 0.5, 0.5]).log(),
        "advantages": tensor([2.0, 1, 9]),
        "returns": tensor([3.0, 0, 9]),
        "valid": tensor([1.0, 1, 0]),
    }
    return {name: value.item() for name, value in agent.update(batch).items()}


def test_ppo_losses():
    metrics = on_policy_metrics(PPO)
    assert metrics["policy_loss"] == near(-(1.2 * 2 + 0.5 * 1) / 2)  # Ratios 1.5, clipped, and 0.5.
    assert metrics["value_loss"] == near((4 + 1) / 2)
    assert metrics["entropy"] == near(0.562335)
    assert metrics["kl"] == near(-math.log(0.75) / 2)
    assert metrics["clip_fraction"] == 1
    # Only the second sample moves the logits, by 0.1875 each; the critic's gradient is -0.5.
    assert metrics["grad_norm"] == near(math.sqrt(4 * 0.1875**2 + 2 * 0.5**2))


def test_a2c_losses():
    metrics = on_policy_metrics(A2C)
    assert metrics["policy_loss"] == near(-(2 * math.log(0.75) + 0.5 * math.log(0.25)) / 2)
    assert metrics["value_loss"] == near(2.5)


def transition(action):
    """From observation 1 to observation 2, with reward 1, discount 0.5 and importance weight 0.5."""
    observations = [{"observation": tensor([[[x]]])} for x in (1.0, 2.0)]
    half = tensor([[0.5]])
    return Transitions(observations[0], tensor([[[action]]]), 2 * half, half, observations[1], half)


@pytest.mark.parametrize(("double", "td_error"), [(False, 1 + 0.5 * 10 - 2), (True, 1 + 0.5 * 6 - 2)])
def test_dqn_losses(double, td_error):
    agent = DQN(TWO_ACTIONS, LINEAR, double=double)
    fill(agent.policy.q, [1.0, 2])
    fill(agent.target.net, [5.0, 3])
    errors, metrics = agent.update(transition(1))
    assert errors.item() == near(td_error)
    assert metrics["critic_loss"].item() == near(0.5 * (td_error - 0.5))


def test_dqn_with_squared_errors():
    agent = DQN(TWO_ACTIONS, LINEAR, loss="mse")
    fill(agent.policy.q, [1.0, 2])
    fill(agent.target.net, [5.0, 3])
    assert agent.update(transition(1))[1]["critic_loss"].item() == near(0.5 * 4**2)


def test_the_dueling_head():
    q = DQN(TWO_ACTIONS, LINEAR, dueling=True).policy.q
    fill(q, [10.0, 1, 3])
    assert q(torch.ones(1, 1)).tolist() == [[9, 11]]


def twin_critics(agent):
    """Q1 = s + a and Q2 = 2 s - a; their targets are twice that."""
    fill(agent.critics, [1.0, 1, 2, -1])
    fill(agent.target_critics.net, [2.0, 2, 4, -2])


def test_td3_losses_and_targets():
    agent = TD3(ONE_TORQUE, LINEAR, learning_rate=1e-9, tau=0.25)
    twin_critics(agent)
    fill(agent.policy.actor, [math.atanh(0.3)])
    fill(agent.target_actor.net, [math.atanh(0.1) / 2])
    # The noise, 0.2 * 10, is clipped to 0.5. So a' = 0.6 and the target is 1 + 0.5 * min(5.2, 6.8).
    errors, metrics = agent.update(transition(0.25), tensor([[[10.0]]]), False)
    assert errors.item() == near((2.35 + 1.85) / 2)
    assert metrics["critic_loss"].item() == near(0.5 * (2.35**2 + 1.85**2))
    assert "actor_loss" not in metrics
    _, metrics = agent.update(transition(0.25), tensor([[[10.0]]]), True)
    assert metrics["actor_loss"].item() == near(-1.3)
    assert agent.target_critics.net.weights[0].flatten().tolist() == near([1.75, 1.75, 3.5, -1.75])


@pytest.mark.parametrize(("target_entropy", "direction"), [(-1.0, -1), (2.0, 1)])
def test_sac_losses_and_temperature(target_entropy, direction):
    agent = SAC(ONE_TORQUE, LINEAR, temperature=0.5, learning_rate=1e-6, target_entropy=target_entropy)
    twin_critics(agent)
    fill(agent.policy.actor, [0.0, 0])
    errors, metrics = agent.update(transition(0.25), torch.zeros(2, 1, 1, 1))
    log_prob = -0.918939  # A standard normal's at 0, where tanh has slope 1.
    target = 1 + 0.5 * (4 - 0.5 * log_prob)
    assert errors.item() == near(target - 1.5)
    assert metrics["critic_loss"].item() == near(0.25 * ((target - 1.25) ** 2 + (target - 1.75) ** 2))
    assert metrics["actor_loss"].item() == near(0.5 * log_prob - 1)
    assert (agent.log_temperature - tensor(0.5).log()).sign() == direction


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("junk", [1e6, math.nan])
def test_junk_in_masked_rows_changes_no_weight(name, junk):
    weights = []
    for spoil in (False, True):
        env = partial(Sampler, "unit", action_space_for(name))
        trial = Trial(
            AGENTS[name], env, normalize_observations=True, **({} if name in ON_POLICY else {"n_step": 3})
        )
        rows = trial.collector.collect().rows
        masked = torch.cat([~valid_transitions(rows), torch.ones_like(rows["first"][:1])])
        assert masked[:-1].any() and rows["terminated"].any()
        if spoil:
            rows["actions"][masked] = junk if rows["actions"].is_floating_point() else 99
            rows["rewards"][rows["first"]] = junk
            if name in ON_POLICY:
                rows["log_probs"][masked] = junk
            # Replay multiplies a terminal observation's value by 0. Real ones are checked to be finite.
            rows["observation"][rows["terminated"]] = junk if name in ON_POLICY else 1e6
        trial.learn(rows)
        weights.append(dict(trial.agent.named_parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_time_out_bootstraps_from_the_true_last_observation():
    settings = {"gamma": 0.5, "gae_lambda": 1.0, "normalize_observations": False, "normalize_rewards": False}
    trial = Trial(AGENTS["ppo"], partial(Clock, 2, "truncated"), net=LINEAR, **settings)
    fill(trial.agent.critic, [100.0])  # V = 100 * time, so 200 at the end and 0 after the reset.
    batch, _ = trial.agent.advantages(trial.collector.collect().rows, trial.agent.policy, trial.agent.critic)
    assert batch["returns"].view(8, 4)[:5, 0].tolist() == [51.5, 101, 0, 51.5, 101]


def test_kl_early_stop_and_schedules():
    schedules = {"learning_rate_schedule": "linear", "clip_range_schedule": "linear"}
    for target_kl, stops in ((None, False), (1e-6, True)):
        trial = Trial(AGENTS["ppo"], Sampler, epochs=10, learning_rate=0.01, target_kl=target_kl, **schedules)
        metrics = trial.learn(trial.collector.collect().rows, before=0.75)
        assert (metrics["updates"] < 20) == stops
        assert [metrics["learning_rate"].item(), metrics["clip_range"].item()] == near([0.0025, 0.05])


@pytest.mark.parametrize("name", OFF_POLICY)
def test_replay_agents_write_priorities_and_count_updates_by_env_steps(name):
    env = partial(Sampler, "unit", action_space_for(name))
    trial = Trial(AGENTS[name], env, PrioritizedBuffer, learning_starts=40, replay_ratio=0.3)
    trial.run(5)
    assert trial.agent.replay.updates == int((trial.buffer.steps_added - 40) * 0.3)
    assert len(trial.buffer.trees.leaves().unique()) > 50
