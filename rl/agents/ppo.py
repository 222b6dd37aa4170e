"""Proximal policy optimisation (Schulman et al., 2017).

Each round, with pi_old the policy that collected the rollout:

    delta_t = r_t + gamma V(s_t+1) - V(s_t)
    A_t     = delta_t + gamma lambda A_t+1          advantages (GAE)
    R_t     = A_t + V(s_t)                          value targets

Then for `epochs` passes over the rollout, one gradient step on each minibatch:

    ratio = pi(a|s) / pi_old(a|s)
    loss  = -mean(min(ratio A, clip(ratio, 1 - clip_range, 1 + clip_range) A))
            + value_coef mean((V(s) - R)^2) - entropy_coef mean(H(pi(.|s)))

With `learning_rate_schedule=adaptive`, the rate follows KL(pi_old || pi) before each step, as in rsl_rl.

On a team it is IPPO (de Witt et al., 2020), and with a central critic MAPPO (Yu et al., 2022).
"""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic, features
from rl.agents.critic_warmup import CriticWarmup
from rl.agents.epochs import EpochAgent, minibatch_count, minibatch_size_for
from rl.agents.on_policy import Advantages, StochasticPolicy, checked_length, shared_idle_keys, shared_keys
from rl.core import checks
from rl.core.agent import Accelerate, Buffer, Needs, Progress
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, NotNegative, Number, Positive, Share, Whole, checked
from rl.core.errors import ConfigError
from rl.core.roles import Keys, with_agents_roles
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet, chosen
from rl.nets.mlp import Net, Widths
from rl.nets.preprocessor import Preprocessor
from rl.ops import losses
from rl.ops.schedules import ADAPTIVE, WITH_ADAPTIVE, AdaptiveRate, Schedule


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
        desired_kl: Positive | None = None,
        num_minibatches: Count | None = None,
        value_clip_range: Positive | None = None,
        advantage_statistics: Annotated[str, checks.choice("minibatch", "rollout")] = "minibatch",
        separate_grad_norms: Flag = False,
        memory_net: MemoryNet | None = None,
        memory_head: Widths = (),
        critic_warmup: Whole | None = None,
    ) -> None:
        super().__init__()
        spec = with_agents_roles(spec, actor_keys, critic_keys)
        self.epochs, self.target_kl = epochs, target_kl
        self.value_coef, self.entropy_coef = value_coef, entropy_coef
        self.desired_kl, self.value_clip_range = desired_kl or 0.01, value_clip_range
        self.normalize_advantages, self.advantage_statistics = normalize_advantages, advantage_statistics
        self.clip_range = Schedule("clip_range", clip_range, clip_range_schedule)
        self._counts_minibatches, least = bool(num_minibatches), 2 if normalize_advantages else 1
        if num_minibatches:
            minibatch_size = minibatch_size_for(spec, rollout_steps, num_minibatches, least)
        minibatch_size = checks.whole("minibatch_size", minibatch_size, least)
        self.minibatches = num_minibatches or minibatch_count(spec, rollout_steps, minibatch_size)
        self.needs = Needs(True, rollout_steps, epochs * self.minibatches / (rollout_steps * spec.num_envs))
        length = checked_length(sequence_length, rollout_steps, minibatch_size) if memory else None

        options = normalize_observations, log_std_init, action_masks, memory, agent_id, center_images
        recurrence = chosen(memory_net=memory_net, memory_head=memory_head)
        self.policy = self.policy_class("ppo", spec, net, *options, **recurrence)
        state = None
        if central_critic:
            state = Preprocessor(spec, normalize_observations, state=True, center_images=center_images)
        self.critic = Critic(
            spec, critic_net or net, self.policy.encoder, state, memory, normalize_values, **recurrence
        )
        self.advantages = Advantages(spec, gamma, gae_lambda, normalize_rewards, length)
        checks.one_of("learning_rate_schedule", learning_rate_schedule, WITH_ADAPTIVE)
        self._adaptive = learning_rate_schedule == ADAPTIVE
        schedule = "constant" if self._adaptive else learning_rate_schedule
        self.optimizer = Optimizer.of(
            self, ("policy", "critic"), learning_rate, schedule, max_grad_norm, epsilon=1e-5
        )
        if self._adaptive:
            self.optimizer.learning_rate = AdaptiveRate(learning_rate)
            self.policy.records_distribution = True
        if separate_grad_norms:
            self.optimizer.clip_apart("critic")
        self._warmup = CriticWarmup(critic_warmup)

    def start_from_policy(self) -> None:
        """`init_from` has brought a policy and no critic. Its normaliser stays, as its weights assume it."""
        self._warmup.is_needed = self.policy.encoder.is_frozen = True

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        if self._adaptive:
            _refuse_unknown_kl(self.policy, buffer.rollout)
        self.optimizer.learning_rate.set(progress.before)
        self.clip_range.set(progress.before)
        batch, metrics = self.samples(buffer.rollout)
        # For each epoch and minibatch, an optimiser step on `self.loss(minibatch)`.
        with self._warmup.round(self.policy, self.optimizer.learning_rate, progress):
            means, count = self.learn_epochs(batch)
        if not progress.before:
            _refuse_idle_rate(self.optimizer.learning_rate)
        return {
            **means,
            **metrics,
            "updates": torch.full_like(self.clip_range.value, count),
            "learning_rate": self.optimizer.learning_rate.value,
            "clip_range": self.clip_range.value,
        }

    def samples(self, rows: Tensors) -> tuple[Tensors, Tensors]:
        """From rows [time, env, agent, ...] to samples [sample, ...] with their A and R, and metrics."""
        batch, metrics = self.advantages(rows, self.policy, self.critic)
        return batch | self._old_values(batch), metrics

    def _old_values(self, batch: Tensors) -> Tensors:
        """V_old = R - A in the critic's units, if the value loss is clipped."""
        if self.value_clip_range is None:
            return {}
        scale = 1.0 if self.critic.moments is None else self.critic.moments.scale()
        return {"values": batch["returns"] - batch["advantages"] * scale}

    def learn_epochs(self, batch: Tensors) -> tuple[Tensors, int]:
        """First adds V_old to a batch that lacks it, and normalises A if that is done by rollout."""
        batch, advantages = self._old_values(batch) | batch, batch["advantages"]
        if self.normalize_advantages and self.advantage_statistics == "rollout":
            standardized = losses.standardized(advantages.flatten(), batch["valid"].flatten())
            batch["advantages"] = standardized.view_as(advantages) * batch["valid"]
        return super().learn_epochs(batch)

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A minibatch's loss and its metrics. `Advantages.forward` describes the batch."""
        # Each vector below is [sample]. `x.dot(weights)` is the mean of x over the valid samples.
        valid, advantages = batch["valid"].flatten(), batch["advantages"].flatten()
        weights, clip_range = losses.mask_weights(valid), self.clip_range.value
        if self.normalize_advantages and self.advantage_statistics == "minibatch":
            advantages = losses.standardized(advantages, valid)

        # ratio = pi(a|s) / pi_old(a|s)
        if self._adaptive:  # The exact KL needs the whole distribution.
            outputs = self.policy.outputs(features(batch), batch)
            log_probs, entropies = self.policy.head.log_prob_and_entropy(outputs, batch["actions"])
        else:
            log_probs, entropies = self.policy.log_prob_and_entropy(features(batch), batch["actions"], batch)
        log_ratios = (log_probs - batch["log_probs"]).flatten() * valid
        ratios = log_ratios.exp()

        # -mean(min(ratio A, clip(ratio) A))
        policy_loss = losses.clipped_surrogate(ratios, advantages, clip_range).dot(-weights)

        # mean((V(s) - R)^2)
        values = self.critic(batch)
        value_errors = mse_loss(values, batch["returns"], reduction="none")
        if (reach := self.value_clip_range) is not None:  # V gains nothing by moving further from V_old.
            clipped = batch["values"] + (values - batch["values"]).clamp(-reach, reach)
            value_errors = value_errors.maximum(mse_loss(clipped, batch["returns"], reduction="none"))
        value_loss = value_errors.flatten().dot(weights)

        entropy = entropies.flatten().dot(weights)
        loss = policy_loss + self.value_coef * value_loss
        if self.entropy_coef:
            loss = loss - self.entropy_coef * entropy

        changes = ratios.detach() - 1
        if self._adaptive:
            kls = self.policy.head.kl(batch["distribution"], outputs).detach().flatten()
        else:
            kls = changes - log_ratios.detach()  # An estimate: ratio - 1 - log ratio.
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": kls.dot(weights),
            "clip_fraction": (changes.abs() > clip_range).float().dot(weights),
        }

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        self.advantages.accelerate(wrap)

    def changeable_keys(self) -> dict[str, Key]:
        own = plain_keys("epochs", "target_kl", "value_clip_range", "advantage_statistics")
        own["desired_kl"] = Key(check=checks.positive)
        return shared_keys(self) | Schedule.keys_of(self.clip_range) | own

    def idle_keys(self) -> dict[str, str]:
        idle = shared_idle_keys(self)
        if not self._adaptive:
            idle["desired_kl"] = "without agent.learning_rate_schedule=adaptive"
        if self._counts_minibatches:
            idle["minibatch_size"] = "unless agent.num_minibatches=null"
        if not self.normalize_advantages:
            idle["advantage_statistics"] = "with agent.normalize_advantages=false"
        if getattr(self, "max_grad_norm", 1) is None:
            idle["separate_grad_norms"] = "with agent.max_grad_norm=null"
        return idle


def _refuse_unknown_kl(policy: StochasticPolicy, rows: Tensors) -> None:
    """A policy or head with log-probabilities of its own may have another KL than the one it inherits."""
    for part, needed in ((policy, "outputs"), *((head, "kl") for head in policy.head.modules())):
        owners = (vars(kind) for kind in type(part).__mro__)
        newest = next((own for own in owners if "log_prob_and_entropy" in own or needed in own), None)
        if (newest and needed not in newest) or "distribution" not in rows:
            raise ConfigError(
                f"agent.learning_rate_schedule=adaptive needs the exact KL, which {type(part).__name__} does "
                "not give. Choose another schedule, or put your distribution in a head that has "
                "`distribution` and `kl`, and keep the policy's `log_prob_and_entropy` and `annotations`."
            )


def _refuse_idle_rate(rate: Schedule) -> None:
    """A subclass may take its steps itself. This waits for the device, so only the first round calls it."""
    if isinstance(rate, AdaptiveRate) and not rate.has_followed:
        raise ConfigError(
            "agent.learning_rate_schedule=adaptive acts in PPO.update, which your agent does not call. Call "
            "self.optimizer.learning_rate.follow(kl, self.desired_kl) before each step, or choose another."
        )
