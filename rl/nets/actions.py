"""From a network's outputs to actions, and from those to what the env accepts.

A policy's actions are flat, [..., part]: floats where -1 and 1 are the bounds of a Box, and
otherwise choices counted from 0.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Generator, Tensor, nn

from rl.core import checks
from rl.core.bounds import is_bounded, is_read_by_dtype, nearest_to_zero
from rl.core.errors import ConfigError
from rl.core.layout import Layout
from rl.core.rows import Tensors
from rl.core.spaces import MASK
from rl.core.spec import EnvSpec
from rl.ops import distributions

NEVER = -1e30  # A forbidden choice's logit or value. With -inf, entropies would be NaN.


def refuse_actions(agent: str, space: Space[Any], handles: str, instead: str) -> ConfigError:
    return ConfigError(
        f"agent {agent} cannot handle the env's action space {space}: it needs {handles}. {instead}"
    )


def discrete_choices(agent: str, space: Space[Any], team: bool = False) -> int:
    """How many actions there are, for an agent that takes only Discrete ones."""
    if not isinstance(space, spaces.Discrete):
        others = "agent=sac or agent=ppo" if isinstance(space, spaces.Box) else "agent=ppo"
        raise refuse_actions(agent, space, "Discrete actions", f"Try {'agent=mappo' if team else others}.")
    return int(space.n)


def bounded_box(agent: str, space: Space[Any], team: bool = False, others: str = "") -> spaces.Box:
    """`others` are the agents to suggest, if not the usual ones."""
    if not isinstance(space, spaces.Box) or not is_bounded(space).all():
        usual = "agent=dqn, agent=sac or agent=ppo" if isinstance(space, spaces.Discrete) else "agent=ppo"
        others = others or usual
        bounds = "Give it bounds (env.action_bound=1 for mjlab and isaaclab), or try"
        fix = f"{bounds if isinstance(space, spaces.Box) else 'Try'} {'agent=mappo' if team else others}."
        raise refuse_actions(agent, space, "a Box with finite bounds", fix)
    return space


class BoxScaler(nn.Module):
    """Maps [-1, 1] to the env's bounds and clips. Unbounded parts keep their scale.

    A half-bounded part whose range excludes 0 is offset by its bound.
    """

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size, self._shape = int(space.low.size), space.shape
        self._rounds = space.low.dtype.kind != "f"
        bounded, start = is_bounded(space).ravel(), nearest_to_zero(space).ravel()
        # Whole numbers are rounded as steps from a base, which is exact and alike at any offset.
        base = np.zeros(self.size, np.int64)
        if self._rounds and not is_read_by_dtype(space):
            base = np.where(bounded, space.low.ravel(), start).astype(np.int64)
        low, high, start = (
            (each.ravel().astype(object) - base.astype(object)).astype(np.float64)
            for each in (space.low, space.high, start)
        )
        ends = np.where(bounded, low, start - 1), np.where(bounded, high, start + 1)
        # In the space's own precision, or rounding could step over a bound.
        self._dtype = torch.float32 if space.low.dtype in (np.float16, np.float32) else torch.float64
        table = np.stack([(ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2, low, high])
        self._table = (*torch.tensor(table, dtype=self._dtype).unbind(), torch.tensor(base))

    def _apply(self, fn: Any, recurse: bool = True) -> "BoxScaler":
        self._table = tuple(map(fn, self._table))  # Not buffers: those are slow to look up.
        return self

    def forward(self, actions: Tensor) -> Tensor:
        centre, radius, low, high, base = self._table
        scaled = torch.addcmul(centre, radius, actions).clamp(low, high)
        if self._rounds:
            scaled = scaled.round().long() + base
        return scaled if len(self._shape) == 1 else scaled.reshape(actions.shape[:-1] + self._shape)

    def inverse(self, env_actions: Tensor) -> Tensor:
        """The policy's flat actions that give these. A part whose bounds are equal becomes 0."""
        centre, radius, _, _, base = self._table
        flat = env_actions.reshape(*env_actions.shape[: env_actions.ndim - len(self._shape)], self.size)
        flat = flat.long() - base if self._rounds else flat
        return ((flat - centre) / radius.where(radius > 0, 1.0)).float()


class ChoiceScaler(nn.Module):
    """Gives choices the space's shape and start."""

    starts: Tensor

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self._shape = space.shape or ()
        starts = np.array(getattr(space, "start", 0), np.int64)
        self._shifts = bool(starts.any())
        self.register_buffer("starts", torch.tensor(starts), persistent=False)

    def forward(self, actions: Tensor) -> Tensor:
        shaped = actions.reshape(actions.shape[:-1] + self._shape)
        return shaped + self.starts if self._shifts else shaped

    def inverse(self, env_actions: Tensor) -> Tensor:
        """The policy's flat choices that give these."""
        choices = env_actions.long() - self.starts
        return choices.reshape(*choices.shape[: choices.ndim - len(self._shape)], math.prod(self._shape))


