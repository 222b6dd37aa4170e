"""From an observation's fields to one vector of features."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl.core.rows import Tensors, valid_transitions
from rl.core.spec import EnvSpec
from rl.nets.normalizers import CLIP, Moments


class Encoder(nn.Module):
    """Flattens and joins the fields: discrete ones as one-hot, `uint8` images divided by 255.

    With `normalize`, the other Box fields are standardised and clipped. It has no parameters.
    """

    def __init__(self, spec: EnvSpec, normalize: bool) -> None:
        super().__init__()
        fields = spec.observation_fields
        self.parts = nn.ModuleList(_part(leaf.space, normalize) for leaf in fields.values())
        self._named: list[tuple[str, Any]] = list(zip(fields, self.parts, strict=True))
        self.size: int = sum(part.size for _, part in self._named)

    def forward(self, fields: Tensors) -> Tensor:
        """[..., size], for fields with any leading axes."""
        features = [part.forward(fields[name]) for name, part in self._named]
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def observe(self, rows: Tensors) -> None:
        """Add the observations that were acted on to the statistics."""
        for name, part in self._named:
            if isinstance(part, _Standardized):
                part.observe(rows[name][:-1], valid_transitions(rows))


def _part(space: Space[Any], normalize: bool) -> nn.Module:
    shape = space.shape or ()
    if isinstance(space, spaces.Discrete):
        return _OneHot(shape, np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(shape, space.nvec.ravel(), space.start.ravel())
    if space.dtype == np.uint8 and len(shape) >= 2:
        return _Pixels(shape)
    return _Standardized(shape) if normalize and isinstance(space, spaces.Box) else _Numbers(shape)


class _Numbers(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._rank, self.size = len(shape), math.prod(shape)

    def flat(self, values: Tensor) -> Tensor:
        if self._rank == 1:
            return values
        return values.flatten(-self._rank) if self._rank else values.unsqueeze(-1)

    def forward(self, values: Tensor) -> Tensor:
        # Always a copy: a matmul's rounding can depend on alignment, which NumPy's memory lacks.
        return self.flat(values).to(torch.float32, copy=True)


class _Pixels(_Numbers):
    def forward(self, values: Tensor) -> Tensor:
        return self.flat(values).float() / 255


class _Standardized(_Numbers):
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.moments = Moments((self.size,))
        self.register_buffer("shift", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    def forward(self, values: Tensor) -> Tensor:
        return ((self.flat(values) - self.shift) * self.scale).clamp(-CLIP, CLIP)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        self.moments.add(values.reshape(-1, self.size), valid.flatten())
        self.shift.copy_(self.moments.mean)
        self.scale.copy_(self.moments.scale())


class _OneHot(_Numbers):
    owners: Tensor
    choices: Tensor

    def __init__(self, shape: tuple[int, ...], counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__(shape)
        ranges = [range(int(s), int(s) + int(n)) for s, n in zip(starts, counts, strict=True)]
        owners = [part for part, choices in enumerate(ranges) for _ in choices]
        self.size = len(owners)
        self.register_buffer("owners", torch.tensor(owners), persistent=False)
        self.register_buffer("choices", torch.tensor([c for r in ranges for c in r]), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (self.flat(values).index_select(-1, self.owners) == self.choices).float()
