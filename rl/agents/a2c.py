"""Advantage actor-critic, the synchronous form of A3C (Mnih et al., 2016)."""

from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic, features
from rl.agents.on_policy import Advantages, StochasticPolicy, shared_idle_keys, shared_keys
from rl.core import checks
from rl.core.agent import Accelerate, Agent, Buffer, Needs, Progress
from rl.core.changes import Key
from rl.core.rows import Tensors, detached
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.ops import losses


class A2C(Agent):
    """conf/agent/a2c.yaml explains the arguments."""

    policy: StochasticPolicy
    policy_class = StochasticPolicy
    trains_teams = True

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        rollout_steps: int = 16,
        optimizer: str = "rmsprop",
        learning_rate: float = 7e-4,
        learning_rate_schedule: str = "constant",
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
        max_grad_norm: float | None = 0.5,
        log_std_init: float = 0.0,
        normalize_advantages: bool = False,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        action_masks: bool = False,
        critic_net: Net | None = None,
    ) -> None:
        super().__init__()
        rollout_steps = checks.whole("rollout_steps", rollout_steps)
        self.needs = Needs(True, rollout_steps, 1 / (rollout_steps * spec.num_envs))
        self.normalize_advantages = checks.flag("normalize_advantages", normalize_advantages)
        self.value_coef = checks.number("value_coef", value_coef, 0)
        self.entropy_coef = checks.number("entropy_coef", entropy_coef, 0)

        self.policy = self.policy_class("a2c", spec, net, normalize_observations, log_std_init, action_masks)
        self.critic = Critic(spec, critic_net or net, self.policy.encoder)
        self.advantages = Advantages(spec, gamma, gae_lambda, normalize_rewards)
        self.optimizer = Optimizer.of(
            self, ("policy", "critic"), learning_rate, learning_rate_schedule, max_grad_norm, optimizer, 1e-5
        )

    def changeable_keys(self) -> dict[str, Key]:
        return shared_keys(self)

    def idle_keys(self) -> dict[str, str]:
        return shared_idle_keys(self)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        batch, metrics = self.advantages(buffer.rollout, self.policy, self.critic)
        return {**self.update(batch), **metrics, "learning_rate": self.optimizer.learning_rate.value}

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        self.advantages.accelerate(wrap)

    def update(self, batch: Tensors) -> Tensors:
        loss, metrics = self.loss(dict(batch))
        return detached({**metrics, "grad_norm": self.optimizer.minimize(loss)})

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A round's loss and its metrics. `Advantages.forward` describes the batch."""
        advantages, weights = batch["advantages"], losses.mask_weights(batch["valid"])
        if self.normalize_advantages:
            advantages = losses.standardized(advantages, batch["valid"])

        log_probs, entropies = self.policy.log_prob_and_entropy(features(batch), batch["actions"], batch)
        # 1 unless the policy has changed since it acted; then a truncated importance weight.
        corrections = (log_probs.detach() - batch["log_probs"]).clamp_max(0).exp()
        policy_loss = -((corrections * advantages * log_probs) @ weights)
        value_loss = (self.critic(batch) - batch["returns"]).square() @ weights
        entropy = entropies @ weights

        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
