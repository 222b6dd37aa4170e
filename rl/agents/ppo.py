"""Proximal policy optimisation (Schulman et al., 2017).

On a team it is IPPO (de Witt et al., 2020), and with a central critic MAPPO (Yu et al., 2022).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic, features
from rl.agents.epochs import EpochAgent
from rl.agents.on_policy import Advantages, StochasticPolicy, shared_idle_keys, shared_keys
from rl.core import checks
from rl.core.agent import Accelerate, Buffer, Needs, Progress
from rl.core.changes import Key
from rl.core.errors import ArgumentError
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

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        rollout_steps: int = 512,
        epochs: int = 10,
        minibatch_size: int = 64,
        learning_rate: float = 3e-4,
        learning_rate_schedule: str = "constant",
        clip_range: float = 0.2,
        clip_range_schedule: str = "constant",
        target_kl: float | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        value_coef: float = 0.5,
        entropy_coef: float = 0.0,
        max_grad_norm: float | None = 0.5,
        log_std_init: float = 0.0,
        normalize_advantages: bool = True,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        normalize_values: bool = False,
        center_images: bool = False,
        action_masks: bool = False,
        memory: int = 0,
        sequence_length: int = 16,
        agent_id: bool = False,
        central_critic: bool = False,
        critic_net: Net | None = None,
    ) -> None:
        super().__init__()
        rollout_steps = checks.whole("rollout_steps", rollout_steps)
        self.epochs = checks.whole("epochs", epochs)
        self.normalize_advantages = checks.flag("normalize_advantages", normalize_advantages)
        size = checks.whole("minibatch_size", minibatch_size, 2 if normalize_advantages else 1)
        samples = rollout_steps * spec.num_envs * spec.num_agents
        if size > samples:
            raise ArgumentError(
                f"minibatch_size is {size}, but a rollout has only {samples} samples ({rollout_steps} "
                f"steps x {spec.num_envs} envs). Lower it, or raise agent.rollout_steps or vec.num_envs."
            )
        memory = checks.whole("memory", memory, least=0)
        length = checks.whole("sequence_length", sequence_length) if memory else None
        if length and (rollout_steps % length or length > size):
            raise ArgumentError(
                f"sequence_length is {length}. It must divide agent.rollout_steps ({rollout_steps}) and "
                f"be at most agent.minibatch_size ({size})."
            )
        self.minibatches = math.ceil(samples / size)
        self.needs = Needs(True, rollout_steps, self.epochs * self.minibatches / (samples / spec.num_agents))
        self.target_kl = checks.optional_positive("target_kl", target_kl)
        self.value_coef = checks.number("value_coef", value_coef, 0)
        self.entropy_coef = checks.number("entropy_coef", entropy_coef, 0)
        self.clip_range = Schedule("clip_range", clip_range, clip_range_schedule)

        self.policy = self.policy_class(
            "ppo",
            spec,
            net,
            normalize_observations,
            log_std_init,
            action_masks,
            memory,
            agent_id,
            center_images,
        )
        state = None
        if checks.flag("central_critic", central_critic):
            state = Preprocessor(spec, normalize_observations, state=True, center_images=center_images)
        self.critic = Critic(spec, critic_net or net, self.policy.encoder, state, memory, normalize_values)
        self.advantages = Advantages(spec, gamma, gae_lambda, normalize_rewards, length)
        self.optimizer = Optimizer.of(
            self, ("policy", "critic"), learning_rate, learning_rate_schedule, max_grad_norm, epsilon=1e-5
        )

    def changeable_keys(self) -> dict[str, Key]:
        own = {"epochs": Key(checks.whole), "target_kl": Key(checks.optional_positive)}
        return shared_keys(self) | Schedule.keys_of(self.clip_range) | own

    def idle_keys(self) -> dict[str, str]:
        forgets = self.critic.memory is None
        return shared_idle_keys(self) | ({"sequence_length": "with agent.memory=0"} if forgets else {})

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.optimizer.learning_rate.set(progress.before)
        self.clip_range.set(progress.before)
        batch, metrics = self.advantages(buffer.rollout, self.policy, self.critic)
        means, count = self.learn_epochs(batch)
        return {
            **means,
            **metrics,
            "updates": torch.full_like(self.clip_range.value, count),
            "learning_rate": self.optimizer.learning_rate.value,
            "clip_range": self.clip_range.value,
        }

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        self.advantages.accelerate(wrap)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A minibatch's loss and its metrics. `Advantages.forward` describes the batch."""
        valid, advantages = batch["valid"].flatten(), batch["advantages"].flatten()
        weights, clip_range = losses.mask_weights(valid), self.clip_range.value
        if self.normalize_advantages:
            advantages = losses.standardized(advantages, valid)

        log_probs, entropies = self.policy.log_prob_and_entropy(features(batch), batch["actions"], batch)
        log_ratios = (log_probs - batch["log_probs"]).flatten() * valid
        ratios = log_ratios.exp()
        policy_loss = losses.clipped_surrogate(ratios, advantages, clip_range).dot(-weights)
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
            "kl": (changes - log_ratios.detach()).dot(weights),
            "clip_fraction": (changes.abs() > clip_range).float().dot(weights),
        }
