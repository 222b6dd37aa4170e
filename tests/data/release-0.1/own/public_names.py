"""Uses each public name of release 0.1 that the other programs here leave out. It takes a PPO run."""

import sys

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

import rl
from rl.accel.optimizer import Optimizer
from rl.agents.on_policy import StochasticPolicy
from rl.core import checks
from rl.core.agent import Accelerate, Agent, Buffer, Needs, Policy, Progress
from rl.core.rows import (
    Tensors,
    Transitions,
    fresh_starts,
    mean_metrics,
    real_steps,
    refuse_non_finite,
    stacked,
    valid_transitions,
)
from rl.core.spec import EnvSpec
from rl.envs.batched import TorchEnv, TorchSimulator
from rl.envs.dilemmas import cleanup, harvest
from rl.envs.wrappers import WithActionMask
from rl.nets import CNN, MLP
from rl.nets.encoder import Encoder
from rl.nets.target import Target
from rl.ops import losses, returns
from rl.vec import SubEnvError, make_vec

policy, env = rl.load_policy(sys.argv[1], "best"), gymnasium.make("Pendulum-v1")
policy.reset()
assert (policy.observation_space, policy.action_space) == (env.observation_space, env.action_space)
assert policy.env_steps > 0
assert policy(env.reset(seed=0)[0]) in env.action_space

with make_vec("CartPole-v1", 2, "sync", autoreset_mode=AutoresetMode.SAME_STEP) as envs:
    observations, _ = envs.reset(seed=3)
    assert np.array_equal(observations[1], gymnasium.make("CartPole-v1").reset(seed=4)[0])
    envs.step_async(np.array([0, 1]))
    assert envs.step_wait()[1].tolist() == [1, 1]
    envs.set_attr("gravity", [1.0, 2.0])
    assert (envs.get_attr("gravity"), envs.restarts, len(envs.envs)) == ((1.0, 2.0), 0, 2)
try:
    make_vec([lambda: 1 / 0])
    raise AssertionError
except SubEnvError as error:
    assert error.index == 0

assert WithActionMask(gymnasium.make("Taxi-v4")).reset(seed=0)[0].keys() == {"action_mask", "observation"}
assert [len(make(num_agents=2, max_episode_steps=5).reset(seed=0)[0]) for make in (harvest, cleanup)] == [
    2,
    2,
]
assert TorchEnv.num_uniforms == 0 and TorchSimulator().close() is None

spec = EnvSpec(env.observation_space, env.action_space, 2, 1)
assert (list(spec.observation_fields), spec.num_envs, spec.num_agents) == (["observation"], 2, 1)
no, yes = torch.tensor([[False]]), torch.tensor([[True]])
rows: Tensors = stacked(
    [
        {"first": first, "terminated": no, "truncated": cut, "rewards": torch.ones(1, 1)}
        for first, cut in ((yes, no), (no, yes), (yes, no))
    ]
)
refuse_non_finite(rows, 0)
assert valid_transitions(rows).flatten().tolist() == real_steps(rows).flatten().tolist() == [True, False]
assert fresh_starts(rows).flatten().tolist() == [True, False, True]
assert mean_metrics([{"a": torch.tensor(1.0)}, {"a": torch.tensor(3.0)}])["a"] == 2
observations, actions, rewards, discounts, next_observations, weights = Transitions({}, 1, 2, 3, {}, 4)
assert Needs(False, 1, 0.5, 32, 3, 0.9).n_step == Progress(3, 0.0, 0.1).new_steps == checks.whole("n", 3.0)
assert Accelerate and Buffer and issubclass(StochasticPolicy, Policy) and not Agent.trains_teams

valid = torch.tensor([1.0, 1, 0])
assert losses.shares(valid).tolist() == [0.5, 0.5, 0]
assert losses.standardized(torch.tensor([1.0, 3, 9]), valid)[:2].sum() == 0
assert losses.huber(torch.tensor(3.0)) == 2.5
assert returns.advantages(torch.ones(2), torch.zeros(3), valid[:2] > 0, valid[:2] > 0, 0.5, 1)[0] == 1.5

stochastic = StochasticPolicy("mine", spec, MLP, normalize_observations=False, log_std_init=0)
features = stochastic.encoder({"observation": torch.zeros(4, 1, 3)})
log_probs, entropies = stochastic.judged(features, torch.zeros(4, 1, 1))
assert abs(log_probs[0, 0] + 0.918939) < 1e-5 and abs(entropies[0, 0] - 1.418939) < 1e-5
assert Encoder(spec, True).size == 3 and CNN

net = MLP(3, 1, copies=2, hidden=[])
target, before = Target(net), net(torch.zeros(1, 3)).detach()
optimizer = Optimizer(net.parameters(), 0.5, "linear", None, "adam", 1e-8)
optimizer.learning_rate.set(0.5)
assert abs(optimizer.minimize(net(torch.zeros(1, 3)).sum()) - 2**0.5) < 1e-6
target.follow(0.5)
torch.testing.assert_close(target(torch.zeros(1, 3)), before - 0.125)
