"""The multilayer perceptron."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from rl.core import checks
from rl.core.checks import (
    NotNegative,
    between,
    checked,
    choice,
)
from rl.core.errors import ArgumentError
from rl.nets.layers import BatchRenorm, LayerNorm, WeightNoise, reset_layers

# What the `net` config group gives an agent. `rl.nets.factory.NetFactory` describes it.
Net = Callable[..., nn.Module]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, (list, tuple)):
        raise ArgumentError(f"{name} must be a list of widths, such as [64,64], not {value!r}.")
    return [checks.whole(name, width) for width in value]


Widths = Annotated[Sequence[int], _widths]
Normalization = Annotated[str, choice("none", "layer", "batch")]
Dropout = Annotated[float, between(0, 0.99)]


class _Extras(nn.Module):
    """The normalisation, weight noise and dropout around one linear layer."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        copies: int | None,
        hidden: bool,
        normalization: str,
        dropout: float,
        noise: float,
    ) -> None:
        super().__init__()
        self.before = BatchRenorm(inputs, copies) if normalization == "batch" else None
        self.noise = WeightNoise(inputs, outputs, noise, copies) if noise else None
        self.dropout = nn.Dropout(dropout) if hidden and dropout else None
        self.after = LayerNorm(outputs, copies) if hidden and normalization == "layer" else None

    def forward(self, layer: Callable[..., Tensor], bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        x = x if self.before is None else self.before(x)
        y = layer(bias, x, weight)
        y = y if self.noise is None else self.noise(x, y)
        y = y if self.dropout is None else self.dropout(y)
        return y if self.after is None else self.after(y)


class MLP(nn.Module):
    """Maps [..., inputs] to [..., outputs].

    With `copies` it is that many independent networks, run as one batched matmul, and maps to
    [copies, ..., outputs]. With `output_gain` the weights start orthogonal and the biases at 0, as
    is usual for policy gradients; otherwise both start as in `nn.Linear`.

    `dropout` and a "layer" `normalization` come before each activation, and a
    "batch" one before each linear layer. `noise` makes the layers noisy, and is their initial noise scale.
    """

    @checked
    def __init__(
        self,
        inputs: int,
        outputs: int,
        copies: int | None = None,
        output_gain: float | None = None,
        hidden: Widths = (64, 64),
        activation: Annotated[str, choice(*_ACTIVATIONS)] = "tanh",
        normalization: Normalization = "none",
        dropout: Dropout = 0.0,
        noise: NotNegative = 0.0,
    ) -> None:
        super().__init__()
        sizes = [inputs, *hidden, outputs]
        self._activation = activation
        self._copies, self._output_gain = copies, output_gain
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise(sizes):
            self.weights.append(torch.empty((copies, fan_in, fan_out) if copies else (fan_in, fan_out)))
            self.biases.append(torch.empty((copies, 1, fan_out) if copies else (fan_out,)))
        # A plain list, since looking a parameter up in a module takes as long as a small matmul.
        self._layers = list(zip(self.biases, self.weights, strict=True))
        self._plain = normalization == "none" and not dropout and not noise
        if not self._plain:
            self.extras = nn.ModuleList(
                _Extras(*pair, copies, depth < len(hidden), normalization, dropout, noise)
                for depth, pair in enumerate(itertools.pairwise(sizes))
            )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for depth, (bias, weight) in enumerate(self._layers, 1):
            if self._output_gain is None:
                bound = weight.shape[-2] ** -0.5
                weight.uniform_(-bound, bound)
                bias.uniform_(-bound, bound)
            else:
                bias.zero_()
                for matrix in weight if self._copies else [weight]:
                    nn.init.orthogonal_(
                        matrix, self._output_gain if depth == len(self._layers) else math.sqrt(2)
                    )
        reset_layers(self)

    def forward(self, inputs: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self._activation]
        layer = torch.baddbmm if self._copies else torch.addmm
        x = inputs if inputs.ndim == 2 else inputs.reshape(-1, inputs.shape[-1])
        if self._copies:
            x = x.expand(self._copies, -1, -1)
        for depth, (bias, weight) in enumerate(self._layers):
            x = activation(x) if depth else x
            x = layer(bias, x, weight) if self._plain else self.extras[depth].forward(layer, bias, x, weight)
        return x if inputs.ndim == 2 else x.unflatten(-2, inputs.shape[:-1])
