"""Networks that only teams need."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from rl.nets.mlp import MLP, Net


class PerAgent(nn.Module):
    """A separate network for each agent. Inputs and outputs are [..., agent, feature]."""

    def __init__(self, net: Net, count: int, *sizes: int, **keys: object) -> None:
        super().__init__()
        self.members = nn.ModuleList(net(*sizes, **keys) for _ in range(count))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([net(own) for net, own in zip(self.members, inputs.unbind(-2), strict=True)], -2)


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
