"""A slowly following copy of a network."""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError


class Target(nn.Module):
    """It stays in evaluation mode."""

    is_target = True

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.net.parameters(), source.parameters(), strict=True))
        self._source = (source,)  # In a tuple, or it would become a part of this module.
        self._has_buffers = any(True for _ in source.buffers())
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.net(*inputs)
        return outputs

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """Move the share `tau` of the way to the source. Buffers, running means already, are copied."""
        for own, source in self._pairs:
            own.lerp_(source, tau)
        if self._has_buffers:
            for own_buffer, buffer in zip(self.net.buffers(), self._source[0].buffers(), strict=True):
                own_buffer.copy_(buffer)


def refuse_stale_targets(agent: nn.Module) -> None:
    """A subclass may have replaced or grown a network after its target was copied from it."""
    present = set(map(id, agent.parameters()))
    for name, module in agent.named_modules():
        if isinstance(module, Target):
            followed = [id(source) for _, source in module._pairs]
            if followed != list(map(id, module._source[0].parameters())) or not present.issuperset(followed):
                raise ConfigError(
                    f"The agent's {name} is a copy of a network that has since been changed or replaced. "
                    f"After the change, set self.{name} = Target(network)."
                )
