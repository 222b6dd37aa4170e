"""Twin delayed DDPG (Fujimoto et al., 2018). With its three additions off, it is DDPG.

For n-step transitions [batch, agent], where d is gamma^n or 0, and Q is [critic, batch, agent]:

    a'          = clip(pi_target(s') + clip(target_noise N(0, 1), +-target_noise_clip), +-1)
    y           = r + d min_i Q_target,i(s', a')
    critic loss = mean(sum_i (y - Q_i(s, a))^2)
    actor loss  = -mean(Q_1(s, pi(s)))          every `policy_delay` updates, when the targets also move
"""

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.off_policy import BoundedPolicy, UpdateSchedule, action_values
from rl.agents.recurrent import RecurrentActorCritic
from rl.core.checks import Count, Flag, NotNegative, Positive, PositiveShare, Share, Whole, checked
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet, chosen
from rl.nets.mlp import Net
from rl.nets.target import Target


class DeterministicPolicy(BoundedPolicy):
    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        exploration_noise: NotNegative,
        normalize_observations: Flag,
        agent_id: Flag = False,
        memory: Whole = 0,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__("td3/ddpg", spec, normalize_observations, agent_id, memory)
        self._deviation = exploration_noise
        self.actor = self.build_actor(net, self.scaler.size, memory_net)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features, carry = self.recall(step, carry)
        actions = self.actor(features).tanh()
        if noise is not None:
            actions = self.explored((actions + self._deviation * noise).clamp(-1, 1), noise)
        return actions, self.carried(carry, actions)


class TD3(RecurrentActorCritic):
    """conf/agent/td3.yaml explains the arguments."""

    policy: DeterministicPolicy
    policy_class = DeterministicPolicy
    takes_lap = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        critics: Count = 2,
        policy_delay: Count = 2,
        target_noise: NotNegative = 0.2,
        target_noise_clip: NotNegative = 0.5,
        exploration_noise: NotNegative = 0.1,
        rollout_steps: Count = 1,
        replay_ratio: Positive = 1.0,
        learning_starts: Whole = 1000,
        batch_size: Count = 256,
        n_step: Count = 1,
        gamma: Share = 0.99,
        learning_rate: Positive = 1e-3,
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
        self.policy_delay = policy_delay
        self.target_noise = target_noise
        self.target_noise_clip = target_noise_clip
        self.tau = tau

        recurrence = chosen(memory=memory, memory_net=memory_net)
        self.policy = self.policy_class(spec, net, exploration_noise, normalize_observations, **recurrence)
        self.critic_preprocessor = self.encoder_of_critics(spec, normalize_observations)
        inputs = self.encoder_for_critics.size + self.policy.scaler.size
        self.critics = (critic_net or net)(inputs, 1, copies=critics)
        if memory:
            self.add_memory(critic_net or net, memory_net, sequence_length, burn_in)
        self.target_actor, self.target_critics = Target(self.policy.actor), Target(self.critics)
        settings = learning_rate, learning_rate_schedule, max_grad_norm
        self.actor_optimizer = Optimizer.of(self, ("policy",), *settings)
        self.critic_optimizer = Optimizer.of(self, ("critics",), *settings)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with torch.no_grad():
            next_features = self.policy.encoder(batch.next_observations)
            noise = (self.target_noise * noise).clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.target_actor(next_features).tanh() + noise).clamp(-1, 1)
            next_features = self.features_for_critics(batch.next_observations, next_features)
            next_values = action_values(self.target_critics, next_features, next_actions).amin(0)
            targets = batch.rewards + batch.discounts * next_values

        values = action_values(self.critics, self.encoder_for_critics(batch.observations), batch.actions)
        td_errors = targets - values
        if self.lap:
            return self.lap_loss(batch, values, td_errors)
        loss = (batch.weights * td_errors.square().sum(0)).mean()
        return loss, {"td_errors": td_errors.detach().abs().mean(0), "q": values.detach().mean()}

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features = self.policy.encoder(batch.observations)
        actions = self.policy.actor(features).tanh()
        features = self.features_for_critics(batch.observations, features)
        return -action_values(self.critics, features, actions)[0].mean(), {}

    def update_targets(self) -> None:
        self.target_actor.follow(self.tau)
        self.target_critics.follow(self.tau)
