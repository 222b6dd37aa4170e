"""A slowly following copy of a network."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.system.authorship import is_shipped


class Target(nn.Module):
    """It stays in evaluation mode."""

    is_target = True

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.net.parameters(), source.parameters(), strict=True))
        self._source = (source,)  # In a tuple, or it would become a part of this module.
        self._has_buffers = any(True for _ in source.buffers())
        pairs = zip(self.net.modules(), source.modules(), strict=True)
        self._others = [pair for pair in pairs if _has_settings(pair[1])]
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

    def follow_attributes(self) -> None:
        """Once a round: the plain values that a network of the user's keeps, such as a dropout rate."""
        for own, source in self._others:
            for name, value in vars(source).items():
                if type(value) in (bool, int, float, str) and name != "training":
                    vars(own)[name] = value
                elif type(value) is Tensor and not value.requires_grad and value.layout == torch.strided:
                    _follow_tensor(own, name, value)


def _has_settings(module: nn.Module) -> bool:
    fixed = (nn.ParameterList, nn.ModuleList, nn.Sequential, nn.Linear, nn.Conv2d, nn.ReLU, nn.LayerNorm)
    return not is_shipped(type(module).__module__) and type(module) not in fixed


def _follow_tensor(own: nn.Module, name: str, value: Tensor) -> None:
    present: Any = vars(own).get(name)
    fits = type(present) is Tensor and (present.shape, present.dtype) == (value.shape, value.dtype)
    if fits and present.is_contiguous():
        present.detach().copy_(value)
    else:
        vars(own)[name] = value.clone(memory_format=torch.contiguous_format)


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
