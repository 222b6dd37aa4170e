"""PPO's adaptive rate, and the other keys of the preset for legged robots."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor
from torch.distributions import Categorical, Normal, kl_divergence

import rl
from rl.agents.on_policy import StochasticPolicy
from rl.agents.ppo import PPO
from rl.core.errors import ConfigError
from rl.nets.actions import NEVER, GaussianHead, stochastic_head
from rl.nets.preprocessor import forward_in_chunks
from rl.ops.schedules import AdaptiveRate
from tests.agents.test_updates import LINEAR, ONE_TORQUE, TWO_ACTIONS, fill, near, on_policy_metrics
from tests.commands import SMALL, curve, refusal, resume, rows, slow, summary, team_probe, train
from tests.probes import Clock, Sampler
from tests.rollouts import AGENTS, RECURRENT, Trial

ADAPTIVE = "agent.learning_rate_schedule=adaptive"


@pytest.mark.parametrize(
    ("before", "kl", "after"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.0051, 3e-3),
        (3e-3, 0.0049, 4.5e-3),
        (3e-3, 0.0, 3e-3),
        (3e-3, 1e-13, 3e-3),
        (3e-3, math.nan, 3e-3),
        (9e-3, 0.001, 1e-2),
        (1.2e-5, 1.0, 1e-5),
    ],
)
def test_the_rule(before, kl, after):
    rate = AdaptiveRate(before)
    rate.follow(tensor(kl), 0.01)
    assert rate.value.item() == pytest.approx(after, rel=1e-6)


def test_each_heads_kl_is_torchs():
    torch.manual_seed(0)
    parts = spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
    old, new = (stochastic_head("ppo", spaces.Tuple(parts), log_std) for log_std in (0.3, -0.2))
    before, now = torch.randn(2, 5, 11)
    before[:, 10] = now[:, 10] = NEVER  # A masked choice.
    wanted = kl_divergence(Normal(before[:, 6:8], math.exp(0.3)), Normal(now[:, 6:8], math.exp(-0.2))).sum(-1)
    for choices in (slice(0, 2), slice(3, 6), slice(8, 10)):
        wanted += kl_divergence(Categorical(logits=before[:, choices]), Categorical(logits=now[:, choices]))
    torch.testing.assert_close(new.kl(old.distribution(before), now), wanted)
    assert new.kl(new.distribution(now), now * (1 + 1e-7) + 1e-7).max() < 1e-11


@pytest.mark.parametrize(("desired", "rate"), [(0.05, 2e-3), (0.2, 3e-3), (0.3, 4.5e-3)])
def test_the_rate_follows_the_valid_samples_kl_before_the_step(desired, rate):
    settings = {"learning_rate": 3e-3, "learning_rate_schedule": "adaptive", "desired_kl": desired}
    agent = PPO(ONE_TORQUE, LINEAR, normalize_advantages=False, **settings)
    agent.optimizer.choose(torch.optim.Adamax, {})  # Its first step is as long as the rate.
    fill(agent.policy.actor, [0.5])
    fill(agent.critic, [1.0])
    batch = {name: torch.ones(2) for name in ("advantages", "returns", "log_probs")}
    batch |= {"features": torch.ones(2, 1), "actions": torch.ones(2, 1), "valid": tensor([1.0, 0])}
    metrics = agent.update(batch | {"distribution": tensor([[0.0, 0], [9, 0]])})
    assert metrics["kl"].item() == near(0.5**2 / 2)
    assert agent.policy.actor.weights[0].item() == pytest.approx(0.5 + rate, abs=1e-6)


@pytest.mark.parametrize("make", [AGENTS["ppo"], RECURRENT], ids=["plain", "memory"])
def test_a_round_replays_the_rule_from_a_kl_of_zero(make):
    settings = {"learning_rate_schedule": "adaptive", "desired_kl": 1e-4, "normalize_observations": False}
    trial, kls = Trial(make, Clock, **settings | {"epochs": 6}), []
    update = trial.agent.update
    vars(trial.agent)["update"] = lambda batch: kls.append((got := update(batch))["kl"].item()) or got
    logged, rate = trial.run(2)["learning_rate"].item(), 3e-4
    assert kls[0] < 1e-10 and kls[12] < 1e-10
    for kl in kls[1:12] + kls[13:]:
        rate = rate / 1.5 if kl > 2e-4 else rate * 1.5 if kl < 5e-5 else rate
        rate = min(max(rate, 1e-5), 1e-2)
    assert logged == near(rate) and min(kls[1:12]) < 5e-5 and max(kls) > 2e-4


@pytest.mark.parametrize(
    "setup",
    [
        SMALL["ppo"],
        slow((*SMALL["ppo"], "compile=true", "agent.separate_grad_norms=true", "agent.value_clip_range=0.1")),
        slow((*SMALL["ppo"], "num_workers=1", "policy_lag=1", "+optimizer._target_=torch.optim.Adamax")),
        slow((*SMALL["mappo"], "agent.memory=4", "agent.sequence_length=4", "optimizer=sgd")),
        slow(
            (*SMALL["ippo"], *team_probe("Motley", actions="[discrete,box]"), "agent.share_parameters=false")
        ),
    ],
)
def test_a_resume_is_exact_also_after_an_assignment(setup):
    sets = ["+callbacks.sets._target_=tests.agents.test_legged_recipe.SetsRate"]
    settings = (*setup, ADAPTIVE, *sets, "eval.max_steps=2", "log.every=1")
    train("whole", *settings, "total_steps=400")
    train("cut", *settings, "total_steps=200")
    assert resume("cut", "total_steps=400")["exact"]
    assert summary("cut")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert len({row["learn/learning_rate"] for row in rows("whole", "learn/learning_rate")}) > 1


class SetsRate(rl.Callback):
    def on_round(self, run):
        if run.env_steps < 100:
            run.agent.learning_rate, run.agent.desired_kl = 2e-5, 0.02


def test_assignments_act_or_raise():
    agent, plain = (PPO(TWO_ACTIONS, LINEAR, learning_rate_schedule=s) for s in ("adaptive", "linear"))
    agent.declare_keys({})
    plain.declare_keys({})
    for _ in range(2):
        agent.optimizer.learning_rate.follow(tensor(1.0), 0.01)
        agent.learning_rate = 2e-3
        assert agent.optimizer.learning_rate.value.item() == near(2e-3)
    for key, value in (("learning_rate", 0.0), ("learning_rate_schedule", "linear"), ("desired_kl", None)):
        with pytest.raises(ConfigError, match=f"agent.{key} "):
            setattr(agent, key, value)
    for key, value in (("learning_rate_schedule", "adaptive"), ("desired_kl", 0.02)):
        with pytest.raises(ConfigError, match=f"agent.{key} "):
            setattr(plain, key, value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("agent.desired_kl=0.01",), "has no effect without agent.learning_rate_schedule=adaptive"),
        (("agent=sac", ADAPTIVE), "only the learning rate of PPO"),
        slow((ADAPTIVE[:-1],), "Did you mean adaptive?"),
        slow(("agent=a2c", ADAPTIVE), "only the learning rate of PPO"),
        slow(("agent=pqn", "env=cartpole", ADAPTIVE), "only the learning rate of PPO"),
        slow(("agent.clip_range_schedule=adaptive",), "only the learning rate of PPO"),
        slow((ADAPTIVE, "agent.learning_rate=0.1"), "stays from 1e-05 to 0.01"),
        slow(("tuned=legged/ppo", "agent.minibatch_size=32"), "unless agent.num_minibatches=null"),
        slow(("tuned=legged/ppo", "agent.num_minibatches=99"), "num_minibatches is 99"),
        slow(("agent.separate_grad_norms=true", "agent.max_grad_norm=null"), "has no effect"),
    ],
)
def test_refusals(overrides, message):
    assert message in refusal(train, "run", *overrides)


def test_a_distribution_of_ones_own_is_not_given_the_inherited_kl():
    class Wider(GaussianHead):
        def log_prob_and_entropy(self, means, actions):
            return super().log_prob_and_entropy(2 * means, actions)

    class Tempered(StochasticPolicy):
        def log_prob_and_entropy(self, features, actions, batch=None):
            return self.head.log_prob_and_entropy(self.actor(features) / 2, actions)

    for kind in (Wider, Tempered):
        trial = Trial(AGENTS["ppo"], Sampler, learning_rate_schedule="adaptive")
        (trial.agent.policy.head if kind is Wider else trial.agent.policy).__class__ = kind
        with pytest.raises(ConfigError, match=f"exact KL, which {kind.__name__}"):
            trial.run(1)


def test_an_update_of_ones_own_cannot_leave_the_rate_as_it_is():
    trial = Trial(AGENTS["ppo"], Clock, learning_rate_schedule="adaptive")
    agent = trial.agent
    vars(agent)["update"] = lambda batch: {"grad_norm": agent.optimizer.minimize(agent.loss(batch)[0])}
    with pytest.raises(ConfigError, match="which your agent does not call"):
        trial.run(1)


@pytest.mark.parametrize(("envs", "most"), [(1000, 4000), (5000, 5000), (100, 2500)])
def test_a_large_round_goes_through_a_network_in_chunks(envs, most):
    rows, sizes = torch.arange(25.0 * envs * 2).view(25, envs, 1, 2), []
    outputs = forward_in_chunks(lambda x: sizes.append(x.shape[:-1].numel()) or x.sum(-1), [rows, rows])
    assert outputs.equal(2 * rows.sum(-1)) and max(sizes) == most


def seen_by_the_loss(agent, **fields):
    """The one minibatch that `learn_epochs` makes of four samples, in their order, and the metrics."""
    batch = {"features": torch.ones(4, 1), "actions": torch.zeros(4, 1, dtype=torch.long)}
    batch |= {"log_probs": torch.zeros(4), "valid": tensor([1.0, 1, 1, 0]), "place": torch.arange(4)}
    seen, loss = {}, agent.loss
    vars(agent)["loss"] = lambda batch: seen.update(batch) or loss(batch)
    metrics, _ = agent.learn_epochs(batch | {name: tensor(field) for name, field in fields.items()})
    return {name: field[seen["place"].argsort()] for name, field in seen.items()}, metrics


def test_the_clipped_value_loss_and_advantages_normalised_by_rollout():
    settings = {"epochs": 1, "num_minibatches": 1, "advantage_statistics": "rollout"}
    agent = PPO(TWO_ACTIONS, LINEAR, value_clip_range=0.2, **settings)
    fill(agent.critic, [1.0])
    # V is 1. V_old is 0, 0 and 0.9, so the clipped V is 0.2, 0.2 and 1.
    batch, metrics = seen_by_the_loss(agent, returns=[3.0, -1, 2, 0], advantages=[3.0, -1, 1.1, 0])
    assert metrics["value_loss"].item() == near((2.8**2 + 2**2 + 1) / 3)
    wanted = np.array([3, -1, 1.1])
    assert batch["advantages"].tolist() == near([*(wanted - wanted.mean()) / wanted.std(ddof=1), 0])


def test_old_values_are_in_the_units_of_a_normalised_critic():
    trial = Trial(AGENTS["ppo"], Clock, value_clip_range=0.2, normalize_values=True, normalize_rewards=False)
    moments, errors, loss = trial.agent.critic.moments, [], trial.agent.loss

    def checking(batch):  # At the first round the moments were 0 and 1, so outputs were plain values.
        wanted = (trial.agent.critic(batch) - moments.mean) * moments.scale()
        errors.append(((batch["values"] - wanted) * batch["valid"]).abs().max().item())
        return loss(batch)

    vars(trial.agent)["loss"] = checking
    trial.run(1)
    assert errors[0] < 1e-5 and abs(moments.scale() - 1) > 0.05


@pytest.mark.parametrize("apart", [False, True])
def test_gradients_are_clipped_together_or_apart(apart):
    def with_sgd(*arguments, **settings):
        made.append(agent := PPO(*arguments, learning_rate=1.0, separate_grad_norms=apart, **settings))
        agent.optimizer.choose(torch.optim.SGD, {})
        return agent

    made = []
    on_policy_metrics(with_sgd, max_grad_norm=0.4)
    # The actor has four gradients of 0.1875, with a norm of 0.375. The critic has two of 0.5.
    actor, critic = (1, 0.4 / 0.5**0.5) if apart else [0.4 / (0.375**2 + 0.5) ** 0.5] * 2
    assert made[0].policy.actor.biases[0][0].item() == near(0.1875 * actor)
    assert made[0].critic.net.biases[0].item() == near(0.5 * critic)


def test_the_preset_makes_twenty_updates_with_any_number_of_envs():
    train("run", "env=cartpole", "tuned=legged/ppo", "net.hidden=[8]", "vec.num_envs=3", "total_steps=60")
    assert curve("run")[0]["learn/updates"] == 20
