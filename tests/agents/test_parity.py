"""One update beside Stable-Baselines3's, from the same weights and the same experience."""

from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rl.agents.a2c import A2C
from rl.agents.crossq import CrossQ
from rl.agents.dqn import DQN
from rl.agents.ppo import PPO
from rl.agents.qrdqn import QRDQN
from rl.agents.sac import SAC
from rl.agents.td3 import TD3
from rl.agents.tqc import TQC
from rl.core.rows import valid_transitions
from rl.nets import MLP
from rl.nets.layers import batch_norms
from tests.probes import Sampler
from tests.rollouts import Trial

BOX, CHOICES, WIDTHS = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), [8, 8]
close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-6)


def linears(*modules):
    return [layer for module in modules for layer in module.modules() if isinstance(layer, torch.nn.Linear)]


def pairs(mlp, layers, copy=None):
    """(our parameter, how to see theirs in it, their parameter). Our weights are their transposes."""
    own = (lambda x: x) if copy is None else (lambda x: x[copy])
    found = [(w, lambda x: own(x).T, layer.weight) for w, layer in zip(mlp.weights, layers, strict=True)]
    return found + [
        (b, lambda x: own(x).view(-1), layer.bias) for b, layer in zip(mlp.biases, layers, strict=True)
    ]


def twins(critics, theirs):
    return [pair for n, net in enumerate(theirs.q_networks) for pair in pairs(critics, linears(net), n)]


def handed_over(model, agent, matched):
    """Moves our weights first, so that targets differ from their sources and ratios from 1."""
    for parameter in agent.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    for ours, seen, theirs in matched:
        theirs.data.copy_(seen(ours.data))
    model.set_logger(Logger(None, []))


def assert_same_step(matched, optimizer, their_optimizer):
    """After one step, Adam's first moment is the clipped gradient, and RMSprop's 1% of its square."""
    sizes = [parameter.numel() for parameter in optimizer._trained]
    for ours, seen, theirs in matched:
        (place,) = (n for n, parameter in enumerate(optimizer._trained) if parameter is ours)
        state = their_optimizer.state[theirs]
        if "exp_avg" in state:
            gradient, wanted = optimizer.state_dict()["means"], state["exp_avg"] / 0.1
        else:
            gradient, wanted = (
                (optimizer.state_dict()["squares"] / 0.01).sqrt(),
                (state["square_avg"] / 0.01).sqrt(),
            )
        assert wanted.abs().max() > 1e-4
        close(seen(gradient.split(sizes)[place].view_as(ours)), wanted)
    assert_same_weights(matched)


def assert_same_weights(matched):
    for ours, seen, theirs in matched:
        close(seen(ours.data), theirs.data, atol=2e-5)


def assert_same_losses(metrics, model, **names):
    for ours, theirs in names.items():
        wanted = model.logger.name_to_value[f"train/{theirs.lstrip('-')}"] * (-1 if theirs[0] == "-" else 1)
        assert metrics[ours].item() == pytest.approx(wanted, rel=1e-4, abs=1e-6), ours


def as_their_rollout(rows, model, gamma, gae_lambda):
    """Their way: no row for an episode's last observation, and a time-out's bootstrap inside its reward."""
    rows = {name: field[:, 0, 0] for name, field in rows.items()}
    steps = valid_transitions(rows).nonzero()[:, 0].tolist()
    values = model.policy.predict_values(rows["observation"]).detach()[:, 0]
    buffer = RolloutBuffer(len(steps), BOX, model.action_space, "cpu", gae_lambda, gamma)
    timed_out, ended = rows["truncated"] & ~rows["terminated"], rows["truncated"] | rows["terminated"]
    assert timed_out.any() and rows["terminated"].any()
    for t in steps:
        reward = rows["rewards"][t + 1] + gamma * values[t + 1] * timed_out[t + 1]
        fields = (rows["observation"][t], rows["actions"][t], reward, rows["first"][t])
        buffer.add(*(np.array(field.numpy()[None]) for field in fields), values[t], rows["log_probs"][t])
    buffer.compute_returns_and_advantage(values[t + 1, None], ended[t + 1, None].numpy())
    return buffer


