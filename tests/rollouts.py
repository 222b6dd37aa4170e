"""Agents and rounds without the command line."""

from functools import partial

import torch

from rl.accel.ownership import refuse_unowned
from rl.agents.a2c import A2C
from rl.agents.crossq import CrossQ
from rl.agents.dqn import DQN
from rl.agents.droq import DroQ
from rl.agents.flashsac import FlashSAC
from rl.agents.ppo import PPO
from rl.agents.pqn import PQN
from rl.agents.qrdqn import QRDQN
from rl.agents.rainbow import Rainbow
from rl.agents.sac import SAC
from rl.agents.td3 import TD3
from rl.agents.td7 import TD7
from rl.agents.tqc import TQC
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.core.rows import real_steps
from rl.nets import MLP
from rl.runs.saved_policy import SavedPolicy
from rl.training.collector import Collector
from rl.vec.host import HostEnvs

CPU = torch.device("cpu")
SMALL_NET = partial(MLP, hidden=[32])
_REPLAY = {"rollout_steps": 8, "learning_starts": 0, "batch_size": 32}
_DQN = partial(DQN, target_period=5, replay_ratio=0.25, **_REPLAY)
_TD3 = partial(TD3, tau=0.2, replay_ratio=0.25, **_REPLAY)
ON_POLICY = {
    "ppo": partial(PPO, rollout_steps=8, minibatch_size=16, epochs=2),
    "a2c": partial(A2C, rollout_steps=8),
}
OFF_POLICY = {
    "dqn": _DQN,
    "d3qn": partial(_DQN, double=True, dueling=True),
    "td3": _TD3,
    "ddpg": partial(_TD3, critics=1, policy_delay=1, target_noise=0.0),
    "sac": partial(SAC, tau=0.2, replay_ratio=0.25, **_REPLAY),
}
AGENTS = ON_POLICY | OFF_POLICY
_SOFT = {"replay_ratio": 0.25, **_REPLAY}
RECENT = {
    "crossq": partial(CrossQ, **_SOFT),
    "tqc": partial(TQC, tau=0.2, quantiles=5, dropped=1, **_SOFT),
    "droq": partial(DroQ, tau=0.2, policy_delay=2, **_SOFT),
    "td7": partial(TD7, embedding=16, target_period=5, assessed_episodes=0, **_SOFT),
    "flashsac": partial(FlashSAC, tau=0.2, temperature=0.01, **_SOFT),
    "discrete_sac": partial(SAC, tau=0.2, **_SOFT),
    "qrdqn": partial(QRDQN, quantiles=5, target_period=5, **_SOFT),
    "rainbow": partial(
        Rainbow,
        atoms=21,
        least_return=-2,
        most_return=3,
        target_period=5,
        double=True,
        final_epsilon=0,
        exploration_fraction=0,
        **_SOFT,
    ),
    "pqn": partial(PQN, rollout_steps=8, minibatch_size=16),
}
CHOOSING = ("discrete_sac", "qrdqn", "rainbow", "pqn")
_GRU = {"memory": 8, "sequence_length": 4}
_MAPPO = partial(ON_POLICY["ppo"], agent_id=True, central_critic=True, normalize_values=True)
RECURRENT = partial(ON_POLICY["ppo"], **_GRU)
TEAMS = {
    "ippo": partial(ON_POLICY["ppo"], agent_id=True),
    "mappo": _MAPPO,
    "mappo-gru": partial(_MAPPO, **_GRU),
}


def action_space_for(name):
    return "discrete" if "qn" in name else "unit"


class Trial:
    def __init__(
        self, make_agent, make_env, buffer=UniformBuffer, wrap=None, net=SMALL_NET, num_envs=4, **settings
    ):
        envs, wrap = HostEnvs(make_env, CPU, "sync", num_envs), wrap or Accelerator()
        torch.manual_seed(0)
        self.spec, self.agent = envs.spec, make_agent(envs.spec, net, **settings)
        capacity = None if self.agent.needs.on_policy else 2000
        self.buffer = buffer(envs.spec, self.agent.needs, CPU, 0, capacity)
        self.collector = Collector(envs, CPU, 0)
        refuse_unowned(self.agent)
        self.agent.accelerate(wrap)
        self.collector.start(self.agent.policy, self.agent.needs.rollout_steps, wrap, None)

    def learn(self, rows, before=0.0, after=0.0):
        progress = Progress(int(real_steps(rows).sum()), before, after)
        self.buffer.add(rows, progress)
        return self.agent.learn(self.buffer, progress)

    def run(self, rounds):
        for done in range(rounds):
            metrics = self.learn(self.collector.collect().rows, done / rounds, (done + 1) / rounds)
        return metrics

    def last_rewards(self, env, steps):
        """Of six episodes of that length, played as a saved policy would."""
        policy, rewards = SavedPolicy(self.agent.policy, self.spec, 0), []
        for seed in range(6):
            policy.reset()
            step = env.reset(seed=seed)
            for _ in range(steps):
                step = env.step(policy(step[0]))
            rewards.append(step[1])
        return rewards
