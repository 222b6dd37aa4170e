"""TD7 (Fujimoto et al., 2023): TD3 with embeddings, loss-adjusted priorities and policy checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.agents.assessment import Assessment
from rl.agents.off_policy import ActorCritic, BoundedPolicy, UpdateSchedule
from rl.core import checks
from rl.core.agent import Buffer, Progress
from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.embeddings import BesideEmbeddings, Embeddings
from rl.nets.mlp import Net
from rl.nets.normalizers import Range
from rl.nets.target import Target
from rl.ops.losses import huber


class EmbeddedPolicy(BoundedPolicy):
    """It explores with the actor. With checkpoints, evaluation uses the copy that was last kept."""

    def __init__(
        self, spec: EnvSpec, nets: tuple[Net, Net], size: int, deviation: float, normalize: bool
    ) -> None:
        super().__init__("td7", spec, normalize)
        if self.encoder.images:
            raise ConfigError(
                "agent td7 embeds vectors, and the env shows images. Try agent=sac or agent=td3."
            )
        self._deviation = checks.number("exploration_noise", deviation, 0)
        sizes = self.encoder.size, self.scaler.size
        self.actor, self.embeddings = (
            BesideEmbeddings(nets[0], *sizes, size, 1),
            Embeddings(nets[1], *sizes, size),
        )
        self.fixed = Target(self.embeddings)  # What the actor and critics read: one period behind.
        self.kept: Target | None = None

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        own: Any = self.kept.net if noise is None and self.kept else (self.encoder, self.fixed, self.actor)
        features = own[0](step)
        actions = own[2](features, own[1](features)).tanh()
        if noise is not None:
            actions = self.explored((actions + self._deviation * noise).clamp(-1, 1), noise)
        return actions, carry


class TD7(ActorCritic):
    """conf/agent/td7.yaml explains the arguments."""

    policy: EmbeddedPolicy
    policy_class = EmbeddedPolicy
    lap = True  # Under every buffer.

    def __init__(
        self, spec: EnvSpec, net: Net, embedding: int = 256, policy_delay: int = 2, target_period: int = 250,
        target_noise: float = 0.2, target_noise_clip: float = 0.5, exploration_noise: float = 0.1,
        assessed_episodes: int = 20, assess_from: int = 750_000, rollout_steps: int = 1,
        replay_ratio: float = 1.0, learning_starts: int = 25_000, batch_size: int = 256, n_step: int = 1,
        gamma: float = 0.99, learning_rate: float = 3e-4, learning_rate_schedule: str = "constant",
        max_grad_norm: float | None = None, normalize_observations: bool = False,
        critic_net: Net | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        self.policy_delay = checks.whole("policy_delay", policy_delay)
        self.target_period = checks.whole("target_period", target_period)
        self.target_noise = checks.number("target_noise", target_noise, 0)
        self.target_noise_clip = checks.number("target_noise_clip", target_noise_clip, 0)
        size, nets = checks.whole("embedding", embedding), (net, critic_net or net)
        self.policy = policy = self.policy_class(spec, nets, size, exploration_noise, normalize_observations)
        inputs = policy.encoder.size + policy.scaler.size
        self.critics = nn.ModuleList(BesideEmbeddings(nets[1], inputs, 1, size, 2) for _ in range(2))
        self.target_actor, self.target_critics = Target(policy.actor), Target(self.critics)
        self.target_embeddings, self.seen, self.bounds = Target(policy.fixed.net), Range(), Range(0.0, 0.0)
        episodes = checks.whole("assessed_episodes", assessed_episodes, least=0)
        self.assessment = Assessment(spec.num_envs, episodes, checks.whole("assess_from", assess_from, 0))
        policy.kept = (
            Target(nn.ModuleList([policy.encoder, policy.fixed.net, policy.actor])) if episodes else None
        )
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.embedding_optimizer = Optimizer.of(self, ("policy.embeddings",), *settings)
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy.actor",), *settings)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        if self.policy.kept is not None:
            goes_on, keeps = self.assessment.after(
                buffer.rollout, buffer.steps_added, self.replay.updates > 0
            )
            self.replay.held = not goes_on
            if keeps:
                self.policy.kept.follow(1.0)
        return super().learn(buffer, progress)

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        result = super().learn_from(batch, number)
        if number % self.target_period == 0:
            for target in (self.target_actor, self.target_critics, self.target_embeddings, self.policy.fixed):
                target.follow(1.0)
            self.bounds.ends.copy_(self.seen.ends)
        return result

    def update_targets(self) -> None:
        """They move by `target_period` instead."""

    def values(
        self, critics: Any, embeddings: Any, features: Tensor, state: Tensor, actions: Tensor
    ) -> Tensor:
        inputs, action = torch.cat([features, actions], -1), embeddings.of_action(state, actions)
        return torch.stack([critic(inputs, action, state).squeeze(-1) for critic in critics])

    def update(
        self, batch: Transitions, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        embeddings, encoder = self.policy.embeddings, self.policy.encoder
        predicted = embeddings.of_action(embeddings(encoder(batch.observations)), batch.actions)
        with torch.no_grad():
            following = embeddings(encoder(batch.next_observations))
        self.embedding_optimizer.minimize(loss := (predicted - following).square().mean())
        td_errors, metrics = super().update(batch, noise, with_actor)
        return td_errors, metrics | {"embedding_loss": loss.detach()}

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with torch.no_grad():
            state = self.target_embeddings(features := self.policy.encoder(batch.next_observations))
            noise = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
            actions = (self.target_actor(features, state).tanh() + noise).clamp(-1, 1)
            following = self.values(
                self.target_critics.net, self.target_embeddings.net, features, state, actions
            )
            targets = self.seen.add(
                batch.rewards + batch.discounts * following.amin(0).clamp(*self.bounds.ends)
            )
        features, fixed = self.policy.encoder(batch.observations), self.policy.fixed.net
        td_errors = targets - self.values(self.critics, fixed, features, fixed(features), batch.actions)
        # The Huber loss makes up for sampling by priority, above this floor.
        priorities, q = td_errors.detach().abs().amax(0).clamp_min(1), (targets - td_errors.detach()).mean()
        return (batch.weights * huber(td_errors).sum(0)).mean(), {"td_errors": priorities, "q": q}

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, fixed = self.policy.encoder(batch.observations), self.policy.fixed.net
        actions = self.policy.actor(features, state := fixed(features)).tanh()
        return -self.values(self.critics, fixed, features, state, actions).mean(), {}
