"""A residual network in the style of SimBa (Lee et al., 2025)."""

from functools import partial

from torch import Tensor, nn

from rl.core import checks
from rl.nets.layers import BatchRenorm, NoisyLinear


class Residual(nn.Module):
    """A linear embedding, `blocks` that each add an MLP of their normalised input, a last norm, and a head.

    Its norms are LayerNorms unless `normalization` is "batch". `dropout` is inside the blocks.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        output_gain: float | None = None,
        width: int = 128,
        blocks: int = 1,
        normalization: str = "layer",
        dropout: float = 0.0,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        width, dropout = checks.whole("width", width), checks.number("dropout", dropout, 0, 0.99)
        norm = {"layer": nn.LayerNorm, "batch": BatchRenorm}[
            checks.one_of("normalization", normalization, ("layer", "batch"))
        ]
        linear = partial(NoisyLinear, scale=noise) if checks.number("noise", noise, 0) else nn.Linear
        self.embedding, self.blocks = linear(inputs, width), nn.ModuleList()
        for _ in range(checks.whole("blocks", blocks)):
            wide, narrow = linear(width, 4 * width), linear(4 * width, width)
            self.blocks.append(nn.Sequential(norm(width), wide, nn.ReLU(), nn.Dropout(dropout), narrow))
            for layer in (wide, narrow):
                nn.init.kaiming_normal_(layer.weight)
        self.norm, self.head = norm(width), linear(width, outputs)
        nn.init.orthogonal_(self.embedding.weight)
        nn.init.orthogonal_(self.head.weight, output_gain or 1.0)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embedding(inputs)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))
