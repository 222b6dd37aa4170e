"""Convolutions over each image, then an MLP over their outputs and other features."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from rl.core import checks
from rl.core.checks import (
    checked,
)
from rl.core.errors import ArgumentError, ConfigError
from rl.nets.layers import LayerNorm, initialize, orthogonal, reset_layers
from rl.nets.mlp import MLP
from rl.nets.preprocessor import Image, NoImages


def _convolutions(name: str, value: Any) -> list[list[int]]:
    lists = (list, tuple)
    if not isinstance(value, lists) or any(not isinstance(each, lists) or len(each) != 3 for each in value):
        raise ArgumentError(f"{name} must be a list of [channels,kernel,stride], not {value!r}.")
    return [[checks.whole(name, number) for number in layer] for layer in value]


class CNN(nn.Module):
    """It has the inputs, outputs and arguments of `MLP`. Each image gets separate convolutions.

    A convolution is [channels, kernel, stride], followed by a ReLU. The defaults are those of Mnih et
    al. (2015). A "layer" `normalization` also applies to the convolutions; other extra layers do not.
    """

    @checked
    def __init__(
        self,
        inputs: int,
        outputs: int,
        copies: int | None = None,
        output_gain: float | None = None,
        images: Sequence[Image] = (),
        convolutions: Annotated[Sequence[Sequence[int]], _convolutions] = (
            (32, 8, 4),
            (64, 4, 2),
            (64, 3, 1),
        ),
        hidden: Sequence[int] = (512,),
        activation: str = "relu",
        normalization: str = "none",
        dropout: float = 0.0,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        if not images and not isinstance(images, NoImages):
            raise ConfigError("A convolutional network needs images, and it would see none. Use net=mlp.")
        self._copies = copies
        self._sizes: list[int] = []  # They alternate: other features, an image, ...
        for start, shape in images:
            self._sizes += [start - sum(self._sizes), math.prod(shape)]
        self._sizes.append(inputs - sum(self._sizes))
        if self._sizes[-1] < 0:
            raise ConfigError(
                f"A convolutional network got {inputs} inputs, too few for its images. Build it for the "
                "features of the entries in agent.actor_keys, or as critic_net of those in agent.critic_keys."
            )
        self.towers, self.mlps = nn.ModuleList(), nn.ModuleList()
        for _ in range(copies or 1):
            towers = [
                _Tower(shape, convolutions, output_gain is not None, normalization == "layer")
                for _, shape in images
            ]
            size = sum(self._sizes[::2]) + sum(tower.size for tower in towers)
            self.towers.append(nn.ModuleList(towers))
            self.mlps.append(
                MLP(size, outputs, None, output_gain, hidden, activation, normalization, dropout, noise)
            )

    def reset_parameters(self) -> None:
        reset_layers(self)

    def forward(self, inputs: Tensor) -> Tensor:
        parts = inputs.split(self._sizes, -1)
        others, outputs = [part for part in parts[::2] if part.shape[-1]], []
        for towers, mlp in zip(self.towers, self.mlps, strict=True):
            seen = [tower(image) for tower, image in zip(towers.children(), parts[1::2], strict=True)]
            outputs.append(mlp(torch.cat(seen + others, -1)))
        return torch.stack(outputs) if self._copies else outputs[0]


class _Tower(nn.Module):
    """The convolutions of one image, [..., height, width] or [..., height, width, colour].

    Axes in front, such as a stack's frames, count as further channels.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        convolutions: Sequence[Sequence[int]],
        is_orthogonal: bool,
        normalized: bool,
    ) -> None:
        super().__init__()
        *stack, height, width, colours = shape if _has_colour_last(shape) else (*shape, 1)
        self._shape = (math.prod(stack), height, width, colours)
        channels, self.layers = math.prod(stack) * colours, nn.Sequential()
        for filters, kernel, stride in convolutions:
            if kernel > min(height, width):
                raise ArgumentError(
                    f"convolutions has a kernel of {kernel} where an image of shape {shape} has shrunk to "
                    f"{height}x{width}. Use net=cnn_small, or smaller kernels and strides."
                )
            convolution = nn.Conv2d(channels, filters, kernel, stride)
            if is_orthogonal:
                initialize(convolution, partial(orthogonal, gain=math.sqrt(2)))
            self.layers.extend(nn.Sequential(convolution, *[_OverChannels(filters)] * normalized, nn.ReLU()))
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.size = channels * height * width

    def forward(self, flat: Tensor) -> Tensor:
        # Channels stay last in memory, which is where convolutions are fastest.
        images = flat.reshape(-1, *self._shape).movedim(1, 3).flatten(3).contiguous().movedim(3, 1)
        return self.layers(images).movedim(1, 3).reshape(*flat.shape[:-1], self.size)


class _OverChannels(LayerNorm):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.movedim(1, 3)).movedim(3, 1)


def _has_colour_last(shape: tuple[int, ...]) -> bool:
    """Two equal adjacent axes are height and width. Otherwise colour is last if that axis is shortest."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first == middle if middle in (first, last) else last <= min(first, middle)
