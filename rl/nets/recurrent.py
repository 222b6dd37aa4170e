"""Memory for a Q-network, which is replayed from stored states (Kapturowski et al., 2019)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.core.rows import FINAL, Tensors, Windows
from rl.nets.mlp import MLP, Net


class Remembered(NamedTuple):
    """A memory's state, in a type of its own, so that an observation's features cannot pass for one."""

    state: Tensor


class Recurrent(nn.Module):
    """`net`, a GRU of `size`, and a linear layer. `forward` is only that last layer.

    `each` may turn the network's parts into one for each agent.
    """

    def __init__(
        self, net: Net, inputs: int, outputs: int, size: int, each: Callable[[Net], Net] = lambda net: net
    ) -> None:
        super().__init__()
        self.size, linear = size, each(partial(MLP, hidden=[]))
        self.body, self.head = each(net)(inputs, size), linear(size, outputs)
        # A GRU's two products are apart, so that the first can take a whole window at once.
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
        """The next carry, as `nn.GRUCell` has it."""
        (given, new), (own, kept) = (g.split(2 * self.size, -1) for g in (gates, self.from_carry(carry)))
        reset, update = (given + own).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(new, reset, kept).tanh()
        return torch.addcmul(candidate, update, carry - candidate)

    def replayed(self, windows: Windows, encoder: nn.Module, burn_in: int) -> Tensors:
        """The state that leaves each row after the burn-in, as the field `memory`, and for `final` fields."""
        fields, features = windows.observations, encoder(windows.observations)
        carry, starts = fields["carry.q"][0], windows.starts.unsqueeze(-1)
        if burn_in:
            with torch.no_grad():
                for time, gates in enumerate(self.gates(features[:burn_in])):
                    after = self.step(gates, carry.masked_fill(starts[time], 0))
                    carry = after.where(windows.stored[time].unsqueeze(-1), carry)
        leaving = []
        for gates, start in zip(
            self.gates(features[burn_in:]).unbind(), starts[burn_in:].unbind(), strict=True
        ):
            leaving.append(carry := self.step(gates, carry.masked_fill(start, 0)))
        found = {"memory": torch.stack(leaving)}
        if FINAL in fields:  # A last observation follows the row before its own.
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
    """Notes on the memory which observations it has seen, for `refuse_changes`."""
    if "memory" in fields:
        vars(fields["memory"])["seen"] = {n: f for n, f in fields.items() if n.startswith("observation")}
    return fields


def refuse_changes(fields: Tensors) -> None:
    """A loss that changes its observations would otherwise go on reading the memory of the old ones."""
    seen = vars(fields["memory"]).get("seen") if "memory" in fields else None
    if seen is None or any(fields.get(name) is not field for name, field in seen.items()):
        raise ConfigError(
            "With agent.memory, the network has read the observations before the loss gets them, so a loss "
            "cannot change them. Override remembered(windows), and pass the changed windows up."
        )
