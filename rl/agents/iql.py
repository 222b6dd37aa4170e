"""Implicit Q-learning (Kostrikov et al., 2022): no network is ever asked about an action outside the data.

For n-step transitions [batch, agent], where d is gamma^n or 0, and Q is [critic, batch, agent]:

    A           = min_i Q_target,i(s, a) - V(s)
    value loss  = mean(|expectile - 1(A < 0)| A^2)
    critic loss = mean(sum_i (r + d V(s') - Q_i(s, a))^2)
    actor loss  = -mean(min(exp(beta A), max_weight) log pi(a|s))

All three losses read the networks as they are before the update, so each network runs once on each input.
"""

from typing import Annotated, Any

import torch
from gymnasium import spaces
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.cloning import ClonedPolicy
from rl.agents.off_policy import ReplayAgent, UpdateSchedule, action_values
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, NotNegative, Positive, PositiveShare, Share, Whole, between, checked
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, Transitions, detached
from rl.core.spec import EnvSpec
from rl.nets.actions import refuse_actions
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.preprocessor import critics_encoder
from rl.nets.target import Target


class IQL(ReplayAgent):
    """conf/agent/iql.yaml explains the arguments. For Discrete actions, each critic values all at once."""

    policy: ClonedPolicy
    policy_class = ClonedPolicy
    offline = True

    @checked
    def __init__(
        self, spec: EnvSpec, net: Net, critics: Count = 2,
        expectile: Annotated[float, between(0.01, 0.99)] = 0.7, beta: NotNegative = 3.0,
        max_weight: Positive = 100.0, tau: PositiveShare = 0.005, rollout_steps: Count = 20,
        replay_ratio: Positive = 1.0, learning_starts: Whole = 1000, batch_size: Count = 256,
        n_step: Count = 1, gamma: Share = 0.99, learning_rate: Positive = 3e-4,
        learning_rate_schedule: str = "constant", max_grad_norm: Positive | None = None,
        normalize_observations: Flag = True, action_masks: bool = True, critic_net: Net | None = None,
        actor_keys: Keys = None, critic_keys: Keys = None,
    ) -> None:  # fmt: skip
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        spec, space = with_agents_roles(spec, actor_keys, critic_keys), spec.action_space
        if not isinstance(space, (spaces.Box, spaces.Discrete)):
            raise refuse_actions("iql", space, "Box or Discrete actions", "Try agent=bc.")
        self.expectile, self.beta, self.max_weight, self.tau = expectile, beta, max_weight, tau
        self._discrete = isinstance(space, spaces.Discrete)

        self.policy = self.policy_class("iql", spec, net, normalize_observations, action_masks)
        self.critic_preprocessor = critics_encoder(spec, self.policy.encoder)
        features, actions = (self.critic_preprocessor or self.policy.encoder).size, self.policy.head.size
        sizes = (features, actions) if self._discrete else (features + actions, 1)
        self.critics = (critic_net or net)(*sizes, copies=critics)
        self.target_critics = Target(self.critics)
        self.value = (critic_net or net)(features, 1)
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.critic_optimizer = Optimizer.of(self, ("critics", "value"), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy",), *settings)

    def start_from_policy(self) -> None:
        """Lets `init_from` bring a policy alone. No warm-up is needed, as the actor only ever clones."""

    def observe(self, rows: Tensors) -> None:
        super().observe(rows)
        if self.critic_preprocessor is not None:
            self.critic_preprocessor.observe(rows)

    def action_values(self, critics: torch.nn.Module, features: Tensor, actions: Tensor) -> Tensor:
        """Q(s, a) of each critic, [critic, batch, agent]."""
        if not self._discrete:
            # Exploring online, the policy draws actions past the bounds, and the env gets them clipped.
            head: Any = self.policy.head
            return action_values(critics, features, head.clipped(actions))
        values = critics(features)
        return values.gather(-1, actions.expand(len(values), -1, -1, -1)).squeeze(-1)

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        """The sum of the critics' and the value's loss, and metrics with `advantages` and `td_errors`."""
        encoder = self.critic_preprocessor or self.policy.encoder
        features = encoder(batch.observations)
        with torch.no_grad(), evaluation_mode(self.value):
            next_values = self.value(encoder(batch.next_observations)).squeeze(-1)
            targets = batch.rewards + batch.discounts * next_values
            worth = self.action_values(self.target_critics, features, batch.actions).amin(0)
        advantages = worth - self.value(features).squeeze(-1)
        sides = torch.where(advantages < 0, 1 - self.expectile, self.expectile)
        value_loss = (batch.weights * sides * advantages.square()).mean()

        values = self.action_values(self.critics, features, batch.actions)
        td_errors = targets - values
        loss = (batch.weights * td_errors.square().sum(0)).mean()
        metrics = {"critic_loss": loss, "value_loss": value_loss, "q": values.mean()}
        return loss + value_loss, metrics | {"advantages": advantages, "td_errors": td_errors.abs().mean(0)}

    def actor_loss(self, batch: Transitions, advantages: Tensor) -> tuple[Tensor, Tensors]:
        weights = (self.beta * advantages).exp().clamp_max(self.max_weight)
        log_probs, entropies = self.policy.log_probs(batch.observations, batch.actions)
        loss = -(batch.weights * weights * log_probs).mean()
        return loss, {"entropy": entropies.mean(), "advantage_weight": weights.mean()}

    def update(self, batch: Transitions) -> tuple[Tensor | None, Tensors]:
        claimed: set[int] = set()
        loss, metrics = self.critic_loss(batch)
        metrics["critic_grad_norm"] = self.critic_optimizer.minimize(loss, claimed)
        loss, more = self.actor_loss(batch, metrics.pop("advantages").detach())
        norm = self.actor_optimizer.minimize(loss, claimed)
        self.policy.floor_deviations()
        self.target_critics.follow(self.tau)
        metrics = detached(metrics | {"actor_loss": loss, **more, "actor_grad_norm": norm})
        return metrics.pop("td_errors", None), metrics

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        return self.update(batch)

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | plain_keys("expectile", "beta", "max_weight", "tau")
