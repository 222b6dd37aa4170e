"""Agents on envs whose true values and best actions are known."""

from functools import partial

import pytest
import torch

from rl.agents.off_policy import action_values
from rl.buffers.prioritized import PrioritizedBuffer
from rl.nets import MLP
from rl.runs.saved_policy import SavedPolicy
from tests.commands import slow
from tests.probes import Clock, Guess, Sampler
from tests.rollouts import AGENTS, ON_POLICY, Trial, action_space_for


def learned_values(name, env, times, **settings):
    if name in ON_POLICY:
        settings |= {"normalize_rewards": False}
    elif name == "sac":
        settings |= {"temperature": 1e-6, "learn_temperature": False}
    env = partial(env, actions=action_space_for(name))
    trial = Trial(
        AGENTS[name], env, gamma=0.5, learning_rate=0.02, learning_rate_schedule="linear", **settings
    )
    trial.run(200 if name == "a2c" else 40)
    agent, step = trial.agent, {"observation": torch.tensor(times, dtype=torch.float32).view(-1, 1)}
    features = agent.policy.encoder(step)
    if name in ON_POLICY:
        return agent.critic.net(features)[:, 0].tolist()
    if "qn" in name:
        return agent.policy.q(features).amax(-1).tolist()
    return action_values(agent.critics, features, agent.policy.act(step, {}, None)[0])[0].tolist()


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("ending", ["terminated", "both"])
def test_a_termination_ends_the_return(name, ending):
    values = learned_values(name, partial(Clock, 3, ending), [0, 1, 2])
    assert values == pytest.approx([1.75, 1.5, 1], abs=0.08)


@pytest.mark.parametrize("name", AGENTS)
def test_an_env_that_only_truncates_is_worth_the_endless_sum(name):
    # Taking the time-out for a termination would give 1.33 or less.
    values = learned_values(name, partial(Clock, 2, "truncated", hidden=True), [0])
    assert values == pytest.approx([2], abs=0.08)


def test_n_step_prioritized_replay_finds_the_same_values():
    values = learned_values("dqn", partial(Clock, 3), [0, 1, 2], n_step=2, buffer=PrioritizedBuffer)
    assert values == pytest.approx([1.75, 1.5, 1], abs=0.08)


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        *(("ppo", a) for a in ("box", "discrete", "multi_discrete", "multi_binary")),
        *(slow("a2c", a) for a in ("box", "discrete", "multi_discrete", "multi_binary")),
        *(("dqn", "discrete"), slow("d3qn", "discrete"), ("sac", "box"), ("td3", "box"), slow("ddpg", "box")),
    ],
)
def test_the_best_action_is_found_in_the_envs_own_units(name, actions):
    settings = {"learning_rate": 0.01, "learning_rate_schedule": "linear"}
    if name in ON_POLICY:
        settings |= {"log_std_init": -1.0, "rollout_steps": 16, "normalize_advantages": True}
    elif "qn" not in name:
        settings |= {"temperature": 0.01} if name == "sac" else {"exploration_noise": 0.5}
        settings |= {"net": partial(MLP, hidden=[64], activation="relu"), "batch_size": 128}
    trial = Trial(AGENTS[name], partial(Guess, actions), **settings)
    trial.run(60 if name == "ppo" else 120)
    policy, env = SavedPolicy(trial.agent.policy, trial.spec, 0), Guess(actions)
    for side in (0, 1):
        assert env.action_space.contains(policy(side))
        assert env.miss(side, policy(side)) < 0.1


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("observations", ["dict", "tuple", "discrete", "multi_binary", "integers"])
def test_every_observation_space_trains(name, observations):
    trial = Trial(
        AGENTS[name], partial(Sampler, observations, action_space_for(name)), normalize_observations=True
    )
    assert all(value.isfinite() for value in trial.run(2).values())
    policy = SavedPolicy(trial.agent.policy, trial.spec, 0)
    assert policy.action_space.contains(policy(policy.observation_space.sample()))


@pytest.mark.parametrize("actions", ["scalar", "unbounded", "integers"])
def test_unusual_boxes_get_actions_that_they_contain(actions):
    trial = Trial(AGENTS["ppo"], partial(Sampler, "unit", actions))
    assert trial.run(2)["entropy"] > 0  # The env has asserted each action.
