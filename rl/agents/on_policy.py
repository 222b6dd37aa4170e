"""What PPO and A2C share: a stochastic policy, and the way from rows to a batch with advantages."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from rl.accel.optimizer import optimizer_keys
from rl.agents.critic import Critic, as_fields
from rl.compile.accelerator import as_block
from rl.core import checks
from rl.core.agent import Accelerate, Policy
from rl.core.changes import Key
from rl.core.checks import Flag, Number, Share, Whole, checked
from rl.core.errors import ArgumentError, ConfigError
from rl.core.rows import FINAL, Tensors, extra_fields, fresh_starts, now_and_next, valid_transitions, zeroed
from rl.core.spec import EnvSpec
from rl.nets.actions import NEVER, GaussianHead, action_mask, stochastic_head
from rl.nets.layers import batch_norms
from rl.nets.memory import MemoryNet
from rl.nets.mlp import Net, Widths
from rl.nets.modes import evaluation_mode
from rl.nets.normalizers import RewardNormalizer
from rl.nets.preprocessor import Preprocessor, forward_in_chunks
from rl.nets.recurrent import MemoryHead
from rl.ops import losses, returns

_NETWORK_INPUTS = ("features", "critic_features", "state")


class StochasticPolicy(Policy):
    """A Gaussian or categorical policy. With `memory`, a `MemoryHead` of that size follows `net`."""

    records_distribution = False  # Whether the rows get the field `distribution`, for an exact KL.

    @checked
    def __init__(
        self,
        agent: str,
        spec: EnvSpec,
        net: Net,
        normalize_observations: Flag,
        log_std_init: Number,
        action_masks: bool = False,
        memory: Whole = 0,
        agent_id: Flag = False,
        center_images: Flag = False,
        memory_net: MemoryNet | None = None,
        memory_head: Widths = (),
    ) -> None:
        super().__init__()
        self.encoder = Preprocessor(spec, normalize_observations, agent_id, center_images=center_images)
        self.head = stochastic_head(agent, spec.action_space, log_std_init)
        self.mask = action_mask(spec, action_masks)
        self.actor = net(self.encoder.size, memory or self.head.size, output_gain=1.0 if memory else 0.01)
        self.memory = MemoryHead(memory, self.head.size, 0.01, memory_net, memory_head) if memory else None

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return self.head.noise(shape, generator)

    def initial_carry(self, shape: tuple[int, ...]) -> Tensors:
        return {} if self.memory is None else {"actor": self.memory.empty(shape)}

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        outputs = self.actor(self.encoder.forward(step))
        if self.memory is not None:
            outputs, hidden = self.memory.step(outputs, carry["actor"])
            carry = {"actor": hidden}
        return self.head.actions(self._allowed(outputs, step), noise), carry

    def _allowed(self, outputs: Tensor, fields: Tensors) -> Tensor:
        return outputs if self.mask is None else outputs.where(self.mask.forward(fields), NEVER)

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.head.scaler.forward(actions)

    def log_prob_and_entropy(
        self, features: Tensor, actions: Tensor, batch: Tensors | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities, and the entropies. Masks and memory need the `batch`."""
        return self.head.log_prob_and_entropy(self.outputs(features, batch or {}), actions)

    def outputs(self, features: Tensor, batch: Tensors) -> Tensor:
        """The means or logits that the head reads."""
        outputs = self.actor(features)
        if self.memory is not None:
            outputs, _ = self.memory.forward(outputs, batch["carry.actor"][:, 0], batch["starts"], axis=1)
        return self._allowed(outputs, batch)

    def annotations(self, rows: Tensors) -> Tensors:
        # The acting weights compute log pi_old: under policy lag, the learner's weights are newer.
        outputs = forward_in_chunks(self.actor, self.encoder.segments(rows))
        if self.memory is not None:
            outputs, _ = self.memory.step(
                outputs, rows["carry.actor"].where(~rows["first"].unsqueeze(-1), 0.0)
            )
        outputs = self._allowed(outputs, rows)
        fields = {"log_probs": self.head.log_prob_and_entropy(outputs, rows["actions"])[0]}
        if self.records_distribution:
            fields["distribution"] = self.head.distribution(outputs)
        return fields


