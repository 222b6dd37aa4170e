"""One sum tree for each sub-env, under a small tree over their roots.

A tree is a row of a float64 array: node 1 is the root, node i has the children 2i and 2i + 1, and
the second half holds the leaves. Parents are always recomputed from their children, never
adjusted, so no error builds up.
"""

import torch
from torch import Tensor

from rl.buffers.memory import large_zeros


class SumTrees:
    """Priorities by the ring's slots: slot `row * num_envs + env` is leaf `row` of tree `env`.

    A whole batch goes down or up one level at a time, so that its cache misses overlap.
    """

    def __init__(self, num_envs: int, length: int, device: torch.device) -> None:
        self._num_envs = num_envs
        self.trees = large_zeros((num_envs, 2 * _power_of_two(length)), torch.float64, device)
        self.top = torch.zeros(1, 2 * _power_of_two(num_envs), dtype=torch.float64, device=device)

    @property
    def total(self) -> Tensor:
        return self.top[0, 1]

    def find(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """For draws from [0, 1): slots, chosen in proportion to priority, and their priorities."""
        envs, rest = _descend(self.top, torch.zeros_like(uniforms).long(), uniforms * self.total)
        rows, _ = _descend(self.trees, envs, rest)
        places = envs * (width := self.trees.shape[1]) + rows + width // 2
        return rows * self._num_envs + envs, self.trees.view(-1).index_select(0, places)

    def assign(self, slots: Tensor, priorities: Tensor) -> None:
        """A slot that is named twice gets the higher of its priorities."""
        envs = slots % self._num_envs
        _assign(self.trees, envs, slots // self._num_envs, priorities)
        _assign(self.top, torch.zeros_like(envs), envs, self.trees[:, 1].index_select(0, envs))

    def leaves(self) -> Tensor:
        """A view, [env, row]."""
        return self.trees[:, self.trees.shape[1] // 2 :]

    def load_leaves(self, leaves: Tensor) -> None:
        self.leaves()[:, : leaves.shape[1]] = leaves
        _rebuild(self.trees)
        self.top[0, self.top.shape[1] // 2 :][: self._num_envs] = self.trees[:, 1]
        _rebuild(self.top)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _depth(trees: Tensor) -> int:
    return trees.shape[1].bit_length() - 2


def _descend(trees: Tensor, chosen: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """The leaf of each chosen tree in which its mass falls, and how far into that leaf."""
    pairs, bases, nodes = trees.view(-1, 2), chosen * (trees.shape[1] // 2), torch.ones_like(chosen)
    for _ in range(_depth(trees)):
        left, right = pairs.index_select(0, bases + nodes).unbind(-1)
        # Rounding can leave a mass at the very end of a subtree: it must not enter an empty one.
        goes_right = (masses >= left) & (right > 0)
        masses, nodes = masses - left * goes_right, goes_right.add(nodes, alpha=2)
    return nodes - trees.shape[1] // 2, masses


def _assign(trees: Tensor, chosen: Tensor, leaves: Tensor, values: Tensor) -> None:
    flat, pairs, half = trees.view(-1), trees.view(-1, 2), trees.shape[1] // 2
    bases, nodes = chosen * half, leaves + half
    flat.scatter_reduce_(0, nodes.add(bases, alpha=2), values, "amax", include_self=False)
    for _ in range(_depth(trees)):
        nodes = nodes // 2
        left, right = pairs.index_select(0, bases + nodes).unbind(-1)
        flat.index_copy_(0, nodes.add(bases, alpha=2), left + right)


def _rebuild(trees: Tensor) -> None:
    for level in reversed(range(_depth(trees))):
        width = 1 << level
        trees[:, width : 2 * width] = trees[:, 2 * width : 4 * width].unflatten(1, (width, 2)).sum(-1)
