"""Twin delayed DDPG (Fujimoto et al., 2018). With its three additions off, it is DDPG."""

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.off_policy import BoundedPolicy, UpdateSchedule, action_values
from rl.core import checks
from rl.core.agent import Agent, Buffer, Progress
from rl.core.rows import Tensors, Transitions, mean_metrics
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.nets.target import Target


class DeterministicPolicy(BoundedPolicy):
    def __init__(
        self, spec: EnvSpec, net: Net, exploration_noise: float, normalize_observations: bool
    ) -> None:
        super().__init__("td3/ddpg", spec, normalize_observations)
        self._deviation = checks.number("exploration_noise", exploration_noise, 0)
        self.actor = net(self.encoder.size, self.scaler.size)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        actions = self.actor.forward(self.encoder.forward(step)).tanh()
        if noise is not None:
            actions = self.explored((actions + self._deviation * noise).clamp(-1, 1), noise)
        return actions, carry


class TD3(Agent):
    """conf/agent/td3.yaml explains the arguments."""

    policy: DeterministicPolicy

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        critics: int = 2,
        policy_delay: int = 2,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        exploration_noise: float = 0.1,
        rollout_steps: int = 1,
        replay_ratio: float = 1.0,
        learning_starts: int = 1000,
        batch_size: int = 256,
        n_step: int = 1,
        gamma: float = 0.99,
        learning_rate: float = 1e-3,
        learning_rate_schedule: str = "constant",
        max_grad_norm: float | None = None,
        tau: float = 0.005,
        normalize_observations: bool = False,
    ) -> None:
        super().__init__()
        self.replay = UpdateSchedule(rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma)
        self.needs = self.replay.needs
        self.policy_delay = checks.whole("policy_delay", policy_delay)
        self.target_noise = checks.number("target_noise", target_noise, 0)
        self.target_noise_clip = checks.number("target_noise_clip", target_noise_clip, 0)
        self.tau = checks.number("tau", checks.positive("tau", tau), 0, 1)

        self.policy = DeterministicPolicy(spec, net, exploration_noise, normalize_observations)
        inputs = self.policy.encoder.size + self.policy.scaler.size
        self.critics = net(inputs, 1, copies=checks.whole("critics", critics))
        self.target_actor, self.target_critics = Target(self.policy.actor), Target(self.critics)
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.actor_optimizer = Optimizer(self.policy.parameters(), *settings)
        self.critic_optimizer = Optimizer(self.critics.parameters(), *settings)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.actor_optimizer.learning_rate.set(progress.before)
        self.critic_optimizer.learning_rate.set(progress.before)
        self.policy.encoder.observe(buffer.rollout)
        updates = []
        for number in self.replay.due(buffer, progress):
            batch, slots = buffer.sample()
            noise = torch.randn_like(batch.actions)
            td_errors, metrics = self.update(batch, noise, number % self.policy_delay == 0)
            buffer.update_priorities(slots, td_errors)
            updates.append(metrics)
        self.policy.warming_up.fill_(self.replay.updates == 0)
        return mean_metrics(updates)

    def update(self, batch: Transitions, noise: Tensor, with_actor: bool) -> tuple[Tensor, Tensors]:
        with torch.no_grad():
            features = self.policy.encoder(batch.observations)
            next_features = self.policy.encoder(batch.next_observations)
            noise = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.target_actor(next_features).tanh() + noise).clamp(-1, 1)
            next_values = action_values(self.target_critics, next_features, next_actions).amin(0)
            targets = batch.rewards + batch.discounts * next_values

        values = action_values(self.critics, features, batch.actions)
        td_errors = targets - values
        critic_loss = (batch.weights * td_errors.square().sum(0)).mean()
        metrics = {
            "critic_loss": critic_loss.detach(),
            "q": values.detach().mean(),
            "critic_grad_norm": self.critic_optimizer.minimize(critic_loss),
        }

        if with_actor:
            actions = self.policy.actor(features).tanh()
            actor_loss = -action_values(self.critics, features, actions)[0].mean()
            metrics["actor_loss"] = actor_loss.detach()
            metrics["actor_grad_norm"] = self.actor_optimizer.minimize(actor_loss)
            self.target_actor.follow(self.tau)
            self.target_critics.follow(self.tau)
        return td_errors.detach().abs().mean(0), metrics
