"""Advantage actor-critic, the synchronous form of A3C (Mnih et al., 2016).

One gradient step a round, with advantages A and value targets R as in PPO, each [sample]:

    loss = -mean(A log pi(a|s)) + value_coef mean((V(s) - R)^2) - entropy_coef mean(H(pi(.|s)))
"""

from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic, features
from rl.agents.on_policy import Advantages, StochasticPolicy, shared_idle_keys, shared_keys
from rl.core.agent import Accelerate, Agent, Buffer, Needs, Progress
from rl.core.changes import Key
from rl.core.checks import Count, Flag, NotNegative, Number, Positive, Share, Whole, checked
from rl.core.errors import ArgumentError
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors, detached
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet, chosen
from rl.nets.mlp import Net, Widths
from rl.ops import losses


class A2C(Agent):
    """conf/agent/a2c.yaml explains the arguments."""

    policy: StochasticPolicy
    policy_class = StochasticPolicy
    trains_teams = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        rollout_steps: Count = 16,
        optimizer: str = "rmsprop",
        learning_rate: Positive = 7e-4,
        learning_rate_schedule: str = "constant",
        gamma: Share = 0.99,
        gae_lambda: Share = 1.0,
        value_coef: NotNegative = 0.5,
        entropy_coef: NotNegative = 0.0,
        max_grad_norm: Positive | None = 0.5,
        log_std_init: Number = 0.0,
        normalize_advantages: Flag = False,
        normalize_observations: Flag = True,
        normalize_rewards: Flag = True,
        action_masks: bool = False,
        critic_net: Net | None = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        memory: Whole = 0,
        sequence_length: Count = 16,
        memory_net: MemoryNet | None = None,
        memory_head: Widths = (),
    ) -> None:
        super().__init__()
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        self.needs = Needs(True, rollout_steps, 1 / (rollout_steps * spec.num_envs))
        self.normalize_advantages = normalize_advantages
        self.value_coef = value_coef
        self.entropy_coef = entropy_coef
        if memory and rollout_steps % sequence_length:
            raise ArgumentError(
                f"sequence_length is {sequence_length}. It must divide agent.rollout_steps ({rollout_steps})."
            )

        recurrence = chosen(memory=memory, memory_net=memory_net, memory_head=memory_head)
        options = normalize_observations, log_std_init, action_masks
        self.policy = self.policy_class("a2c", spec, net, *options, **recurrence)
        self.critic = Critic(spec, critic_net or net, self.policy.encoder, **recurrence)
        length = sequence_length if memory else None
        self.advantages = Advantages(spec, gamma, gae_lambda, normalize_rewards, length)
        self.optimizer = Optimizer.of(
            self, ("policy", "critic"), learning_rate, learning_rate_schedule, max_grad_norm, optimizer, 1e-5
        )

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        batch, metrics = self.advantages(buffer.rollout, self.policy, self.critic)
        return {**self.update(batch), **metrics, "learning_rate": self.optimizer.learning_rate.value}

    def update(self, batch: Tensors) -> Tensors:
        loss, metrics = self.loss(dict(batch))
        return detached({**metrics, "grad_norm": self.optimizer.minimize(loss)})

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A round's loss and its metrics. `Advantages.forward` describes the batch."""
        valid, advantages = batch["valid"].flatten(), batch["advantages"].flatten()
        weights = losses.mask_weights(valid)
        if self.normalize_advantages:
            advantages = losses.standardized(advantages, valid)

        log_probs, entropies = self.policy.log_prob_and_entropy(features(batch), batch["actions"], batch)
        # The importance weight min(1, pi / pi_old), which is 1 unless the policy lags behind the learner.
        corrections = (log_probs.detach() - batch["log_probs"]).flatten().clamp_max(0).exp()
        policy_loss = -((corrections * advantages * log_probs.flatten()) @ weights)
        value_loss = (self.critic(batch) - batch["returns"]).square().flatten() @ weights
        entropy = entropies.flatten() @ weights

        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        self.advantages.accelerate(wrap)

    def changeable_keys(self) -> dict[str, Key]:
        return shared_keys(self)

    def idle_keys(self) -> dict[str, str]:
        return shared_idle_keys(self)
