"""What a user asks of an agent, its networks and its buffer happens, or the run stops."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rl
from rl.agents.dqn import DQN
from rl.agents.td3 import TD3
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.nets import MLP
from rl.nets.factory import NetFactory, refuse_mixed_rows
from rl.nets.modes import TrainingMode
from rl.ops.distributional import widened_atoms
from rl.runs.checkpoints import Checkpoints
from rl.state.module_trees import ModuleReader
from rl.state.random_streams import global_streams
from tests.agents.test_changing_keys import fit, same
from tests.commands import SMALL, rows, slow, team_probe
from tests.probes import UNIT


def first(run):
    return Checkpoints(run.folder).load(0)["agent"]


def last(run):
    return Checkpoints(run.folder).load()["agent"]


class Around(nn.Module):
    def __init__(self, inputs, outputs, middle=nn.Identity, zero_head=False):
        super().__init__()
        self.body, self.middle, self.head = nn.Linear(inputs, 8), middle(), nn.Linear(8, outputs)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, x):
        x = self.middle(self.body(x))
        return self.head(x[0] if isinstance(x, tuple) else x)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


MIXING = {
    "lstm": partial(nn.LSTM, 8, 8),
    "gru": partial(nn.GRU, 8, 8),
    "attention": partial(nn.TransformerEncoderLayer, 8, 2, 8),
    "softmax": partial(nn.Softmax, 0),
    "mean": partial(Applies, lambda x: x - x.mean(0)),
    "whole norm": partial(Applies, lambda x: x / x.norm()),
    "reshape": partial(Applies, lambda x: x.T.reshape(x.shape)),
}
APART = {
    "batch norm": partial(nn.BatchNorm1d, 8),
    "dropout": partial(nn.Dropout, 0.5),
    "always noisy": partial(Applies, lambda x: x + torch.randn_like(x) + np.random.rand()),
    "softmax": partial(nn.Softmax, -1),
    "attention within a row": partial(
        Applies, lambda x: (x.unsqueeze(-1) * x.unsqueeze(-2)).softmax(-1)[:, 0]
    ),
}


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize("middle", MIXING)
def test_a_critic_that_mixes_rows_is_refused(middle, zero_head):
    critic = NetFactory(partial(Around, middle=MIXING[middle], zero_head=zero_head), key="critic_net")
    with pytest.raises(ConfigError, match=r"critic_net .* mixes the rows"):
        refuse_mixed_rows(TD3(EnvSpec(UNIT, UNIT), MLP, critic_net=critic))


@pytest.mark.parametrize("middle", APART)
def test_the_trial_lets_other_networks_pass_and_leaves_no_trace(middle):
    agent = TD3(EnvSpec(UNIT, UNIT), NetFactory(partial(Around, middle=APART[middle], zero_head=True)))
    before = ModuleReader()([agent.state_dict(), global_streams()])
    refuse_mixed_rows(agent)
    assert ModuleReader()([agent.state_dict(), global_streams()]) == before and agent.policy.actor.training


def test_a_run_refuses_such_a_network():
    with pytest.raises(ConfigError, match="mixes the rows"):
        fit(*SMALL["ppo"], net=partial(Around, middle=MIXING["gru"]))


@pytest.mark.parametrize(
    ("agent", "overrides", "words"),
    [
        ("vdn", ("agent.td_lambda=0.5",), "agent.td_lambda=0.5 has no effect with agent.n_step=1"),
        ("ppo", ("buffer.capacity=500",), "buffer.capacity=500 has no effect"),
        ("td3", ("buffer=lap", "agent._target_=tests.agents.test_nothing_ignored.OwnLoss"), "takes_lap"),
        slow("ppo", ("agent.sequence_length=4",), "agent.sequence_length=4 has"),
        slow("ppo", ("agent.center_images=true",), "agent.center_images=True has"),
        slow("ppo", ("env=cartpole", "agent.log_std_init=-1"), "agent.log_std_init=-1 has"),
        slow("ppo", ("env=cartpole", "agent.action_masks=true"), "agent.action_masks=True has"),
        slow("ippo", ("agent.share_parameters=false", "agent.agent_id=true"), "agent.agent_id=True has"),
        slow("a2c", ("agent.optimizer=adam", "optimizer=sgd"), "agent.optimizer=adam has"),
        slow("dqn", ("agent.burn_in=1",), "agent.burn_in=1 has"),
        slow("dqn", ("agent.share_parameters=false",), "agent.share_parameters=False has"),
        slow("dqn", ("buffer=per", "buffer.alpha=0", "buffer.beta=1"), "buffer.beta=1 has"),
        slow("ddpg", ("agent.target_noise_clip=0.1",), "agent.target_noise_clip=0.1 has"),
        slow(
            "sac", ("agent.learn_temperature=false", "agent.target_entropy=1"), "agent.target_entropy=1 has"
        ),
        slow("td7", ("agent.assessed_episodes=0",), "agent.assess_from=300 has"),
        slow("dqn", ("buffer=lap", "agent.loss=mse"), "agent.loss=huber"),
        slow("dqn", ("buffer=lap", *team_probe("Shifts")), "no team"),
        slow("tqc", ("buffer=lap",), "TQC has a critic_loss of its own"),
        slow("rainbow", ("buffer=lap",), "Rainbow has a loss of its own"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(agent, overrides, words):
    with pytest.raises(ConfigError, match=words):
        fit(*SMALL[agent], *overrides, folder="run")
    assert not Path("run/checkpoints").exists()


class OwnLoss(TD3):
    def critic_loss(self, batch, noise):
        return super().critic_loss(batch, noise)


@pytest.mark.slow
def test_a_preset_may_leave_keys_idle():
    assert fit("env=cartpole_no_velocity", "agent=dqn", "agent.memory=0").summary["status"] == "finished"


def swallowing(inputs, outputs, **kwargs):
    return nn.Linear(inputs, outputs)


@pytest.mark.slow
def test_keys_that_unread_kwargs_swallow_are_refused():
    class Deaf(DQN):
        def __init__(self, spec, net, **kwargs):
            super().__init__(spec, net)

    with pytest.raises(ConfigError, match=r"agent\.\w+=.* Deaf never reads"):
        fit(*SMALL["dqn"], agent=Deaf)
    with pytest.raises(ConfigError, match=r"net\.widht=3 has no effect"):
        fit(*SMALL["ppo"], "+net.widht=3", net=swallowing)
    with pytest.raises(ConfigError, match=r"agent\.normalization=layer has no effect"):
        fit(*SMALL["pqn"], net=swallowing)


@pytest.mark.parametrize("agent", ["td3", slow("sac"), slow("dqn")])
def test_lap_has_its_floor_and_its_huber_loss(agent):
    class Looks(rl.Callback):
        def on_end(self, run):
            leaves = run.buffer.trees.leaves()
            assert leaves[leaves > 0].min() >= 1
            batch = run.buffer.sample()[0]
            assert (batch.weights == 1).all()
            losses = []
            for reward in (100.0, 101.0):
                own = batch._replace(rewards=torch.full_like(batch.rewards, reward))
                if agent == "dqn":
                    losses.append(run.agent.loss(own)[0].item())
                else:
                    noise = 0 * run.agent.noise(batch.actions)
                    losses.append(run.agent.critic_loss(own, noise)[0].item() / 2)  # Of two critics.
            assert losses[1] - losses[0] == pytest.approx(1, abs=1e-3)

    fit(*SMALL[agent], "buffer=lap", *["agent.loss=huber"] * (agent == "dqn"), callbacks=[Looks()])


def test_only_the_run_adds_rows_to_its_buffer():
    class Adds(rl.Callback):
        def on_round(self, run):
            run.buffer.add(run.buffer.rollout)

    with pytest.raises(ConfigError, match=r"buffer\.add"):
        fit(*SMALL["dqn"], callbacks=[Adds()])


class Scaled(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gain, self.offset, self.modes = 1.0, torch.zeros(()), []

    def forward(self, x):
        self.modes.append(self.training)
        return self.gain * super().forward(x) + self.offset


def test_a_target_follows_plain_attributes_and_a_callback_sets_modes():
    class Changes(rl.Callback):
        def on_round(self, run):
            q, stage = run.agent.policy.q, run.env_steps // 100
            assert any(q.modes) == (getattr(self, "stage", 0) != 1 and run.agent.replay.updates > 0)
            q.gain, q.offset, q.modes, self.stage = 2.0, torch.ones(()), [], stage
            q.train(stage != 1)
            run.agent.policy.eval()  # As before a look at its actions. It freezes nothing.

        def on_end(self, run):
            assert run.agent.target.net.gain == 2 and run.agent.target.net.offset == 1
            assert not run.agent.policy.q.training

    fit(*(o for o in SMALL["dqn"] if o[:4] != "net."), "total_steps=300", net=Scaled, callbacks=[Changes()])


class Pays(gym.Env):
    """`reward` at each of `length` steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, reward=30.0, length=1):
        self.reward, self.length = reward, length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps / self.length]), self.reward, self.steps == self.length, False, {}


