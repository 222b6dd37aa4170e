"""FlashSAC (2026): SAC for thousands of envs, with large batches, few updates and bounded norms.

Each critic gives probabilities p_i(s, a) [critic, batch, agent, atom] of the returns z, and Q_i = sum(p_i z).
Rewards are divided by c, so that returns fit the atoms. With d and a' as in SAC:

    j                = argmin_i Q_target,i(s', a')
    m                = p_target,j(s', a') at r / c + d (z - alpha log pi(a'|s')), projected onto z
    critic loss      = mean_i cross_entropy(m, p_i(s, a))
    actor loss       = mean(alpha log pi(a|s) - min_i Q_i(s, a))
    temperature loss = alpha (H(pi) - target_entropy)

A network that learns, and the target, get s and s' in one batch, so that both have the same batch statistics.
"""

import math
from typing import Annotated, Any

import torch
from torch import Generator, Tensor, nn

from rl.agents.sac import SAC, SquashedGaussianPolicy
from rl.core.changes import Key
from rl.core.checks import Count, Positive, at_least, checked
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.layers import batch_statistics
from rl.nets.mlp import Net
from rl.nets.normalizers import ReturnScale
from rl.nets.unit_residual import project
from rl.ops.distributional import categorical_projection
from rl.ops.distributions import repeated, squashed_gaussian

MOST_RETURN = 5.0  # Of the scaled rewards.


class RepeatedNoisePolicy(SquashedGaussianPolicy):
    """Explores by keeping its noise for several steps of a round."""

    noise_repeat = 1

    def gaussians(self, features: Tensor) -> tuple[Tensor, Tensor]:
        means, unbounded = self.actor(features).chunk(2, -1)
        return means, 6 * unbounded.tanh() - 4  # From -10 to 2.

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        noise = super().noise(shape, generator)
        if len(shape) < 3:  # One step, as in evaluation.
            return noise
        return noise.where(self.warming_up, repeated(noise, self.noise_repeat, generator))


class FlashSAC(SAC):
    """conf/agent/flashsac.yaml explains the arguments."""

    policy: RepeatedNoisePolicy
    policy_class = RepeatedNoisePolicy
    delays_targets = False
    atoms: Tensor
    noise_repeat: Count

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        atoms: Annotated[int, at_least(2)] = 101,
        noise_repeat: Count = 16,
        policy_delay: Count = 2,
        replay_ratio: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("memory"):
            raise ArgumentError(
                "memory needs windows of correlated steps, which would spoil FlashSAC's batch statistics. "
                "Use agent=sac, tqc or droq."
            )
        self._atom_count = atoms
        super().__init__(spec, net, replay_ratio=replay_ratio or min(1.0, 2 / spec.num_envs), **kwargs)
        self.policy.noise_repeat, self.policy_delay = noise_repeat, policy_delay
        self.register_buffer("atoms", torch.linspace(-MOST_RETURN, MOST_RETURN, atoms))
        self.return_scale = ReturnScale((spec.num_envs, spec.num_agents), self.needs.gamma, MOST_RETURN)

    def usual_entropy(self) -> float:
        """That of a Gaussian with a deviation of 0.15."""
        return self.policy.scaler.size * 0.5 * math.log(2 * math.pi * math.e * 0.15**2)

    def build_critics(self, net: Net, count: int) -> nn.Module:
        return net(self.encoder_for_critics.size + self.policy.scaler.size, self._atom_count, copies=count)

    def observe(self, rows: Tensors) -> None:
        super().observe(rows)
        self.return_scale.observe(rows)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        features = torch.cat([self.encoder_for_critics(batch.observations), next_features])
        both = torch.cat([features, torch.cat([batch.actions, next_actions])], -1)
        with torch.no_grad(), batch_statistics(self.target_critics):
            masses = self.target_critics(both).chunk(2, 1)[1].softmax(-1)
            lowest = (masses * self.atoms).sum(-1, keepdim=True).argmin(0, keepdim=True)
            masses = masses.gather(0, lowest.expand_as(masses[:1]))[0]
            shifts = batch.rewards / self.return_scale.divisor + batch.discounts * bonuses
            returns = shifts.unsqueeze(-1) + batch.discounts.unsqueeze(-1) * self.atoms
            targets = categorical_projection(masses, returns, self.atoms)
        log_probs = self.critics(both).chunk(2, 1)[0].log_softmax(-1)
        values = (log_probs.detach().exp() * self.atoms).sum(-1) * self.return_scale.divisor
        td_errors = (targets * self.atoms).sum(-1) * self.return_scale.divisor - values
        loss = -(batch.weights * (targets * log_probs).sum(-1)).mean()
        return loss, {"td_errors": td_errors.abs().mean(0), "q": values.mean()}

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        logits: Tensor = self.critics(torch.cat([features, actions], -1))
        return (logits.softmax(-1) * self.atoms).sum(-1).amin(0)

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, temperature = self.policy.encoder(batch.observations), self.log_temperature.exp()
        both = self.policy.gaussians(torch.cat([features, self.policy.encoder(batch.next_observations)]))
        means, log_stds = (each.chunk(2)[0] for each in both)
        actions, log_probs = squashed_gaussian(means, log_stds, noise[1])
        entropy, features = -log_probs.mean(), self.features_for_critics(batch.observations, features)
        loss = -temperature.detach() * entropy - self.actor_values(features, actions).mean()
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.learn_temperature:
            loss = loss + temperature * (entropy.detach() - self.target_entropy)
        return loss, metrics

    def after_critic_step(self) -> None:
        project(self.critics)

    def after_actor_step(self) -> None:
        project(self.policy)

    def changeable_keys(self) -> dict[str, Key]:
        keys = super().changeable_keys()
        discount = Key([*keys["gamma"].places, (self.return_scale, "gamma")])
        return keys | {"gamma": discount, "noise_repeat": Key([(self.policy, "noise_repeat")])}
