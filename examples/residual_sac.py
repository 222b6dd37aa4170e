"""SAC with a residual LayerNorm critic and AdamW:

python train.py --config-dir examples env=pendulum agent=sac critic_net=residual optimizer=adamw
"""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def residual(inputs: int, outputs: int, width: int = 64, blocks: int = 1) -> nn.Module:
    body = [Block(width) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(inputs, width), *body, nn.LayerNorm(width), nn.Linear(width, outputs))
