"""Recurrent memory: a GRU between a network and its last layer, reset at each episode's start.

`Memory` serves the on-policy agents, and `Recurrent` the Q-networks. Both run over time through `unroll`.
They compute the same cell, but differ in initialisation and rounding, and stored runs depend on both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.core.rows import FINAL, Tensors, Windows
from rl.nets.mlp import MLP, Net


def unroll(
    cell: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, carry: Tensor, starts: Tensor, axis: int = 0
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `cell` along the time `axis`. Returns the carries that leave each step, and those that enter it.

    The entering carry is zeroed where `starts` is set.
    """
    entering, leaving = [], []
    for now, start in zip(inputs.unbind(axis), starts.unsqueeze(-1).unbind(axis), strict=True):
        entering.append(carry.masked_fill(start, 0))
        leaving.append(carry := cell(now, entering[-1]))
    return leaving, entering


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
        leaving, entering = unroll(self._next, inputs, carry, starts, axis)
        return self.head.forward(torch.stack(leaving, axis)), entering


class Remembered(NamedTuple):
    """A recurrent state. The separate type lets `Recurrent` refuse an observation's features."""

    state: Tensor


class Recurrent(nn.Module):
    """A Q-network of `net`, a GRU of `size`, and a linear layer. `forward` runs only the linear layer.

    It learns from stored states with a burn-in (Kapturowski et al., 2019). `each` wraps every part's factory,
    which lets VDN build a copy for each agent.
    """

    def __init__(
        self, net: Net, inputs: int, outputs: int, size: int, each: Callable[[Net], Net] = lambda net: net
    ) -> None:
        super().__init__()
        self.size, linear = size, each(partial(MLP, hidden=[]))
        self.body, self.head = each(net)(inputs, size), linear(size, outputs)
        # The GRU's two matrix products are separate, so that the inputs' one can cover a whole window.
        self.from_inputs, self.from_carry = linear(size, 3 * size), linear(size, 3 * size)

    def forward(self, memory: Any) -> Tensor:
        if not isinstance(memory, Remembered):
            raise ConfigError(
                "With agent.memory, a Q-network reads its memory, and this one was given an observation's "
                "features. In a loss, call q(self.features(observations)) and "
                "self.target(self.features(observations, for_target=True))."
            )
        outputs: Tensor = self.head(memory.state)
        return outputs

    def gates(self, features: Tensor) -> Tensor:
        gates: Tensor = self.from_inputs(self.body(features))
        return gates

    def step(self, gates: Tensor, carry: Tensor) -> Tensor:
        """The next carry, by the equations of `nn.GRUCell`."""
        (x_gates, x_new), (h_gates, h_new) = (
            g.split(2 * self.size, -1) for g in (gates, self.from_carry(carry))
        )
        reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(x_new, reset, h_new).tanh()
        return torch.addcmul(candidate, update, carry - candidate)

    def replayed(self, windows: Windows, encoder: nn.Module, burn_in: int) -> Tensors:
        """The state that leaves each row after the burn-in, as the fields `memory` and `final.memory`."""
        fields, features = windows.observations, encoder(windows.observations)
        carry, starts = fields["carry.q"][0], windows.starts.unsqueeze(-1)
        if burn_in:
            with torch.no_grad():
                for time, gates in enumerate(self.gates(features[:burn_in])):
                    after = self.step(gates, carry.masked_fill(starts[time], 0))
                    carry = after.where(windows.stored[time].unsqueeze(-1), carry)
        leaving, _ = unroll(self.step, self.gates(features[burn_in:]), carry, windows.starts[burn_in:])
        found = {"memory": torch.stack(leaving)}
        if FINAL in fields:  # A final observation continues from the state of the previous row.
            finals = {
                name.removeprefix(f"{FINAL}."): field[burn_in:]
                for name, field in fields.items()
                if name.startswith(FINAL)
            }
            found[f"{FINAL}.memory"] = self.step(
                self.gates(encoder(finals)), torch.stack([leaving[0], *leaving[:-1]])
            )
        return found


def memory_in(net: nn.Module) -> Recurrent | None:
    return next((module for module in net.modules() if isinstance(module, Recurrent)), None)


def sealed(fields: Tensors) -> Tensors:
    """Records on the `memory` field which observations it was computed from, for `refuse_changes`."""
    if "memory" in fields:
        vars(fields["memory"])["seen"] = {n: f for n, f in fields.items() if n.startswith("observation")}
    return fields


def refuse_changes(fields: Tensors) -> None:
    """Raises if a loss has replaced the observations, since the memory still reflects the old ones."""
    seen = vars(fields["memory"]).get("seen") if "memory" in fields else None
    if seen is None or any(fields.get(name) is not field for name, field in seen.items()):
        raise ConfigError(
            "With agent.memory, the network has read the observations before the loss gets them, so a loss "
            "cannot change them. Override remembered(windows), and pass the changed windows up."
        )
