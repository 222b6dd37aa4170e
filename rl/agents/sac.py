"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.agents.off_policy import ActorCritic, BoundedPolicy, UpdateSchedule, action_values
from rl.core import checks
from rl.core.changes import Key
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import bounded_box
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.nets.target import Target
from rl.ops.distributions import squashed_gaussian


class SquashedGaussianPolicy(BoundedPolicy):
    def __init__(self, spec: EnvSpec, net: Net, normalize_observations: bool) -> None:
        super().__init__("sac", spec, normalize_observations)
        self.actor = net(self.encoder.size, 2 * self.scaler.size)

    def gaussians(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log deviations, before the squashing."""
        means, log_stds = self.actor(features).chunk(2, -1)
        return means, log_stds.clamp(-20, 2)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        means, log_stds = self.gaussians(self.encoder.forward(step))
        if noise is None:
            return means.tanh(), carry
        return self.explored(torch.addcmul(means, log_stds.exp(), noise).tanh(), noise), carry


class SAC(ActorCritic):
    """conf/agent/sac.yaml explains the arguments. For Discrete actions it builds a `DiscreteSAC`."""

    policy: SquashedGaussianPolicy
    policy_class = SquashedGaussianPolicy
    takes_lap = True
    fresh_on_warm_start: tuple[str, ...] = ("log_temperature",)

    def __new__(cls, *args: Any, **kwargs: Any) -> "SAC":
        spec = args[0] if args else kwargs.get("spec")
        if cls is SAC and spec is not None and isinstance(spec.action_space, spaces.Discrete):
            from rl.agents.discrete_sac import DiscreteSAC

            return super().__new__(DiscreteSAC)
        return super().__new__(cls)

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        critics: int = 2,
        temperature: float = 1.0,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        rollout_steps: int = 1,
        replay_ratio: float = 1.0,
        learning_starts: int = 1000,
        batch_size: int = 256,
        n_step: int = 1,
        gamma: float = 0.99,
        learning_rate: float = 3e-4,
        learning_rate_schedule: str = "constant",
        max_grad_norm: float | None = None,
        tau: float = 0.005,
        normalize_observations: bool = False,
        critic_net: Net | None = None,
    ) -> None:
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        self.tau = checks.number("tau", checks.positive("tau", tau), 0, 1)
        self.learn_temperature = checks.flag("learn_temperature", learn_temperature)

        if self.policy_class is SquashedGaussianPolicy:  # So that a variant is refused by its own name.
            bounded_box(type(self).__name__.lower(), spec.action_space)
        self.policy = self.policy_class(spec, net, normalize_observations)
        self.target_entropy = checks.number(
            "target_entropy", self.usual_entropy() if target_entropy is None else target_entropy
        )
        self.critics = self.build_critics(critic_net or net, checks.whole("critics", critics))
        self.target_critics = Target(self.critics)
        start = math.log(checks.positive("temperature", temperature))
        self.log_temperature = nn.Parameter(torch.tensor(start))
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy", "log_temperature"), *settings)

    def changeable_keys(self) -> dict[str, Key]:
        def entropy(name: str, value: Any) -> float:
            return checks.number(name, self.usual_entropy() if value is None else value)

        return super().changeable_keys() | {
            "temperature": Key(checks.positive, [(self, "_temperature")], shown=False),
            "learn_temperature": Key(checks.flag),
            "target_entropy": Key(entropy),
        }

    @property
    def _temperature(self) -> float:
        return math.exp(self.log_temperature.item())

    @_temperature.setter
    def _temperature(self, temperature: float) -> None:
        self.log_temperature.detach().fill_(math.log(temperature))

    def idle_keys(self) -> dict[str, str]:
        return {} if self.learn_temperature else {"target_entropy": "with agent.learn_temperature=false"}

    def usual_entropy(self) -> float:
        return -self.policy.scaler.size

    def build_critics(self, net: Net, count: int) -> nn.Module:
        return net(self.policy.encoder.size + self.policy.scaler.size, 1, copies=count)

    def noise(self, actions: Tensor) -> Tensor:
        """For the next actions, and for the actor's."""
        return torch.randn(2, *actions.shape, device=actions.device)

    def next_actions(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next features, actions drawn there, and those actions' entropy bonus."""
        with torch.no_grad(), evaluation_mode(self.policy):
            features = self.policy.encoder(batch.next_observations)
            actions, log_probs = squashed_gaussian(*self.policy.gaussians(features), noise[0])
            return features, actions, -self.log_temperature.exp() * log_probs

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        """What the actor maximises, besides its entropy."""
        return action_values(self.critics, features, actions).amin(0)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        with torch.no_grad():
            next_values = action_values(self.target_critics, next_features, next_actions).amin(0) + bonuses
        values = action_values(self.critics, self.policy.encoder(batch.observations), batch.actions)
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
        entropy = -log_probs.mean()
        loss = -temperature * entropy - self.actor_values(features, actions).mean()
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.learn_temperature:
            # The two losses share no parameter, so a step on their sum is one on each.
            loss = loss + self.log_temperature * (entropy.detach() - self.target_entropy)
        return loss, metrics