class GaussianHead(nn.Module):
    """A diagonal Gaussian whose deviation is learned but does not depend on the state."""

    squashed: Tensor | None  # The parts whose means pass through tanh. It is saved, if there are any.

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__()
        self.scaler = BoxScaler(space)
        self.size = self.scaler.size
        self.log_stds = nn.Parameter(torch.full((self.size,), log_std_init))
        self._log_std_init = log_std_init
        self._bounded = is_bounded(space).ravel().tolist()
        self.register_buffer("squashed", None)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_stds, self._log_std_init)

    def squash(self) -> None:
        """Keeps the means of the bounded parts within their bounds from now on."""
        if any(self._bounded):
            self.squashed = torch.tensor(self._bounded, device=self.log_stds.device)

    def means(self, outputs: Tensor) -> Tensor:
        return outputs if self.squashed is None else outputs.tanh().where(self.squashed, outputs)

    def clipped(self, actions: Tensor) -> Tensor:
        """The actions that the env gets, in the units of a policy that squashes."""
        return actions if self.squashed is None else actions.clamp(-1, 1).where(self.squashed, actions)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.size, generator=generator, device=generator.device)

    def actions(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        means = self.means(outputs)
        return means if noise is None else torch.addcmul(means, self.log_stds.exp(), noise)

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies."""
        log_stds = self.log_stds
        log_probs = distributions.gaussian_log_probs(self.means(outputs), log_stds, actions)
        return log_probs, distributions.gaussian_entropies(log_stds).expand_as(log_probs)

    def distribution(self, outputs: Tensor) -> Tensor:
        """What `kl` needs of an earlier policy: the means, then the log deviations."""
        return torch.cat([self.means(outputs), self.log_stds.expand_as(outputs)], -1)

    def kl(self, old: Tensor, outputs: Tensor) -> Tensor:
        """KL(old || this). Every head reads `old` from its start, and ignores any further columns."""
        old_means, old_log_stds = old[..., : 2 * self.size].chunk(2, -1)
        return distributions.gaussian_kl(old_means, old_log_stds, self.means(outputs), self.log_stds)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any) -> None:
        """PPO builds a head that does not squash, also where it has inherited one that does.

        This is no hook, because a policy's saved structure cannot hold one.
        """
        if f"{prefix}squashed" in state_dict and self.squashed is None:
            self.squash()
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)


class CategoricalHead(nn.Module):
    """An independent categorical for each part of a Discrete, MultiDiscrete or MultiBinary."""

    absent: Tensor

    def __init__(self, space: Space[Any], counts: list[int]) -> None:
        super().__init__()
        self.scaler = ChoiceScaler(space)
        self._table = (len(counts), max(counts))
        self.size = len(counts) * max(counts)
        self._ragged = min(counts) < max(counts)
        absent = torch.arange(max(counts)) >= torch.tensor(counts).unsqueeze(-1)
        self.register_buffer("absent", absent, persistent=False)

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.unflatten(-1, self._table)
        return logits.masked_fill(self.absent, NEVER) if self._ragged else logits

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        uniforms = torch.rand(*shape, *self._table, generator=generator, device=generator.device)
        return distributions.gumbel(uniforms)

    def actions(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        logits = self._logits(outputs)
        return (logits if noise is None else logits + noise).argmax(-1)

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies."""
        return distributions.categorical(self._logits(outputs), actions)

    def distribution(self, outputs: Tensor) -> Tensor:
        """What `kl` needs of an earlier policy: each choice's log-probability."""
        return self._logits(outputs).log_softmax(-1).flatten(-2)

    def kl(self, old: Tensor, outputs: Tensor) -> Tensor:
        return distributions.categorical_kl(old[..., : self.size], self.distribution(outputs))


class ActionMask(nn.Module):
    """Which choices an observation allows. A part with no allowed choice counts as all allowed."""

    places: Tensor
    exists: Tensor

    def __init__(self, spec: EnvSpec, field: str) -> None:
        super().__init__()
        self.field, counts = field, torch.tensor(_counts(spec.action_space))
        shape, wanted = spec.observation_fields[field].space.shape, (int(counts.sum()),)
        if shape != wanted and spec.team is None:  # A team's masks are padded.
            raise ConfigError(
                f"The env's action_mask has shape {shape}, and {spec.action_space} needs {wanted}: one entry "
                "for each choice. If it is no mask, use agent.action_masks=false."
            )
        choices = torch.arange(int(counts.max()))
        self.register_buffer("exists", choices < counts.unsqueeze(-1), persistent=False)
        places = ((counts.cumsum(0) - counts).unsqueeze(-1) + choices) * self.exists
        self.register_buffer("places", places.flatten(), persistent=False)

    def forward(self, fields: Tensors) -> Tensor:
        """True for each allowed choice, in the layout of a head's outputs."""
        allowed = (fields[self.field].index_select(-1, self.places) != 0).unflatten(-1, self.exists.shape)
        allowed = allowed & self.exists
        return (allowed | ~allowed.any(-1, keepdim=True)).flatten(-2)


def action_mask(spec: EnvSpec, wanted: bool) -> ActionMask | None:
    """A team's masks always count, since they also hide the padding of its smaller action spaces."""
    field = spec.mask_field
    masks = [name for name in spec.observation_fields if name.startswith(f"observation[{MASK!r}]")]
    if wanted and masks and spec.action_layout.nested:
        raise ConfigError(
            "An action mask cannot serve Dict or Tuple actions. Make the choices one MultiDiscrete, or "
            "ignore the mask with agent.action_masks=false."
        )
    return ActionMask(spec, field) if field and (checks.flag("action_masks", wanted) or spec.team) else None


def _counts(space: Space[Any]) -> list[int]:
    """The number of choices in each part; empty for continuous actions."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel().tolist())
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


class NestedScaler(nn.Module):
    """Scales each part of a Dict or Tuple action for its space, and joins the parts as float64."""

    def __init__(self, heads: Sequence[GaussianHead | CategoricalHead], widths: list[int]) -> None:
        super().__init__()
        self.parts, self._widths = nn.ModuleList(head.scaler for head in heads), widths

    def forward(self, actions: Tensor) -> Tensor:
        pairs = zip(self.parts, actions.split(self._widths, -1), strict=True)
        parts = [scaler(own.long() if isinstance(scaler, ChoiceScaler) else own) for scaler, own in pairs]
        return torch.cat([part.reshape(*actions.shape[:-1], -1).double() for part in parts], -1)

    def inverse(self, env_actions: Tensor) -> Tensor:
        """The policy's actions that give these joined ones."""
        pairs: Any = zip(self.parts, env_actions.split(self._widths, -1), strict=True)
        parts = [scaler.inverse(own.reshape(own.shape[:-1] + scaler._shape)) for scaler, own in pairs]
        return torch.cat([part.float() for part in parts], -1)


class NestedHead(nn.Module):
    """An independent distribution for each part of a Dict or Tuple. Choices are stored as floats."""

    def __init__(self, heads: Sequence[GaussianHead | CategoricalHead], widths: list[int]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(heads)
        self._widths, self._sizes = widths, [head.size for head in heads]
        self.scaler, self.size = NestedScaler(heads, widths), sum(self._sizes)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.cat([head.noise(shape, generator).reshape(*shape, -1) for head in self.parts], -1)

    def actions(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        chosen, noises = [], None if noise is None else noise.split(self._sizes, -1)
        for place, (head, own) in enumerate(zip(self.parts, outputs.split(self._sizes, -1), strict=True)):
            own_noise = None if noises is None else noises[place]
            if own_noise is not None and isinstance(head, CategoricalHead):
                own_noise = own_noise.unflatten(-1, (self._widths[place], -1))
            chosen.append(head.actions(own, own_noise).float())
        return torch.cat(chosen, -1)

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        each = zip(self.parts, outputs.split(self._sizes, -1), actions.split(self._widths, -1), strict=True)
        pairs = [
            head.log_prob_and_entropy(own, taken.long() if isinstance(head, CategoricalHead) else taken)
            for head, own, taken in each
        ]
        log_probs, entropies = (torch.stack(parts).sum(0) for parts in zip(*pairs, strict=True))
        return log_probs, entropies

    def distribution(self, outputs: Tensor) -> Tensor:
        each = zip(self.parts, outputs.split(self._sizes, -1), strict=True)
        return torch.cat([head.distribution(own) for head, own in each], -1)

    def kl(self, old: Tensor, outputs: Tensor) -> Tensor:
        parts = []
        for head, own in zip(self.parts, outputs.split(self._sizes, -1), strict=True):
            parts.append(head.kl(old, own))
            old = old[..., head.distribution(own).shape[-1] :]
        return torch.stack(parts).sum(0)


def stochastic_head(
    agent: str, space: Space[Any], log_std_init: float
) -> GaussianHead | CategoricalHead | NestedHead:
    layout = Layout(space)
    if not layout.leaves or not all(leaf.fixed for leaf in layout.leaves):
        handles = "Box, Discrete, MultiDiscrete or MultiBinary actions, or a Dict or Tuple of those"
        raise refuse_actions(agent, space, handles, "Wrap the env so that it takes one of these.")
    heads: list[GaussianHead | CategoricalHead] = [
        GaussianHead(own, log_std_init) if isinstance(own, spaces.Box) else CategoricalHead(own, _counts(own))
        for _, own, _ in layout.leaves
    ]
    if not layout.nested:
        return heads[0]
    return NestedHead(heads, [math.prod(leaf.space.shape or ()) for leaf in layout.leaves])
