"""A memory of your own: the minimal GRU of Feng et al. (2024), whose gate reads only the inputs.

python train.py --config-dir examples env=cartpole_no_velocity memory_net=minimal_gru
"""

import torch
from torch import Tensor, nn

from rl.nets import Memory


class MinimalGRU(Memory):
    def __init__(self, size: int, units: int = 64) -> None:
        super().__init__(size, carry_size=units)
        self.write, self.read = nn.Linear(size, 2 * units), nn.Linear(size + units, size)

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        gate, candidate = self.write(inputs).chunk(2, -1)
        carry = carry + gate.sigmoid() * (candidate - carry)
        return self.read(torch.cat([inputs, carry], -1)).tanh(), carry