@pytest.mark.parametrize("actions", [BOX, CHOICES], ids=["box", "discrete"])
@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_on_policy_agents_from_a_rollout(name, actions):
    env, shared = partial(Sampler, BOX, actions), {"gamma": 0.9, "gae_lambda": 0.8, "learning_rate": 1e-3}
    plain = {
        "normalize_observations": False,
        "normalize_rewards": False,
        "entropy_coef": 0.1,
        "rollout_steps": 48,
    }
    make = partial(PPO, epochs=1, minibatch_size=48, clip_range=0.05) if name == "ppo" else A2C
    trial = Trial(make, env, net=partial(MLP, hidden=WIDTHS), num_envs=1, **plain, **shared)
    kind = partial(sb3.PPO, n_epochs=1, batch_size=64, clip_range=0.05) if name == "ppo" else sb3.A2C
    model = kind("MlpPolicy", env(), ent_coef=0.1, policy_kwargs={"net_arch": WIDTHS}, **shared)
    agent, theirs = trial.agent, model.policy
    matched = pairs(agent.policy.actor, linears(theirs.mlp_extractor.policy_net, theirs.action_net))
    matched += pairs(agent.critic.net, linears(theirs.mlp_extractor.value_net, theirs.value_net))
    if actions is BOX:
        matched.append((agent.policy.head.log_stds, lambda x: x, theirs.log_std))
    # PPO's ratios should differ from 1. A2C's must not: it would correct for that, and theirs would not.
    rows = trial.collector.collect().rows if name == "ppo" else None
    handed_over(model, agent, matched)
    rows = rows or trial.collector.collect().rows
    model.rollout_buffer = as_their_rollout(rows, model, 0.9, 0.8)
    model.train()
    metrics = trial.learn(rows)
    assert_same_step(matched, agent.optimizer, theirs.optimizer)
    own = {"policy_loss": "policy_loss"}
    if name == "ppo":
        own = {"policy_loss": "policy_gradient_loss", "kl": "approx_kl", "clip_fraction": "clip_fraction"}
        assert 0 < metrics["clip_fraction"] < 1
    assert_same_losses(metrics, model, value_loss="value_loss", entropy="-entropy_loss", **own)


def replayed(make, kind, actions, policy=None, **settings):
    """Both agents, and one batch that both will see."""
    env, net = partial(Sampler, BOX, actions), partial(MLP, hidden=WIDTHS, activation="relu")
    shared = {"gamma": 0.9, "learning_rate": 1e-3, "batch_size": 32}
    trial = Trial(make, env, net=net, rollout_steps=32, **shared)
    trial.learn(trial.collector.collect().rows)  # Before learning starts, so this only fills the buffer.
    batch, _ = trial.buffer.sample()
    dones = (batch.discounts == 0).float()
    assert 0 < dones.sum() < 32
    seen, then = (part["observation"][:, 0] for part in (batch.observations, batch.next_observations))
    model = kind(
        "MlpPolicy",
        env(),
        buffer_size=9,
        policy_kwargs={"net_arch": WIDTHS} | (policy or {}),
        **shared,
        **settings,
    )
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(
        seen, batch.actions[:, 0], then, dones, batch.rewards
    )
    return trial.agent, model, batch


def their_update(model):
    """Their noise comes from the global stream, which is left as it was before their draws."""
    torch.manual_seed(1)
    model.train(gradient_steps=1, batch_size=32)
    torch.manual_seed(1)


def test_dqn():
    agent, model, batch = replayed(partial(DQN, max_grad_norm=0.1), sb3.DQN, CHOICES, max_grad_norm=0.1)
    matched = pairs(agent.policy.q, linears(model.q_net))
    handed_over(model, agent, matched + pairs(agent.target.net, linears(model.q_net_target)))
    their_update(model)
    td_errors, metrics = agent.update(batch)
    assert td_errors.abs().min() < 1 < td_errors.abs().max()  # Both parts of the Huber loss.
    assert metrics["grad_norm"] > 0.1
    assert_same_losses(metrics, model, critic_loss="loss")
    assert_same_step(matched, agent.optimizer, model.policy.optimizer)


def test_td3():
    make = partial(TD3, tau=0.3, target_noise=0.5)
    agent, model, batch = replayed(make, sb3.TD3, BOX, tau=0.3, target_policy_noise=0.5, policy_delay=1)
    actor, critics = pairs(agent.policy.actor, linears(model.actor)), twins(agent.critics, model.critic)
    targets = pairs(agent.target_actor.net, linears(model.actor_target))
    targets += twins(agent.target_critics.net, model.critic_target)
    handed_over(model, agent, actor + critics + targets)
    their_update(model)
    _, metrics = agent.update(batch, torch.randn(32, 1, 2), True)
    assert_same_losses(metrics, model, critic_loss="critic_loss", actor_loss="actor_loss")
    assert_same_step(actor, agent.actor_optimizer, model.actor.optimizer)
    assert_same_step(critics, agent.critic_optimizer, model.critic.optimizer)
    assert_same_weights(targets)


