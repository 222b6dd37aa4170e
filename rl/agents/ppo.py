"""Proximal policy optimisation (Schulman et al., 2017).

Each round, with pi_old the policy that collected the rollout:

    delta_t = r_t + gamma V(s_t+1) - V(s_t)
    A_t     = delta_t + gamma lambda A_t+1          advantages (GAE)
    R_t     = A_t + V(s_t)                          value targets

Then for `epochs` passes over the rollout, one gradient step on each minibatch:

    ratio = pi(a|s) / pi_old(a|s)
    loss  = -mean(min(ratio A, clip(ratio, 1 - clip_range, 1 + clip_range) A))
            + value_coef mean((V(s) - R)^2) - entropy_coef mean(H(pi(.|s)))

On a team it is IPPO (de Witt et al., 2020), and with a central critic MAPPO (Yu et al., 2022).
"""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic, features
from rl.agents.epochs import EpochAgent, minibatch_count
from rl.agents.on_policy import Advantages, StochasticPolicy, shared_idle_keys, shared_keys
from rl.core import checks
from rl.core.agent import Accelerate, Buffer, Needs, Progress
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, NotNegative, Number, Positive, Share, Whole, checked
from rl.core.errors import ArgumentError
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor
from rl.ops import losses
from rl.ops.schedules import Schedule


class PPO(EpochAgent):
    """conf/agent/ppo.yaml explains the arguments."""

    policy: StochasticPolicy
    policy_class = StochasticPolicy
    trains_teams = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        rollout_steps: Count = 512,
        epochs: Count = 10,
        minibatch_size: int = 64,
        learning_rate: Positive = 3e-4,
        learning_rate_schedule: str = "constant",
        clip_range: Positive = 0.2,
        clip_range_schedule: str = "constant",
        target_kl: Positive | None = None,
        gamma: Share = 0.99,
        gae_lambda: Share = 0.95,
        value_coef: NotNegative = 0.5,
        entropy_coef: NotNegative = 0.0,
        max_grad_norm: Positive | None = 0.5,
        log_std_init: Number = 0.0,
        normalize_advantages: Flag = True,
        normalize_observations: Flag = True,
        normalize_rewards: Flag = True,
        normalize_values: Flag = False,
        center_images: Flag = False,
        action_masks: bool = False,
        memory: Whole = 0,
        sequence_length: int = 16,
        agent_id: Flag = False,
        central_critic: Flag = False,
        critic_net: Net | None = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
    ) -> None:
        super().__init__()
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        self.epochs, self.target_kl = epochs, target_kl
        self.value_coef, self.entropy_coef = value_coef, entropy_coef
        self.normalize_advantages = normalize_advantages
        self.clip_range = Schedule("clip_range", clip_range, clip_range_schedule)
        minibatch_size = checks.whole("minibatch_size", minibatch_size, 2 if normalize_advantages else 1)
        self.minibatches = minibatch_count(spec, rollout_steps, minibatch_size)
        self.needs = Needs(True, rollout_steps, epochs * self.minibatches / (rollout_steps * spec.num_envs))
        length = _checked_length(sequence_length, rollout_steps, minibatch_size) if memory else None

        options = normalize_observations, log_std_init, action_masks, memory, agent_id, center_images
        self.policy = self.policy_class("ppo", spec, net, *options)
        state = None
        if central_critic:
            state = Preprocessor(spec, normalize_observations, state=True, center_images=center_images)
        self.critic = Critic(spec, critic_net or net, self.policy.encoder, state, memory, normalize_values)
        self.advantages = Advantages(spec, gamma, gae_lambda, normalize_rewards, length)
        self.optimizer = Optimizer.of(
            self, ("policy", "critic"), learning_rate, learning_rate_schedule, max_grad_norm, epsilon=1e-5
        )

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        self.clip_range.set(progress.before)
        # From rows [time, env, agent, ...] to samples [sample, ...] with their A and R.
        batch, metrics = self.advantages(buffer.rollout, self.policy, self.critic)
        # For each epoch and minibatch, an optimiser step on `self.loss(minibatch)`.
        means, count = self.learn_epochs(batch)
        return {
            **means,
            **metrics,
            "updates": torch.full_like(self.clip_range.value, count),
            "learning_rate": self.optimizer.learning_rate.value,
            "clip_range": self.clip_range.value,
        }

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A minibatch's loss and its metrics. `Advantages.forward` describes the batch."""
        # Each vector below is [sample]. `x.dot(weights)` is the mean of x over the valid samples.
        valid, advantages = batch["valid"].flatten(), batch["advantages"].flatten()
        weights, clip_range = losses.mask_weights(valid), self.clip_range.value
        if self.normalize_advantages:
            advantages = losses.standardized(advantages, valid)

        # ratio = pi(a|s) / pi_old(a|s)
        log_probs, entropies = self.policy.log_prob_and_entropy(features(batch), batch["actions"], batch)
        log_ratios = (log_probs - batch["log_probs"]).flatten() * valid
        ratios = log_ratios.exp()

        # -mean(min(ratio A, clip(ratio) A))
        policy_loss = losses.clipped_surrogate(ratios, advantages, clip_range).dot(-weights)

        # mean((V(s) - R)^2)
        value_errors = mse_loss(self.critic(batch), batch["returns"], reduction="none")
        value_loss = value_errors.flatten().dot(weights)

        entropy = entropies.flatten().dot(weights)
        loss = policy_loss + self.value_coef * value_loss
        if self.entropy_coef:
            loss = loss - self.entropy_coef * entropy

        changes = ratios.detach() - 1
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": (changes - log_ratios.detach()).dot(weights),  # mean(ratio - 1 - log ratio)
            "clip_fraction": (changes.abs() > clip_range).float().dot(weights),
        }

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        self.advantages.accelerate(wrap)

    def changeable_keys(self) -> dict[str, Key]:
        return shared_keys(self) | Schedule.keys_of(self.clip_range) | plain_keys("epochs", "target_kl")

    def idle_keys(self) -> dict[str, str]:
        no_memory = self.critic.memory is None
        return shared_idle_keys(self) | ({"sequence_length": "with agent.memory=0"} if no_memory else {})


def _checked_length(sequence_length: int, rollout_steps: int, minibatch_size: int) -> int:
    length = checks.whole("sequence_length", sequence_length)
    if rollout_steps % length or length > minibatch_size:
        raise ArgumentError(
            f"sequence_length is {length}. It must divide agent.rollout_steps ({rollout_steps}) and "
            f"be at most agent.minibatch_size ({minibatch_size})."
        )
    return length
