"""From an observation's fields to one vector of features."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl.core.bounds import brightest, is_picture, is_read_by_dtype, needs_float64, origin
from rl.core.roles import roles_differ, seen_fields
from rl.core.rows import Tensors, valid_transitions
from rl.core.spec import EnvSpec
from rl.nets.normalizers import CLIP, Moments
from rl.system.distributed import all_reduce_sum

_PIECE = 2**24  # Features that `forward_in_chunks` makes at a time.
_CPU_SAMPLES = 2**12  # Many more outgrow the caches, and the system must clear new memory for each layer.


class Image(NamedTuple):
    """Where an image lies among the features, so that a convolutional network can find it."""

    start: int
    shape: tuple[int, ...]


class NoImages(tuple[Image, ...]):
    """The images of an actor that sees none while its critic does, or the reverse. A CNN is then its MLP."""


class Preprocessor(nn.Module):
    """Flattens and joins the fields: discrete ones as one-hot, and intensities scaled to [0, 1].

    A Box that lies far from 0 is counted from its nearer bound. With `normalize`, Box fields other than
    images of 0 to 255 are standardised and clipped. `agent_id` adds each slot's one-hot number, and `state`
    reads a team's global state instead. It has no parameters.

    It reads the entries in the spec's `actor_keys`, or with `critic` or `state`, those in its `critic_keys`.
    """

    ids: Tensor
    is_frozen = False  # Whether `observe` leaves the statistics alone.

    def __init__(
        self,
        spec: EnvSpec,
        normalize: bool,
        agent_id: bool = False,
        state: bool = False,
        center_images: bool = False,
        critic: bool = False,
    ) -> None:
        super().__init__()
        self.entries = spec.critic_keys if critic or state else spec.actor_keys  # None: all.
        fields = seen_fields(spec, self.entries, state)
        self._normalize, self._center_images = normalize, center_images
        self.parts = nn.ModuleList(_part(leaf.space, normalize, center_images) for leaf in fields.values())
        self._named: list[tuple[str, Any]] = list(zip(fields, self.parts, strict=True))
        self._with_ids = agent_id and spec.num_agents > 1
        self.register_buffer("ids", torch.eye(spec.num_agents), persistent=False)
        self.size, self.images = 0, []
        self.grids: list[Image] = []  # Other 2D fields, which a CNN reads if there is no image.
        for name, part in self._named:
            space = fields[name].space
            shape = space.shape or ()
            axes = len(shape) - (state and spec.joins_observations)  # As one agent sees it.
            if axes >= 2 and not isinstance(part, _OneHot):
                if axes > 2 or space.dtype == np.uint8:
                    self.images.append(Image(self.size, shape))
                elif not is_read_by_dtype(space):
                    (self.images if brightest(space) == 255 else self.grids).append(Image(self.size, shape))
            self.size += part.size
        self.size += spec.num_agents * self._with_ids
        self._apart = bool(self.images) or any(isinstance(part, _Pixels) for part in self.parts)

    def forward(self, fields: Tensors) -> Tensor:
        """[..., size], for fields with any leading axes."""
        return joined(self.segments(fields))

    def segments(self, fields: Tensors) -> list[Tensor]:
        """The pieces that `joined` turns into features. Images are still `uint8` here, to save memory."""
        segments = [part.forward(fields[name]) for name, part in self._named]
        if self._with_ids:
            segments.append(self.ids.expand(*segments[0].shape[:-1], -1))
        return segments if self._apart or len(segments) == 1 else [torch.cat(segments, -1)]

    @property
    def observes(self) -> bool:
        """Whether `observe` may do anything."""
        has_statistics = any(isinstance(part, (_Standardized, _Intensities)) for _, part in self._named)
        return has_statistics or getattr(self.observe, "__func__", None) is not Preprocessor.observe

    @property
    def is_blank(self) -> bool:
        """Whether the statistics have seen nothing yet."""
        seen = [part.moments.count for part in self.parts if isinstance(part, _Standardized)]
        return not any(seen + [part.reached for part in self.parts if isinstance(part, _Intensities)])

    def observe(self, rows: Tensors) -> None:
        """Add the observations that were acted on to the statistics."""
        for name, part in () if self.is_frozen else self._named:
            if isinstance(part, (_Standardized, _Intensities)):
                values, valid = rows[name][:-1], valid_transitions(rows)
                part.observe(values, valid if values.shape[2] == valid.shape[2] else valid.any(2))


def critics_encoder(spec: EnvSpec, actors: Preprocessor) -> Preprocessor | None:
    """A preprocessor like the actor's, for the critic's entries. None if both see the same entries."""
    if not roles_differ(spec):
        return None
    return Preprocessor(spec, actors._normalize, actors._with_ids, False, actors._center_images, critic=True)


def beside_state(encoder: Preprocessor, state: Preprocessor | None) -> dict[str, list[Image]]:
    """The keys for a `net` that reads the encoder's features, and the state's after them."""
    if state is None or not state.images:
        return {}
    return {"images": encoder.images + [Image(encoder.size + at, shape) for at, shape in state.images]}


def joined(segments: Sequence[Tensor]) -> Tensor:
    features = [segment / 255 if segment.dtype == torch.uint8 else segment for segment in segments]
    return features[0] if len(features) == 1 else torch.cat(features, -1)


def forward_in_chunks(net: nn.Module, segments: Sequence[Tensor]) -> Tensor:
    """The network's outputs for a whole round. A large one goes a few rows at a time, to bound the memory."""
    first = segments[0]
    if not all(segment.is_floating_point() for segment in segments):
        rows = max(_PIECE // sum(segment[0].numel() for segment in segments), 1)
    elif first.is_cpu and (samples := first.shape[:-1].numel()) > 4 * _CPU_SAMPLES:
        rows = max(_CPU_SAMPLES * len(first) // samples, 1)
    else:
        return net(joined(segments))
    return torch.cat([net(joined(piece)) for piece in zip(*(s.split(rows) for s in segments), strict=True)])


def _part(space: Space[Any], normalize: bool, center_images: bool) -> nn.Module:
    shape = space.shape or ()
    if isinstance(space, spaces.Discrete):
        return _OneHot(shape, np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(shape, space.nvec.ravel(), space.start.ravel())
    if (top := brightest(space)) and center_images:
        return _CenteredPixels(space, top)
    if is_picture(space):
        return _Pixels(shape)
    if top == 255 or (top and not normalize):
        return _Intensities(space, top)
    return _Standardized(space) if normalize and isinstance(space, spaces.Box) else _Numbers(space)


class _Field(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._rank, self.size = len(shape), math.prod(shape)

    def flat(self, values: Tensor) -> Tensor:
        if self._rank == 1:
            return values
        return values.flatten(-self._rank) if self._rank else values.unsqueeze(-1)


class _Numbers(_Field):
    origin: Tensor

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space.shape or ())
        self._dtype = torch.float64 if needs_float64(space) else torch.float32
        start = origin(space).ravel().astype(np.float64)
        self._has_origin = bool(start.any())
        if self._has_origin:
            self.register_buffer("origin", torch.tensor(start, dtype=self._dtype), persistent=False)

    def counted(self, values: Tensor) -> Tensor:
        """The flat values minus the origin. Zeros stay zeros, since they mark padding or an absent agent."""
        values = self.flat(values)
        if values.dtype == torch.float64:
            values = values.to(self._dtype)
        return (values - self.origin).where(values != 0, 0.0) if self._has_origin else values

    def forward(self, values: Tensor) -> Tensor:
        # Always a copy: a matmul's rounding can depend on alignment, which NumPy's memory lacks.
        return self.counted(values).to(torch.float32, copy=True)


class _Pixels(_Field):
    def forward(self, values: Tensor) -> Tensor:
        return self.flat(values)


class _Intensities(_Field):
    """Divides by the upper bound, unless the bound is far too high, as for a 0/1 board that declares 255.

    The divisor is then the least power of two that no value so far has exceeded.
    """

    ladder: Tensor
    reached: Tensor
    divisor: Tensor
    stretch: Tensor | None

    def __init__(self, space: Any, top: float) -> None:
        super().__init__(space.shape)
        self._top = top
        # An element with a lower bound than the others', such as a mask channel, is stretched to their range.
        stretch = torch.tensor(top / np.maximum(space.high.ravel(), 1), dtype=torch.float32)
        self.register_buffer(
            "stretch", stretch if (space.high != space.high.max()).any() else None, persistent=False
        )
        powers = [2.0**n for n in range(math.ceil(math.log2(top / 8)) + 1)]
        self.register_buffer("ladder", torch.tensor([0, *powers, top]), persistent=False)
        self.register_buffer("reached", torch.zeros(()))
        self.register_buffer("divisor", torch.tensor(top))

    def forward(self, values: Tensor) -> Tensor:
        return self._stretched(self.flat(values)).float() / self.divisor

    def _stretched(self, values: Tensor) -> Tensor:
        return values if self.stretch is None else values * self.stretch

    def observe(self, values: Tensor, valid: Tensor) -> None:
        values = self._stretched(values.reshape(-1, self.size))
        most = values.amax(-1).float().where(valid.flatten(), 0.0).max()
        exceeded = all_reduce_sum((most > self.ladder[:-1]).float()) > 0
        self.reached.copy_(self.reached.maximum((self.ladder[1:] * exceeded).max()))
        self.divisor.copy_(self.reached.where(self.reached > 0, self._top))


class _Standardized(_Numbers):
    shift: Tensor
    scale: Tensor

    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        self.moments = Moments((self.size,))
        self.register_buffer("shift", torch.zeros(self.size, dtype=self._dtype))
        self.register_buffer("scale", torch.ones(self.size))

    def forward(self, values: Tensor) -> Tensor:
        features = ((self.counted(values) - self.shift) * self.scale).clamp(-CLIP, CLIP)
        return features.float() if self._dtype == torch.float64 else features

    def observe(self, values: Tensor, valid: Tensor) -> None:
        self.moments.add(self.counted(values).reshape(-1, self.size), valid.flatten())
        self.shift.copy_(self.moments.mean)
        self.scale.copy_(self.moments.scale())


class _CenteredPixels(_Standardized):
    """Subtracts the mean image, leaving what moves. One scale serves all pixels, as most hardly vary."""

    def __init__(self, space: Space[Any], top: float) -> None:
        super().__init__(space)
        self.scale.fill_(1 / top)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        super().observe(values, valid)
        self.scale.copy_((self.moments.variance.mean() + 1).rsqrt())


class _OneHot(_Field):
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
