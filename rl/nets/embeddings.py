"""Learned embeddings of states and actions, and the networks that read them (Fujimoto et al., 2023)."""

import torch
from torch import Tensor, nn

from rl.nets.mlp import MLP, Net
from rl.nets.target import Target


def average_l1_norm(values: Tensor) -> Tensor:
    return values / values.abs().mean(-1, keepdim=True).clamp_min(1e-8)


class Embeddings(nn.Module):
    """`forward` is the state embedding z = f(s). `of_action` is g(z, a), which learns to predict f(s')."""

    def __init__(self, net: Net, features: int, actions: int, size: int) -> None:
        super().__init__()
        self.state, self.action = net(features, size), net(size + actions, size)

    def forward(self, features: Tensor) -> Tensor:
        return average_l1_norm(self.state(features))

    def of_action(self, embedding: Tensor, actions: Tensor) -> Tensor:
        return self.action(torch.cat([embedding, actions], -1))


class BesideEmbeddings(nn.Module):
    """A network that reads `count` embeddings, and inputs projected to an embedding's size and scale."""

    def __init__(self, net: Net, inputs: int, outputs: int, size: int, count: int) -> None:
        super().__init__()
        self.projection, self.net = MLP(inputs, size, hidden=[]), net((1 + count) * size, outputs)

    def forward(self, inputs: Tensor, *embeddings: Tensor) -> Tensor:
        return self.net(torch.cat([average_l1_norm(self.projection(inputs)), *embeddings], -1))


class CriticsEmbeddings(nn.Module):
    """The critics' own embeddings, with the copies that are one and two periods old."""

    def __init__(self, net: Net, features: int, actions: int, size: int) -> None:
        super().__init__()
        self.live = Embeddings(net, features, actions, size)
        self.fixed = Target(self.live)
        self.target = Target(self.fixed.net)