RAINBOW = ("agent=rainbow", "buffer=uniform", "net.hidden=[16]", "vec.num_envs=4", "agent.learning_starts=16")
RAINBOW += ("agent.learning_rate=0.03", "agent.n_step=1", "agent.noise=0.01", "log.every=50")


@pytest.mark.parametrize(
    ("reward", "length", "steps", "more"),
    [
        (-30, 1, 300, ()),
        slow(8, 5, 3000, ("agent.target_period=1", "agent.tau=0.05")),
        slow(30, 1, 600, ("compile=true",)),
    ],
)
def test_rainbow_learns_returns_outside_its_atoms(reward, length, steps, more, caplog):
    env, schedule = partial(Pays, reward, length), "agent.learning_rate_schedule=linear"
    run = fit(*RAINBOW, "agent.gamma=1", schedule, f"total_steps={steps}", *more, env=env)
    row = rows(run.folder, "learn/q")[-1]
    assert row["learn/q"] == pytest.approx(reward * (length + 1) / 2, rel=0.1)
    assert row["learn/most_return"] - row["learn/least_return"] < 4 * abs(reward) * length
    assert "without compile" not in caplog.text


@settings(max_examples=30)
@given(st.floats(-200, 200), st.sampled_from([0.0, 0.9, 1.0]), st.integers(0, 99))
def test_atoms_widen_evenly_until_the_mean_fits_and_otherwise_keep_their_bits(reward, discount, seed):
    atoms = torch.linspace(-10, 10, 51)
    masses = torch.rand(4, 1, 51, generator=torch.Generator().manual_seed(seed)).softmax(-1)
    values = (reward + discount * atoms).expand_as(masses)
    means, wide = (masses * values).sum(-1), widened_atoms(atoms, masses, values)
    assert wide[0] <= min(means.min() + 0.01, -10) and wide[-1] >= max(means.max() - 0.01, 10)
    assert torch.allclose(wide.diff(), wide.diff().mean(), rtol=1e-3)
    assert means.abs().max() > 9.5 or torch.equal(wide, atoms)


