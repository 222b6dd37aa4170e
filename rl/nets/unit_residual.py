"""FlashSAC's network (2026): residual blocks with batch normalisation, whose weights keep a fixed norm."""

import math

import torch
from torch import Tensor, nn

from rl.core.checks import Count, checked
from rl.nets.layers import BatchNorm, reset_layers


class _Linear(nn.Module):
    """A linear map with no bias. Each output's weights have a norm of 1."""

    def __init__(self, inputs: int, outputs: int, copies: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((copies, inputs, outputs) if copies else (inputs, outputs)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for matrix in self.weight.view(-1, *self.weight.shape[-2:]):
            nn.init.orthogonal_(matrix)
        _rescale(1.0, -2, self.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight


class UnitResidual(nn.Module):
    """A normalised embedding, `blocks` that each add an MLP four times as wide, an RMS norm, and a head.

    With `copies` it is that many independent networks, as `MLP` is. An agent that calls `project` after each
    step keeps the weights' norms fixed. With any other agent they only start so.
    """

    @checked
    def __init__(
        self, inputs: int, outputs: int, copies: int | None = None, width: Count = 128, blocks: Count = 2
    ) -> None:
        super().__init__()

        def layer(fan_in: int, fan_out: int) -> list[nn.Module]:
            return [_Linear(fan_in, fan_out, copies), BatchNorm(fan_out, copies), nn.ReLU()]

        leading = (copies, 1) if copies else ()
        self._copies = copies
        self.embedding = nn.Sequential(BatchNorm(inputs, copies), _Linear(inputs, width, copies))
        self.blocks = nn.ModuleList(
            nn.Sequential(*layer(width, 4 * width), *layer(4 * width, width)) for _ in range(blocks)
        )
        self.gain = nn.Parameter(torch.ones(*leading, width))
        self.head = _Linear(width, outputs, copies)
        self.bias = nn.Parameter(torch.zeros(*leading, outputs))

    def reset_parameters(self) -> None:
        reset_layers(self)
        nn.init.ones_(self.gain)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.reshape(-1, inputs.shape[-1])
        x = self.embedding(x.expand(self._copies, -1, -1) if self._copies else x)
        for block in self.blocks:
            x = x + block(x)
        x = x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()
        outputs: Tensor = self.head(x * self.gain) + self.bias
        return outputs.unflatten(-2, inputs.shape[:-1])


@torch.no_grad()
def project(net: nn.Module) -> None:
    """Gives the parameters of each `UnitResidual` in `net` their first norms. The head's bias is free."""
    for each in (module for module in net.modules() if isinstance(module, UnitResidual)):
        for module in each.modules():
            if isinstance(module, _Linear):
                _rescale(1.0, -2, module.weight)
            elif isinstance(module, BatchNorm):
                _rescale(math.sqrt(module.gain.shape[-1]), -1, module.gain, module.bias)
        _rescale(math.sqrt(each.gain.shape[-1]), -1, each.gain)


def _rescale(norm: float, axis: int, *parameters: Tensor) -> None:
    """Gives the parameters this joint norm along the axis. Frozen ones keep their bits."""
    if all(each.requires_grad for each in parameters):
        squares = sum(((each * each).sum(axis, keepdim=True) for each in parameters), 1e-16)
        for each in parameters:
            each.mul_(norm * squares**-0.5)
