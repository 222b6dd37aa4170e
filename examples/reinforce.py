"""An agent of your own: python train.py --config-dir examples agent=reinforce env=cartpole"""

import torch

from rl.accel.optimizer import Optimizer
from rl.agents.on_policy import StochasticPolicy
from rl.core.agent import Agent, Buffer, Needs, Progress
from rl.core.rows import Tensors, valid_transitions
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.ops import losses, returns


class Reinforce(Agent):
    policy: StochasticPolicy

    def __init__(
        self, spec: EnvSpec, net: Net, rollout_steps: int, learning_rate: float, gamma: float
    ) -> None:
        super().__init__()
        self.gamma = gamma
        self.needs = Needs(True, rollout_steps, updates_per_step=1 / (rollout_steps * spec.num_envs))
        self.policy = StochasticPolicy("reinforce", spec, net, normalize_observations=False, log_std_init=0)
        self.optimizer = Optimizer(self.policy.parameters(), learning_rate)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        rows = buffer.rollout  # [time, env, agent, ...]
        valid, no_values = valid_transitions(rows), torch.zeros_like(rows["rewards"])
        to_go = returns.advantages(
            rows["rewards"][1:], no_values, valid, ~rows["terminated"][1:], self.gamma, 1
        )
        features, actions = self.policy.encoder(rows)[:-1], rows["actions"][:-1]
        return self.update(features, actions, to_go.flatten(), valid.flatten().float())

    def update(
        self, features: torch.Tensor, actions: torch.Tensor, to_go: torch.Tensor, valid: torch.Tensor
    ) -> Tensors:
        log_probs, _ = self.policy.log_prob_and_entropy(features, actions)
        loss = -(log_probs.flatten() * losses.standardized(to_go, valid)) @ losses.mask_weights(valid)
        return {"loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}
