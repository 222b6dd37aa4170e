"""Soft actor-critic with a learned temperature alpha (Haarnoja et al., 2018).

For n-step transitions [batch, agent], where d is gamma^n or 0, and Q is [critic, batch, agent]:

    y                = r + d (min_i Q_target,i(s', a') - alpha log pi(a'|s'))      a' ~ pi(.|s')
    critic loss      = mean(sum_i (y - Q_i(s, a))^2) / 2
    actor loss       = mean(alpha log pi(a|s) - min_i Q_i(s, a))                   a ~ pi(.|s)
    temperature loss = log(alpha) (H(pi) - target_entropy)
"""

import math
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.agents.off_policy import BoundedPolicy, UpdateSchedule, action_values
from rl.agents.recurrent import RecurrentActorCritic
from rl.core import checks
from rl.core.changes import Key
from rl.core.checks import (
    Count,
    Flag,
    Number,
    Positive,
    PositiveShare,
    Share,
    Whole,
    checked,
)
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import bounded_box
from rl.nets.memory import MemoryNet, chosen
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.target import Target
from rl.ops.distributions import squashed_gaussian


class SquashedGaussianPolicy(BoundedPolicy):
    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        normalize_observations: Flag,
        memory: Whole = 0,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__("sac", spec, normalize_observations, memory=memory)
        self.actor = self.build_actor(net, 2 * self.scaler.size, memory_net)

    def gaussians(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log deviations, before the squashing."""
        means, log_stds = self.actor(features).chunk(2, -1)
        return means, log_stds.clamp(-20, 2)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features, carry = self.recall(step, carry)
        means, log_stds = self.gaussians(features)
        if noise is None:
            actions = means.tanh()
        else:
            actions = self.explored(torch.addcmul(means, log_stds.exp(), noise).tanh(), noise)
        return actions, self.carried(carry, actions)


class SAC(RecurrentActorCritic):
    """conf/agent/sac.yaml explains the arguments. For Discrete actions it builds a `DiscreteSAC`."""

    policy: SquashedGaussianPolicy
    policy_class = SquashedGaussianPolicy
    takes_lap = True
    fresh_on_warm_start: tuple[str, ...] = ("log_temperature",)
    for_discrete_actions: ClassVar[type["SAC"]]  # Set in rl/agents/__init__.py.

    def __new__(cls, *args: Any, **kwargs: Any) -> "SAC":
        spec = args[0] if args else kwargs.get("spec")
        if cls is SAC and spec is not None and isinstance(spec.action_space, spaces.Discrete):
            return super().__new__(cls.for_discrete_actions)
        return super().__new__(cls)

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        critics: Count = 2,
        temperature: Positive = 1.0,
        learn_temperature: Flag = True,
        target_entropy: Number | None = None,
        rollout_steps: Count = 1,
        replay_ratio: Positive = 1.0,
        learning_starts: Whole = 1000,
        batch_size: Count = 256,
        n_step: Count = 1,
        gamma: Share = 0.99,
        learning_rate: Positive = 3e-4,
        learning_rate_schedule: str = "constant",
        max_grad_norm: Positive | None = None,
        tau: PositiveShare = 0.005,
        normalize_observations: Flag = False,
        critic_net: Net | None = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        memory: Whole = 0,
        sequence_length: Count = 16,
        burn_in: Whole = 4,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        self.tau = tau
        self.learn_temperature = learn_temperature

        if issubclass(self.policy_class, SquashedGaussianPolicy):  # So that a variant is refused by name.
            bounded_box(type(self).__name__.lower(), spec.action_space)
        recurrence = chosen(memory=memory, memory_net=memory_net)
        self.policy = self.policy_class(spec, net, normalize_observations, **recurrence)
        self.critic_preprocessor = self.encoder_of_critics(spec, normalize_observations)
        self.target_entropy = float(self.usual_entropy()) if target_entropy is None else target_entropy
        self.critics = self.build_critics(critic_net or net, critics)
        if memory:
            self.add_memory(critic_net or net, memory_net, sequence_length, burn_in)
        self.target_critics = Target(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy", "log_temperature"), *settings)

    def usual_entropy(self) -> float:
        """The default `target_entropy`."""
        return -self.policy.scaler.size

    def build_critics(self, net: Net, count: int) -> nn.Module:
        return net(self.encoder_for_critics.size + self.policy.scaler.size, 1, copies=count)

    def noise(self, actions: Tensor) -> Tensor:
        """[2, batch, agent, action]: the noise for a' in the critics' loss, and for a in the actor's."""
        return torch.randn(2, *actions.shape, device=actions.device)

    def next_actions(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The critics' features of s', actions a' ~ pi(.|s'), and the bonus -alpha log pi(a'|s')."""
        with torch.no_grad(), evaluation_mode(self.policy):
            features = self.policy.encoder(batch.next_observations)
            actions, log_probs = squashed_gaussian(*self.policy.gaussians(features), noise[0])
            features = self.features_for_critics(batch.next_observations, features)
            return features, actions, -self.log_temperature.exp() * log_probs

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        """The value that the actor maximises, together with its entropy. `features` are the critics'."""
        return action_values(self.critics, features, actions).amin(0)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        with torch.no_grad():
            next_values = action_values(self.target_critics, next_features, next_actions).amin(0) + bonuses
        values = action_values(self.critics, self.encoder_for_critics(batch.observations), batch.actions)
        return self.squared_td_loss(batch, values, next_values)

    def squared_td_loss(
        self, batch: Transitions, values: Tensor, next_values: Tensor
    ) -> tuple[Tensor, Tensors]:
        td_errors = batch.rewards + batch.discounts * next_values.detach() - values
        if self.lap:
            return self.lap_loss(batch, values, td_errors)
        loss = 0.5 * (batch.weights * td_errors.square().sum(0)).mean()
        return loss, {"td_errors": td_errors.detach().abs().mean(0), "q": values.detach().mean()}

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, temperature = self.policy.encoder(batch.observations), self.log_temperature.detach().exp()
        actions, log_probs = squashed_gaussian(*self.policy.gaussians(features), noise[1])
        entropy, features = -log_probs.mean(), self.features_for_critics(batch.observations, features)
        loss = -temperature * entropy - self.actor_values(features, actions).mean()
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.learn_temperature:
            # The two losses share no parameter, so a step on their sum is one on each.
            loss = loss + self.log_temperature * (entropy.detach() - self.target_entropy)
        return loss, metrics

    def changeable_keys(self) -> dict[str, Key]:
        def entropy(name: str, value: Any) -> float:
            return checks.number(name, self.usual_entropy() if value is None else value)

        trained = "with agent.learn_temperature=true" if self.learn_temperature else ""
        return super().changeable_keys() | {
            "temperature": Key([(self, "_temperature")], shown=False, trained=trained),
            "learn_temperature": Key(),
            "target_entropy": Key(check=entropy),
        }

    @property
    def _temperature(self) -> float:
        return math.exp(self.log_temperature.item())

    @_temperature.setter
    def _temperature(self, temperature: float) -> None:
        self.log_temperature.detach().fill_(math.log(temperature))

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.learn_temperature else {"target_entropy": "with agent.learn_temperature=false"}
        return super().idle_keys() | idle
