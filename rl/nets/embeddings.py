"""Learned embeddings of states and actions, and the networks that read them (Fujimoto et al., 2023)."""

import torch
from torch import Tensor, nn

from rl.nets.mlp import MLP, Net


def average_l1_norm(values: Tensor) -> Tensor:
    return values / values.abs().mean(-1, keepdim=True).clamp_min(1e-8)


class Embeddings(nn.Module):
    """`of_action` learns to predict the next state's embedding."""

    def __init__(self, net: Net, features: int, actions: int, size: int) -> None:
        super().__init__()
        self.state, self.action = net(features, size), net(size + actions, size)

    def forward(self, features: Tensor) -> Tensor:
        return average_l1_norm(self.state(features))

    def of_action(self, embedding: Tensor, actions: Tensor) -> Tensor:
        return self.action(torch.cat([embedding, actions], -1))


class BesideEmbeddings(nn.Module):
    """A network over `count` embeddings and its own inputs, which it first brings to their size and scale."""

    def __init__(self, net: Net, inputs: int, outputs: int, size: int, count: int) -> None:
        super().__init__()
        self.projection, self.net = MLP(inputs, size, hidden=[]), net((1 + count) * size, outputs)

    def forward(self, inputs: Tensor, *embeddings: Tensor) -> Tensor:
        return self.net(torch.cat([average_l1_norm(self.projection(inputs)), *embeddings], -1))
