"""A residual network in the style of SimBa (Lee et al., 2025)."""

from functools import partial
from typing import Annotated

from torch import Tensor, nn

from rl.core.checks import (
    Count,
    NotNegative,
    checked,
    choice,
)
from rl.nets.layers import BatchRenorm, NoisyLinear, initialize, orthogonal, reset_layers
from rl.nets.mlp import Dropout


def _kaiming(layer: nn.Linear) -> None:
    nn.init.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)


class Residual(nn.Module):
    """A linear embedding, `blocks` that each add an MLP of their normalised input, a last norm, and a head.

    Its norms are LayerNorms unless `normalization` is "batch". `dropout` is inside the blocks.
    """

    @checked
    def __init__(
        self,
        inputs: int,
        outputs: int,
        output_gain: float | None = None,
        width: Count = 128,
        blocks: Count = 1,
        normalization: Annotated[str, choice("layer", "batch")] = "layer",
        dropout: Dropout = 0.0,
        noise: NotNegative = 0.0,
    ) -> None:
        super().__init__()
        norm = nn.LayerNorm if normalization == "layer" else BatchRenorm
        linear = partial(NoisyLinear, scale=noise) if noise else nn.Linear
        self.embedding, self.blocks = linear(inputs, width), nn.ModuleList()
        for _ in range(blocks):
            wide, narrow = linear(width, 4 * width), linear(4 * width, width)
            self.blocks.append(nn.Sequential(norm(width), wide, nn.ReLU(), nn.Dropout(dropout), narrow))
            for layer in (wide, narrow):
                initialize(layer, _kaiming)
        self.norm, self.head = norm(width), linear(width, outputs)
        initialize(self.embedding, partial(orthogonal, gain=1.0))
        initialize(self.head, partial(orthogonal, gain=output_gain or 1.0))

    def reset_parameters(self) -> None:
        reset_layers(self)

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embedding(inputs)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))
