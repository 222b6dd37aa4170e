"""Parallelised Q-network (Gallici et al., 2025): Q(lambda) with no replay and no target network.

Targets are computed once a round, backwards over [time, env, agent]. Then come `epochs` of minibatches:

    R_t  = r_t + gamma ((1 - lambda) max_a Q(s_t+1, a) + lambda R_t+1)
    loss = mean((Q(s, a) - R)^2) / 2
"""

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer, optimizer_keys
from rl.agents.critic import as_fields, features
from rl.agents.dqn import EpsilonGreedy
from rl.agents.epochs import EpochAgent, minibatch_count
from rl.core.agent import Buffer, Needs, Progress
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, Positive, Share, checked
from rl.core.rows import (
    FINAL,
    Tensors,
    extra_fields,
    final_observations,
    now_and_next,
    valid_or_timed_out,
    zeroed,
)
from rl.core.spec import EnvSpec
from rl.nets.actions import discrete_choices
from rl.nets.factory import with_layers
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.preprocessor import forward_in_chunks
from rl.ops.losses import mask_weights
from rl.ops.returns import q_lambda
from rl.ops.schedules import ramp


class PQN(EpochAgent):
    """conf/agent/pqn.yaml explains the arguments."""

    policy: EpsilonGreedy
    policy_class = EpsilonGreedy

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        normalization: str = "layer",
        rollout_steps: Count = 32,
        epochs: Count = 2,
        minibatch_size: Count = 128,
        learning_rate: Positive = 5e-4,
        learning_rate_schedule: str = "linear",
        gamma: Share = 0.99,
        q_lambda: Share = 0.65,
        max_grad_norm: Positive | None = 10.0,
        final_epsilon: Share = 0.05,
        exploration_fraction: Share = 0.1,
        normalize_observations: Flag = False,
        action_masks: bool = True,
    ) -> None:
        super().__init__()
        discrete_choices("pqn", spec.action_space)
        self.epochs, self.minibatches = epochs, minibatch_count(spec, rollout_steps, minibatch_size)
        self.needs = Needs(True, rollout_steps, epochs * self.minibatches / (rollout_steps * spec.num_envs))
        self.gamma, self.q_lambda = gamma, q_lambda
        self.final_epsilon, self.exploration_fraction = final_epsilon, exploration_fraction
        net = with_layers(net, normalization=normalization)
        self.policy = self.policy_class(spec, net, False, normalize_observations, action_masks)
        settings = learning_rate, learning_rate_schedule, max_grad_norm, "radam"
        self.optimizer = Optimizer.of(self, ("policy",), *settings)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        self.policy.encoder.observe(buffer.rollout)
        with torch.no_grad(), evaluation_mode(self.policy):
            batch = self.batch(buffer.rollout)
        metrics, _ = self.learn_epochs(batch)
        self.policy.epsilon.fill_(ramp(1.0, self.final_epsilon, progress.after, self.exploration_fraction))
        return metrics | {"epsilon": self.policy.epsilon}

    def best_values(self, observations: Tensors) -> Tensor:
        values = forward_in_chunks(self.policy.q, self.policy.encoder.segments(observations))
        return values.gather(-1, self.policy.best(values, observations)).squeeze(-1)

    def batch(self, rows: Tensors) -> Tensors:
        """[sample, ...]: `features`, `actions`, `returns`, `valid`, and further fields as in PPO."""
        valid, rewards, continues = valid_or_timed_out(rows), rows["rewards"][1:], ~rows["terminated"][1:]
        if FINAL in rows:  # Treat these time-outs as terminations, and add gamma max Q to the reward.
            timed_out = rows[FINAL][1:]
            rewards = rewards + self.gamma * self.best_values(final_observations(rows)).where(timed_out, 0.0)
            continues = continues & ~timed_out
        returns = q_lambda(rewards, self.best_values(rows), valid, continues, self.gamma, self.q_lambda)
        now = as_fields("features", self.policy.encoder.segments(rows)) | {"actions": rows["actions"]}
        fields = {name: field[:-1] for name, field in now.items()}
        for name in extra_fields(rows):
            fields |= now_and_next(rows, name)
        fields |= {"returns": returns, "valid": valid.float()}
        return {name: zeroed(field, valid).flatten(0, 2) for name, field in fields.items()}

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        values = self.policy.q(features(batch)).gather(-1, batch["actions"]).squeeze(-1)
        weights = mask_weights(batch["valid"])
        loss = 0.5 * (values - batch["returns"]).square().dot(weights)
        return loss, {"critic_loss": loss, "q": values.detach().dot(weights)}

    def changeable_keys(self) -> dict[str, Key]:
        keys = plain_keys("gamma", "q_lambda", "final_epsilon", "exploration_fraction", "epochs")
        return optimizer_keys(self.optimizer) | keys

    def idle_keys(self) -> dict[str, str]:
        idle = {"q_lambda": "with agent.rollout_steps=1"} if self.needs.rollout_steps == 1 else {}
        return idle | (
            {"exploration_fraction": "with agent.final_epsilon=1"} if self.final_epsilon == 1 else {}
        )
