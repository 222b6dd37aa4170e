"""A network that takes `copies` and `output_gain`, as release 0.1 asked."""

import torch
from torch import nn


class Wide(nn.Module):
    def __init__(self, inputs, outputs, copies=None, output_gain=None, width=8):
        super().__init__()
        self.copies = copies
        self.nets = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))
            for _ in range(copies or 1)
        )
        for net in self.nets:
            net[-1].weight.data.mul_(output_gain or 1.0)

    def forward(self, inputs):
        outputs = [net(inputs) for net in self.nets]
        return torch.stack(outputs) if self.copies else outputs[0]