def gaussian_actor(agent, model):
    mlp, theirs = agent.policy.actor, model.actor
    theirs.action_dist.epsilon = 0  # A deliberate difference, which moves some gradients by a percent.
    actor = [pair for pair in pairs(mlp, [*linears(theirs.latent_pi), theirs.mu]) if pair[0].shape[-1] != 4]
    for head, rows in ((theirs.mu, slice(2)), (theirs.log_std, slice(2, 4))):  # Ours are one layer.
        actor.append((mlp.weights[-1], lambda x, rows=rows: x.T[rows], head.weight))
        actor.append((mlp.biases[-1], lambda x, rows=rows: x[rows], head.bias))
    return actor, [(agent.log_temperature, lambda x: x.view(1), model.log_ent_coef)]


@pytest.mark.parametrize(("ours", "kind"), [(SAC, sb3.SAC), (TQC, sb3_contrib.TQC)])
def test_sac_and_tqc(ours, kind):
    agent, model, batch = replayed(partial(ours, tau=0.3), kind, BOX, tau=0.3)
    (actor, temperature), theirs = gaussian_actor(agent, model), model.actor
    critics, targets = (
        twins(agent.critics, model.critic),
        twins(agent.target_critics.net, model.critic_target),
    )
    handed_over(model, agent, actor + temperature + critics + targets)
    their_update(model)
    now, then = torch.randn(32, 1, 2), torch.randn(32, 1, 2)
    _, metrics = agent.update(batch, torch.stack([then, now]))
    assert_same_losses(
        metrics, model, critic_loss="critic_loss", actor_loss="actor_loss", temperature="ent_coef"
    )
    assert_same_step(actor, agent.actor_optimizer, theirs.optimizer)
    assert_same_step(temperature, agent.actor_optimizer, model.ent_coef_optimizer)
    assert_same_step(critics, agent.critic_optimizer, model.critic.optimizer)
    assert_same_weights(targets)


def test_qrdqn():
    agent, model, batch = replayed(
        partial(QRDQN, quantiles=5), sb3_contrib.QRDQN, CHOICES, {"n_quantiles": 5}
    )

    def matched(net, theirs):
        """Their outputs go by quantile and then by action, and ours the other way."""
        found = pairs(net.net, linears(theirs))
        return [
            (own, (lambda x, seen=seen: seen(x).unflatten(0, (3, 5)).transpose(0, 1).flatten(0, 1)), other)
            if len(other) == 15
            else (own, seen, other)
            for own, seen, other in found
        ]

    online = matched(agent.policy.q, model.quantile_net)
    handed_over(model, agent, online + matched(agent.target.net, model.quantile_net_target))
    their_update(model)
    assert_same_losses(agent.update(batch)[1], model, critic_loss="loss")
    assert_same_step(online, agent.optimizer, model.policy.optimizer)


@pytest.mark.parametrize("batches", [0, 200_000], ids=["warming up", "renormalising"])
def test_crossq(batches):
    agent, model, batch = replayed(CrossQ, sb3_contrib.CrossQ, BOX, policy_delay=1)
    (actor, temperature), critics = gaussian_actor(agent, model), twins(agent.critics, model.critic)
    nets = [(agent.policy.actor, model.actor, None)]
    for own, theirs, copy in nets + [
        (agent.critics, net, n) for n, net in enumerate(model.critic.q_networks)
    ]:
        norms = [module for module in theirs.modules() if hasattr(module, "ra_mean")]
        for layer, other in zip(batch_norms(own), norms, strict=True):
            seen = (lambda x: x) if copy is None else (lambda x, copy=copy: x[copy, 0])
            (actor if copy is None else critics).extend(
                [(layer.gain, seen, other.scale), (layer.bias, seen, other.bias)]
            )
            layer.batches.fill_(batches)
            other.steps.fill_(batches)
            other.ra_mean.copy_(seen(layer.running_mean))
            other.ra_var.copy_(seen(layer.running_var))
    handed_over(model, agent, actor + temperature + critics)
    their_update(model)
    _, metrics = agent.update(batch, torch.stack([torch.randn(32, 1, 2), torch.randn(32, 1, 2)]))
    for name in ("critic_loss", "actor_loss"):  # Their shift leaves out the epsilon, which is 0.001.
        wanted = model.logger.name_to_value[f"train/{name}"]
        assert metrics[name].item() == pytest.approx(wanted, rel=3e-2 if batches else 1e-4)
