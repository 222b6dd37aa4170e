"""Networks that only teams need."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from rl.nets.memory import Memory
from rl.nets.mlp import MLP, Net


class PerAgent(nn.Module):
    """A separate network for each agent. Inputs and outputs are [..., agent, feature]."""

    def __init__(self, net: Net, count: int, *sizes: int, **keys: object) -> None:
        super().__init__()
        self.members = nn.ModuleList(net(*sizes, **keys) for _ in range(count))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([net(own) for net, own in zip(self.members, inputs.unbind(-2), strict=True)], -2)


class PerAgentMemory(Memory):
    """A separate memory for each agent. The rows of a batch go through the agents in turn."""

    def __init__(self, members: list[Any]) -> None:
        super().__init__(members[0].size, members[0].carry_size, members[0].span)
        self.members = nn.ModuleList(members)

    def forward(self, inputs: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        shares = zip(self.members, self._split(inputs, 0), self._split(carry, 0), strict=True)
        return self._joined([member(*own) for member, *own in shares], 0)

    def unroll(self, inputs: Tensor, carry: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._split(inputs, 1), self._split(carry, 0), self._split(starts, 1)
        shares: Any = zip(self.members, *parts, strict=True)
        return self._joined([member.unroll(*own) for member, *own in shares], 1)

    def _split(self, field: Tensor, axis: int) -> tuple[Tensor, ...]:
        return field.unflatten(axis, (-1, len(self.members))).unbind(axis + 1)

    def _joined(self, results: list[tuple[Tensor, Tensor]], axis: int) -> tuple[Tensor, Tensor]:
        outputs, carries = (torch.stack(parts, axis + 1) for parts in zip(*results, strict=True))
        return outputs.flatten(axis, axis + 1), carries.flatten(axis, axis + 1)


class Mixer(nn.Module):
    """The team's value [..., 1]. It never falls as an agent's utility rises (Rashid et al., 2018).

    Its weights come from hypernetworks that read the global state.
    """

    def __init__(self, state: int, agents: int, size: int, hidden: int) -> None:
        super().__init__()
        self.first = MLP(state, agents * size, hidden=[hidden], activation="relu")
        self.first_bias = MLP(state, size, hidden=[])
        self.second = MLP(state, size, hidden=[hidden], activation="relu")
        self.second_bias = MLP(state, 1, hidden=[size], activation="relu")

    def forward(self, utilities: Tensor, state: Tensor) -> Tensor:
        """`utilities` are [..., agent], and the state's features [..., 1, feature]."""
        state = state.squeeze(-2)
        weights = self.first(state).abs().unflatten(-1, (utilities.shape[-1], -1))
        hidden = elu((utilities.unsqueeze(-1) * weights).sum(-2) + self.first_bias(state))
        values: Tensor = (hidden * self.second(state).abs()).sum(-1, keepdim=True) + self.second_bias(state)
        return values