def test_a_warm_start_keeps_widened_atoms_unless_this_command_has_others():
    old = fit(*RAINBOW, "total_steps=40", env=Pays, folder="old")
    again = (*RAINBOW, "init_from=old", "total_steps=1")
    atoms, noise, weight = "policy.q.atoms", "policy.q.net.extras.0.noise.weight", "policy.q.net.weights.0"
    assert last(old)[atoms][-1] > 30 and torch.equal(first(fit(*again, env=Pays))[atoms], last(old)[atoms])
    new = first(fit(*again, "agent.least_return=20", "agent.most_return=90", "agent.noise=0.25", env=Pays))
    assert torch.equal(new[atoms], torch.linspace(20, 90, 51)) and (new[noise] == 0.25).all()
    assert torch.equal(new["target.net.atoms"], new[atoms]) and torch.equal(new[weight], last(old)[weight])


@pytest.mark.slow
def test_a_warm_start_keeps_what_a_subclass_derives_from_its_keys_and_the_env():
    class Bonus(nn.Module):
        def __init__(self, weight, spec):
            super().__init__()
            self.register_buffer("weight", torch.tensor(weight))
            self.register_buffer("bound", torch.tensor(spec.observation_space.high[0]))
            self.register_buffer("drawn", torch.randn(()))
            self.plain = torch.tensor(weight)

    class Mine(TD3):
        def __init__(self, spec, weight=1.0, **keys):
            super().__init__(spec, **keys)
            self.bonus = Bonus(weight, spec)

    class Looks(rl.Callback):
        def on_start(self, run):
            assert run.agent.bonus.weight == run.agent.bonus.plain == 3 and run.agent.bonus.bound == 5

    def pendulum(bound):
        return gym.wrappers.RescaleObservation(gym.make("Pendulum-v1"), np.float32(-bound), np.float32(bound))

    own = [override for override in SMALL["td3"] if "max_episode" not in override]
    old = fit(*own, agent=Mine, env=partial(pendulum, 1), folder="old")
    keys = ("+agent.weight=3.0", "seed=1", "init_from=old")
    new = fit(*own, *keys, agent=Mine, env=partial(pendulum, 5), callbacks=[Looks()])
    assert first(new)["bonus.drawn"] == last(old)["bonus.drawn"]


def test_a_warm_start_takes_this_commands_deviation_and_refuses_another_activation(finished_run):
    again = (*SMALL["ppo"], f"init_from={finished_run}", "total_steps=1")
    assert (first(fit(*again, "agent.log_std_init=-3"))["policy.head.log_stds"] == -3).all()
    with pytest.raises(ConfigError, match=r"has net\.activation=\w+\. This command has another"):
        fit(*again, "net.activation=elu")


@pytest.mark.slow
def test_a_warm_start_may_change_dropout():
    fit(*SMALL["sac"], "+net.dropout=0.1", folder="old")
    one, other = (fit(*SMALL["sac"], f"+net.dropout={rate}", "init_from=old") for rate in (0.1, 0.5))
    assert not same(one, other)


def test_a_network_saved_inside_the_package_has_modes_too():
    agent = nn.Sequential(type("Mine", (nn.Module,), {"__module__": "rl.nets.mine"})())
    with TrainingMode(agent):
        assert agent[0].training
    assert not agent[0].training
