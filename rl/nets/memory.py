"""Memory across the steps of an episode."""

import torch
from torch import Tensor, nn

from rl.nets.mlp import MLP


class Memory(nn.Module):
    """A GRU whose inputs and carry have `size` numbers, and a linear layer after it."""

    def __init__(self, size: int, outputs: int, output_gain: float) -> None:
        super().__init__()
        self.cell = nn.GRUCell(size, size)
        for parameter in self.cell.parameters():
            (nn.init.orthogonal_ if parameter.ndim == 2 else nn.init.zeros_)(parameter)
        self.head = MLP(size, outputs, output_gain=output_gain, hidden=[])

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(*shape, self.cell.hidden_size, device=self.cell.weight_hh.device)

    def step(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs and the next carry, for any leading axes."""
        carry = self._next(inputs, carry)
        return self.head.forward(carry), carry

    def _next(self, inputs: Tensor, carry: Tensor) -> Tensor:
        return self.cell.forward(inputs.flatten(0, -2), carry.flatten(0, -2)).view_as(carry)

    def forward(
        self, inputs: Tensor, carry: Tensor, starts: Tensor, axis: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Outputs along the time `axis`, and the carry entering each step: empty where `starts` is set."""
        entering, leaving = [], []
        for now, start in zip(inputs.unbind(axis), starts.unsqueeze(-1).unbind(axis), strict=True):
            entering.append(carry.masked_fill(start, 0))
            leaving.append(carry := self._next(now, entering[-1]))
        return self.head.forward(torch.stack(leaving, axis)), entering
