"""A slowly following copy of a network."""

import copy

import torch
from torch import Tensor, nn


class Target(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.net.parameters(), source.parameters(), strict=True))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.net(inputs)
        return outputs

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """Move the share `tau` of the way to the source."""
        for own, source in self._pairs:
            own.lerp_(source, tau)
