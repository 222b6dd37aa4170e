"""TD7 (Fujimoto et al., 2023): TD3 with embeddings, loss-adjusted priorities and policy checkpoints.

The embeddings z = f(s) and g(z, a) are [batch, agent, embedding]. The actor and critics read a copy of f
and g that is one `target_period` old, and their targets read a copy that is two periods old. Critics that see
other entries than the actor have an f and a g of their own, which learn in the same way.

    embedding loss = mean((g(f(s), a) - f(s'))^2)               no gradient flows through f(s')
    y              = r + d clip(min_i Q_target,i(s', a'), to the range of earlier y)       a' as in TD3
    critic loss    = mean(sum_i huber(y - Q_i(s, a)))
    priority       = max(1, max_i |y - Q_i(s, a)|)
    actor loss     = -mean(mean_i Q_i(s, pi(s)))
"""

from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.optimizer import Optimizer
from rl.agents.assessment import Assessment
from rl.agents.embedded_policy import EmbeddedPolicy as EmbeddedPolicy
from rl.agents.embedded_policy import refuse_images
from rl.agents.off_policy import ActorCritic, UpdateSchedule
from rl.core.agent import Buffer, Progress
from rl.core.checks import Count, Flag, NotNegative, Positive, Share, Whole, checked
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.embeddings import BesideEmbeddings, CriticsEmbeddings, Embeddings
from rl.nets.mlp import Net
from rl.nets.normalizers import Range
from rl.nets.preprocessor import critics_encoder
from rl.nets.target import Target
from rl.ops.losses import huber


class TD7(ActorCritic):
    """conf/agent/td7.yaml explains the arguments."""

    policy: EmbeddedPolicy
    policy_class = EmbeddedPolicy
    lap = True  # Under every buffer.

    @checked
    def __init__(
        self, spec: EnvSpec, net: Net, embedding: Count = 256, policy_delay: Count = 2,
        target_period: Count = 250, target_noise: NotNegative = 0.2, target_noise_clip: NotNegative = 0.5,
        exploration_noise: NotNegative = 0.1, assessed_episodes: Whole = 20, assess_from: Whole = 750_000,
        rollout_steps: Count = 1, replay_ratio: Positive = 1.0, learning_starts: Whole = 25_000,
        batch_size: Count = 256, n_step: Count = 1, gamma: Share = 0.99, learning_rate: Positive = 3e-4,
        learning_rate_schedule: str = "constant", max_grad_norm: Positive | None = None,
        normalize_observations: Flag = False, critic_net: Net | None = None, actor_keys: Keys = None,
        critic_keys: Keys = None,
    ) -> None:  # fmt: skip
        super().__init__(
            UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        )
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        self.policy_delay, self.target_period = policy_delay, target_period
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        size, nets = embedding, (net, critic_net or net)
        self.policy = policy = self.policy_class(spec, nets, size, exploration_noise, normalize_observations)
        self.critic_preprocessor = encoder = critics_encoder(spec, policy.encoder)
        self.critics_embeddings, embedded = None, ["policy.embeddings"]
        if encoder is not None:
            refuse_images(encoder)
            self.critics_embeddings = CriticsEmbeddings(nets[1], encoder.size, policy.scaler.size, size)
            embedded.append("critics_embeddings.live")
        inputs = self.encoder_for_critics.size + policy.scaler.size
        self.critics = nn.ModuleList(BesideEmbeddings(nets[1], inputs, 1, size, 2) for _ in range(2))
        self.target_actor, self.target_critics = Target(policy.actor), Target(self.critics)
        self.target_embeddings, self.seen, self.bounds = Target(policy.fixed.net), Range(), Range(0.0, 0.0)
        self.assessment = Assessment(spec.num_envs, assessed_episodes, assess_from)
        acting = nn.ModuleList([policy.encoder, policy.fixed.net, policy.actor])
        policy.kept = Target(acting, follows_resets=False) if assessed_episodes else None
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.embedding_optimizer = Optimizer.of(self, tuple(embedded), *settings)
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)
        self.actor_optimizer = Optimizer.of(self, ("policy.actor",), *settings)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        if self.policy.kept is not None:
            learns, keeps = self.assessment.after(buffer.rollout, buffer.steps_added, self.replay.updates > 0)
            self.replay.held = not learns
            if keeps:
                self.policy.kept.follow(1.0)
        return super().learn(buffer, progress)

    def learn_from(self, batch: Transitions, number: int) -> tuple[Tensor | None, Tensors]:
        result = super().learn_from(batch, number)
        if number % self.target_period == 0:
            targets = [self.target_actor, self.target_critics, self.target_embeddings, self.policy.fixed]
            for target in targets + ([own.target, own.fixed] if (own := self.critics_embeddings) else []):
                target.follow(1.0)
            self.bounds.ends.copy_(self.seen.ends)
        return result

    def update_targets(self) -> None:
        """`learn_from` copies the targets every `target_period` updates instead."""

    def values(
        self, critics: Any, embeddings: Any, features: Tensor, state: Tensor, actions: Tensor
    ) -> Tensor:
        inputs, action = torch.cat([features, actions], -1), embeddings.of_action(state, actions)
        return torch.stack([critic(inputs, action, state).squeeze(-1) for critic in critics])

    def update(
        self, batch: Transitions, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        loss = _embedding_loss(self.policy.embeddings, self.policy.encoder, batch)
        if own := self.critics_embeddings:
            loss = loss + _embedding_loss(own.live, self.encoder_for_critics, batch)
        self.embedding_optimizer.minimize(loss)
        td_errors, metrics = super().update(batch, noise, with_actor)
        return td_errors, metrics | {"embedding_loss": loss.detach()}

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with torch.no_grad():
            state = self.target_embeddings(features := self.policy.encoder(batch.next_observations))
            noise = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
            actions = (self.target_actor(features, state).tanh() + noise).clamp(-1, 1)
            embeddings = self.target_embeddings.net
            if own := self.critics_embeddings:
                embeddings = own.target.net
                state = embeddings(features := self.encoder_for_critics(batch.next_observations))
            next_values = self.values(self.target_critics.net, embeddings, features, state, actions)
            next_values = next_values.amin(0).clamp(*self.bounds.ends)
            targets = self.seen.add(batch.rewards + batch.discounts * next_values)
        features, fixed = self.encoder_for_critics(batch.observations), (own or self.policy).fixed.net
        td_errors = targets - self.values(self.critics, fixed, features, fixed(features), batch.actions)
        priorities, q = td_errors.detach().abs().amax(0).clamp_min(1), (targets - td_errors.detach()).mean()
        return (batch.weights * huber(td_errors).sum(0)).mean(), {"td_errors": priorities, "q": q}

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, fixed = self.policy.encoder(batch.observations), self.policy.fixed.net
        actions = self.policy.actor(features, state := fixed(features)).tanh()
        if own := self.critics_embeddings:
            features, fixed = self.encoder_for_critics(batch.observations), own.fixed.net
            state = fixed(features)
        return -self.values(self.critics, fixed, features, state, actions).mean(), {}

    def changeable_keys(self) -> dict[str, Any]:
        return super().changeable_keys() | self.assessment.changeable_keys()


def _embedding_loss(embeddings: Embeddings, encoder: nn.Module, batch: Transitions) -> Tensor:
    predicted = embeddings.of_action(embeddings(encoder(batch.observations)), batch.actions)
    with torch.no_grad():
        next_state = embeddings(encoder(batch.next_observations))
    return (predicted - next_state).square().mean()
