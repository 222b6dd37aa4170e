"""From a network's outputs to actions, and from those to what the env accepts.

A policy's actions are flat, [..., part]: floats where -1 and 1 are the bounds of a Box, and
otherwise choices counted from 0.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Generator, Tensor, nn

from rl.core.errors import ConfigError
from rl.ops import distributions


def is_bounded(space: spaces.Box) -> np.ndarray:
    """For each part. Many envs write "unbounded" as the largest float."""
    return np.asarray(np.maximum(np.abs(space.low * 1.0), np.abs(space.high * 1.0)) < np.float64(1e30))


def refuse_actions(agent: str, space: Space[Any], handles: str, instead: str) -> ConfigError:
    return ConfigError(
        f"agent {agent} cannot handle the env's action space {space}: it needs {handles}. {instead}"
    )


class BoxScaler(nn.Module):
    """Maps [-1, 1] to the env's bounds and clips. Parts that are unbounded keep their scale."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size, self._shape = int(space.low.size), space.shape
        self._rounds = space.low.dtype.kind != "f"
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        bounded = is_bounded(space).ravel()
        ends = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        # In the space's own precision, or rounding could step over a bound.
        self._dtype = torch.float32 if space.low.dtype in (np.float16, np.float32) else torch.float64
        table = np.stack([(ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2, low, high])
        self._table = torch.tensor(table, dtype=self._dtype).unbind()

    def _apply(self, fn: Any, recurse: bool = True) -> "BoxScaler":
        self._table = tuple(map(fn, self._table))  # Not buffers: those are slow to look up.
        return self

    def forward(self, actions: Tensor) -> Tensor:
        centre, radius, low, high = self._table
        scaled = torch.addcmul(centre, radius, actions).clamp(low, high)
        if self._rounds:
            scaled = scaled.round().long()
        return scaled if len(self._shape) == 1 else scaled.reshape(actions.shape[:-1] + self._shape)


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


class GaussianHead(nn.Module):
    """A diagonal Gaussian whose deviation is learned but does not depend on the state."""

    def __init__(self, space: spaces.Box, log_std_init: float) -> None:
        super().__init__()
        self.scaler = BoxScaler(space)
        self.size = self.scaler.size
        self.log_stds = nn.Parameter(torch.full((self.size,), log_std_init))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.size, generator=generator, device=generator.device)

    def actions(self, means: Tensor, noise: Tensor | None) -> Tensor:
        return means if noise is None else torch.addcmul(means, self.log_stds.exp(), noise)

    def judged(self, means: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies."""
        log_stds = self.log_stds
        log_probs = distributions.gaussian_log_probs(means, log_stds, actions)
        return log_probs, distributions.gaussian_entropies(log_stds).expand_as(log_probs)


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
        # Finite, so that an absent choice adds 0 and not NaN to the entropy.
        return logits.masked_fill(self.absent, -1e30) if self._ragged else logits

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        uniforms = torch.rand(*shape, *self._table, generator=generator, device=generator.device)
        return distributions.gumbel(uniforms)

    def actions(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        logits = self._logits(outputs)
        return (logits if noise is None else logits + noise).argmax(-1)

    def judged(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies."""
        return distributions.categorical(self._logits(outputs), actions)


def stochastic_head(agent: str, space: Space[Any], log_std_init: float) -> GaussianHead | CategoricalHead:
    if isinstance(space, spaces.Box):
        return GaussianHead(space, log_std_init)
    if isinstance(space, spaces.Discrete):
        return CategoricalHead(space, [int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return CategoricalHead(space, space.nvec.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return CategoricalHead(space, [2] * int(np.prod(space.shape)))
    handles = "Box, Discrete, MultiDiscrete or MultiBinary actions"
    raise refuse_actions(agent, space, handles, "Wrap the env so that it takes one of these.")