class Advantages(nn.Module):
    """Turns a round's rows into a batch, and updates the normalisers on the way."""

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        gamma: Share,
        gae_lambda: Share,
        normalize_rewards: Flag,
        sequence_length: int | None = None,
    ) -> None:
        super().__init__()
        self._gamma = gamma
        self._lambda = gae_lambda
        self._length = sequence_length
        self._has_batch_norm: bool | None = None
        self.normalizer = None
        if normalize_rewards:
            self.normalizer = RewardNormalizer((spec.num_envs, spec.num_agents), self._gamma)

    def changeable_keys(self) -> dict[str, Key]:
        discounting = [self] if self.normalizer is None else [self, self.normalizer]
        return {
            "gamma": Key([(each, "_gamma") for each in discounting]),
            "gae_lambda": Key([(self, "_lambda")]),
        }

    def accelerate(self, wrap: Accelerate) -> None:
        vars(self)["_batch"] = as_block(wrap, self._batch)

    @torch.no_grad()
    def forward(self, rows: Tensors, policy: StochasticPolicy, critic: Critic) -> tuple[Tensors, Tensors]:
        """The batch and metrics. Masked samples hold zeros, and `valid` is 0 there.

        The batch is [sample, ...], or with a `sequence_length` [sequence, time, ...]. It has `features`,
        `actions`, `log_probs`, `advantages`, `returns` and `valid`. Any further field of the rows is there
        under its name, and as it was one step later under `next.NAME`. A critic that sees other entries than
        the actor has its own `critic_features`. A `carry` field has only each sequence's first step.
        """
        if self._has_batch_norm is None:
            self._has_batch_norm = bool(batch_norms(policy) or batch_norms(critic))
        return self._batch(rows, policy, critic)

    @torch.no_grad()
    def of(
        self, rewards: Tensor, rows: Tensors, policy: StochasticPolicy, critic: Critic
    ) -> tuple[Tensor, Tensor]:
        """A further critic's advantages and value targets, for other `rewards` such as costs.

        Call this after `forward`, whose batch they line up with. These rewards are not normalised, but a
        critic that has `normalize` gets both results in standard deviations of its returns.
        """
        if critic.memory is not None:
            raise ConfigError("A batch has room for one critic's memory. Build the further critic without.")
        batch, _ = self._batch(rows | {"rewards": rewards}, policy, critic, False)
        scale = 1.0 if critic.moments is None else critic.moments.scale()
        return batch["advantages"] * scale, batch["returns"]

    def _batch(
        self, rows: Tensors, policy: StochasticPolicy, critic: Critic, is_main: bool = True
    ) -> tuple[Tensors, Tensors]:
        if is_main:
            policy.encoder.observe(rows)
        inputs = as_fields("features", policy.encoder.segments(rows))
        inputs |= {name: rows[name] for name in ("actions", "log_probs")}
        if policy.mask is not None:
            inputs[policy.mask.field] = rows[policy.mask.field]
        if policy.memory is not None:
            inputs |= {"carry.actor": rows["carry.actor"], "starts": fresh_starts(rows)}
        with evaluation_mode(critic):
            values, inputs = critic.over_round(rows, inputs)
            bootstraps = critic.final_values(rows, inputs, policy.encoder) if FINAL in rows else None

        if bootstraps is not None:  # Treat these time-outs as terminations, and add gamma V to the reward.
            rows = rows | {"terminated": rows["terminated"] | rows[FINAL]}
        valid = valid_transitions(rows)
        rewards = self.normalizer(rows) if is_main and self.normalizer is not None else rows["rewards"][1:]
        if bootstraps is not None:
            rewards = rewards + self._gamma * bootstraps.where(rows[FINAL][1:], 0.0)
        advantages = returns.advantages(
            rewards, values, valid, ~rows["terminated"][1:], self._gamma, self._lambda
        )
        values = values[:-1].where(valid, 0.0)
        targets = advantages + values
        batch = acted_on(inputs, self._length)
        batch = {name: zeroed(field, valid[:: len(valid) // len(field)]) for name, field in batch.items()}
        if self._has_batch_norm:
            seen = [name for name in batch if name.partition(".")[0] in _NETWORK_INPUTS]
            batch |= {name: _filled(batch[name], valid) for name in seen}
        for name in extra_fields(rows):
            if name not in ("log_probs", "carry.actor"):
                batch |= {key: zeroed(field, valid) for key, field in now_and_next(rows, name).items()}
        batch |= {"advantages": advantages, "returns": critic.targets(targets, valid), "valid": valid.float()}
        fit = losses.explained_variance(values.flatten(), targets.flatten(), batch["valid"].flatten())
        return as_samples(batch, self._length), {"explained_variance": fit}


def as_samples(batch: Tensors, sequence_length: int | None) -> Tensors:
    """From [time, env, agent, ...] to [sample, ...], or with a length to [sequence, time, ...]."""
    if sequence_length is None:
        return {name: field.flatten(0, 2) for name, field in batch.items()}
    shape = len(batch["valid"]) // sequence_length, -1
    return {name: field.unflatten(0, shape).movedim(1, 3).flatten(0, 2) for name, field in batch.items()}


def acted_on(fields: Tensors, sequence_length: int | None) -> Tensors:
    """All rows but the last. A carry, which may be large, keeps only each sequence's first step."""
    return {n: field[: -1 : sequence_length if n.startswith("carry.") else 1] for n, field in fields.items()}


def checked_length(sequence_length: int, rollout_steps: int, minibatch_size: int) -> int:
    length = checks.whole("sequence_length", sequence_length)
    if rollout_steps % length or length > minibatch_size:
        raise ArgumentError(
            f"sequence_length is {length}. It must divide agent.rollout_steps ({rollout_steps}) and "
            f"be at most a minibatch's size ({minibatch_size})."
        )
    return length


def shared_keys(agent: Any) -> dict[str, Key]:
    """The keys that can change in both PPO and A2C."""
    return {
        **agent.advantages.changeable_keys(),
        **optimizer_keys(agent.optimizer),
        # Annealing may take a coefficient below 0, which the constructors refuse.
        **dict.fromkeys(("value_coef", "entropy_coef"), Key(check=checks.number)),
        "normalize_advantages": Key(),
    }


def shared_idle_keys(agent: Any) -> dict[str, str]:
    idle = {"gae_lambda": "with agent.rollout_steps=1"} if agent.needs.rollout_steps == 1 else {}
    if agent.critic.memory is None:
        idle |= dict.fromkeys(("sequence_length", "memory_head"), "with agent.memory=0")
    if not any(isinstance(module, GaussianHead) for module in agent.policy.modules()):
        idle["log_std_init"] = "without Box actions"
    return idle


def _filled(field: Tensor, valid: Tensor) -> Tensor:
    """Replaces masked samples with valid ones, since zeros would bias batch normalisation."""
    valid, places = valid.flatten(), torch.arange(valid.numel(), device=valid.device)
    real = valid.long().argsort(descending=True, stable=True)[places % valid.sum().clamp_min(1)]
    return field.flatten(0, 2)[places.where(valid, real)].view_as(field)
