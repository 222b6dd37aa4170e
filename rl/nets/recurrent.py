"""Networks with a `Memory` before their last layer, and how a memory runs over windows of replay.

`MemoryHead` serves the on-policy agents, and `Recurrent` the Q-networks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl.core.agent import Needs
from rl.core.errors import ConfigError
from rl.core.rows import FINAL, Tensors, Windows
from rl.nets.memory import Memory, MemoryNet, build_memory, step, unroll
from rl.nets.mlp import MLP, Net, Widths
from rl.nets.teams import PerAgent, PerAgentMemory


class MemoryHead(nn.Module):
    """A memory of `size`, and an MLP after it: ReLU layers of the `hidden` widths, and a linear one."""

    def __init__(
        self,
        size: int,
        outputs: int,
        output_gain: float,
        memory_net: MemoryNet | None = None,
        hidden: Widths = (),
    ) -> None:
        super().__init__()
        self.cell = build_memory(memory_net, size)
        self.head = MLP(size, outputs, output_gain=output_gain, hidden=hidden, activation="relu")

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        carry: Tensor = self.head.biases[0].new_zeros(*shape, self.cell.carry_size)
        return carry

    def step(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs and the next carry, for any leading axes."""
        outputs, carry = step(self.cell, inputs, carry)
        return self.head.forward(outputs), carry

    def forward(self, inputs: Tensor, carry: Tensor, starts: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Outputs along the time `axis`, and the carries of `Memory.unroll`, whose time axis is 0."""
        outputs, carries = unroll(self.cell, inputs.movedim(axis, 0), carry, starts.movedim(axis, 0))
        return self.head.forward(outputs.movedim(0, axis)), carries


def with_windows(needs: Needs, memory: Memory, carry: str, length: int, burn_in: int) -> Needs:
    """The needs of a replay agent whose policy keeps this memory's carry under the name `carry`."""
    if memory.span is None:
        return needs._replace(window=length, burn_in=burn_in, carry_size=memory.carry_size)
    return needs._replace(window=length, burn_in=memory.span, unstored=(f"carry.{carry}",))


def idle_burn_in(needs: Needs) -> dict[str, str]:
    """For `idle_keys`, given the needs from `with_windows`."""
    why = f"with this memory_net, which reads all {needs.burn_in} steps of its span again"
    return {"burn_in": why} if needs.unstored else {}


def replay(
    memory: Memory,
    embed: Callable[[Tensor], Tensor],
    features: Callable[[Tensors], Tensor],
    windows: Windows,
    burn_in: int,
    carries: Tensor | None,
) -> Tensors:
    """The outputs for each row after the burn-in, as the fields `memory` and `final.memory`.

    The memory reads `embed(features(fields))`. It starts from the first of the stored `carries`, or empty.
    """
    fields, starts, seen = windows.observations, windows.starts, features(windows.observations)
    if carries is None:
        carry = seen.new_zeros(*starts.shape[1:], memory.carry_size)
        starts = torch.cat([starts[:1], starts[1:] | ~windows.stored[:-1]])
    else:
        carry = carries[0]
    with torch.no_grad():
        if burn_in and carries is None:
            carry = unroll(memory, embed(seen[:burn_in]), carry, starts[:burn_in])[1][-1]
        elif burn_in:  # The stored carry belongs to the first row that the buffer still holds.
            for time, inputs in enumerate(embed(seen[:burn_in])):
                _, after = step(memory, inputs, carry.masked_fill(starts[time].unsqueeze(-1), 0))
                carry = after.where(windows.stored[time].unsqueeze(-1), carry)
    outputs, before = unroll(memory, embed(seen[burn_in:]), carry, starts[burn_in:])
    if FINAL not in fields:
        return {"memory": outputs}
    # A final observation continues from the carry that its row's own observation discards.
    finals = {name: fields.get(f"{FINAL}.{name}", field)[burn_in:] for name, field in fields.items()}
    return {"memory": outputs, f"{FINAL}.memory": step(memory, embed(features(finals)), before[:-1])[0]}


class Remembered(NamedTuple):
    """A memory's outputs. The separate type lets `Recurrent` refuse an observation's features."""

    state: Tensor


class Recurrent(nn.Module):
    """A Q-network of `net`, a memory of `size`, and a linear layer. `forward` runs only the linear layer.

    It learns from stored states with a burn-in (Kapturowski et al., 2019). `each` wraps every part's factory,
    which lets VDN build a copy for each agent.
    """

    cell: Memory

    def __init__(
        self,
        net: Net,
        inputs: int,
        outputs: int,
        size: int,
        each: Callable[[Net], Net] = lambda net: net,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__()
        self.size, linear = size, each(partial(MLP, hidden=[]))
        self.body, self.head = each(net)(inputs, size), linear(size, outputs)
        if memory_net is None:
            self.from_inputs, self.from_carry = linear(size, 3 * size), linear(size, 3 * size)
            self.cell = _SplitGRU(size, self.from_carry)
        else:
            cell: Any = each(partial(build_memory, memory_net))(size)
            self.from_inputs = nn.Identity()
            self.cell = PerAgentMemory(list(cell.members)) if isinstance(cell, PerAgent) else cell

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
        """The memory's inputs."""
        gates: Tensor = self.from_inputs(self.body(features))
        return gates

    def step(self, gates: Tensor, carry: Tensor) -> Tensor:
        """The next carry."""
        return step(self.cell, gates, carry)[1]

    def replayed(self, windows: Windows, encoder: nn.Module, burn_in: int) -> Tensors:
        """The memory's outputs for each row after the burn-in, as the fields `memory` and `final.memory`."""
        return replay(self.cell, self.gates, encoder, windows, burn_in, windows.observations.get("carry.q"))


class _SplitGRU(Memory):
    """A Q-network's default GRU. Its inputs have passed its first product, which can cover a whole window.

    It has the equations of `GRU`, but other initial weights and rounding, on which stored runs depend.
    """

    def __init__(self, size: int, from_carry: nn.Module) -> None:
        super().__init__(size)
        self._from_carry = (from_carry,)  # In a tuple, since `Recurrent` has registered it.
        self._agents = len(from_carry.members) if isinstance(from_carry, PerAgent) else 1

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        gates = self._from_carry[0](carry.unflatten(0, (-1, self._agents))).flatten(0, 1)
        (x_gates, x_new), (h_gates, h_new) = (g.split(2 * self.size, -1) for g in (inputs, gates))
        reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(x_new, reset, h_new).tanh()
        carry = torch.addcmul(candidate, update, carry - candidate)
        return carry, carry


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
