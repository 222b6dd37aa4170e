"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math

import torch
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.agents.off_policy import ActorCritic, BoundedPolicy, UpdateSchedule, action_values
from rl.core import checks
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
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
    """conf/agent/sac.yaml explains the arguments."""

    policy: SquashedGaussianPolicy
    policy_class = SquashedGaussianPolicy
    fresh_on_warm_start = ("log_temperature",)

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

        self.policy = self.policy_class(spec, net, normalize_observations)
        parts = self.policy.scaler.size
        self.target_entropy = checks.number(
            "target_entropy", -parts if target_entropy is None else target_entropy
        )
        inputs = self.policy.encoder.size + parts
        self.critics = (critic_net or net)(inputs, 1, copies=checks.whole("critics", critics))
        self.target_critics = Target(self.critics)
        start = math.log(checks.positive("temperature", temperature))
        self.log_temperature = nn.Parameter(torch.tensor(start))
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy", "log_temperature"), *settings)

    def noise(self, actions: Tensor) -> Tensor:
        """For the next actions, and for the actor's."""
        return torch.randn(2, *actions.shape, device=actions.device)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with torch.no_grad(), evaluation_mode(self.policy):
            temperature = self.log_temperature.exp()
            next_features = self.policy.encoder(batch.next_observations)
            next_actions, next_log_probs = squashed_gaussian(*self.policy.gaussians(next_features), noise[0])
            next_values = action_values(self.target_critics, next_features, next_actions).amin(0)
            targets = batch.rewards + batch.discounts * (next_values - temperature * next_log_probs)

        values = action_values(self.critics, self.policy.encoder(batch.observations), batch.actions)
        td_errors = targets - values
        loss = 0.5 * (batch.weights * td_errors.square().sum(0)).mean()
        return loss, {"td_errors": td_errors.detach().abs().mean(0), "q": values.detach().mean()}

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, temperature = self.policy.encoder(batch.observations), self.log_temperature.detach().exp()
        actions, log_probs = squashed_gaussian(*self.policy.gaussians(features), noise[1])
        entropy = -log_probs.mean()
        loss = -temperature * entropy - action_values(self.critics, features, actions).amin(0).mean()
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.learn_temperature:
            # The two losses share no parameter, so a step on their sum is one on each.
            loss = loss + self.log_temperature * (entropy.detach() - self.target_entropy)
        return loss, metrics
