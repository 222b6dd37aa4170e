"""One sum tree for each sub-env, under a small tree over their roots.

A tree is a row of a float64 array: node 1 is the root, node i has the children 2i and 2i + 1, and
the second half holds the leaves. Parents are always recomputed from their children, never
adjusted, so no error builds up.
"""

import importlib.util
import logging

import torch
from torch import Tensor

from rl.buffers.memory import large_zeros

log = logging.getLogger(__name__)


class SumTrees:
    """Priorities by the ring's slots: slot `row * num_envs + env` is leaf `row` of tree `env`.

    On a CPU, Numba kernels do the work if Numba is installed. They give the same bits.
    """

    def __init__(self, num_envs: int, length: int, device: torch.device, kernels: bool = True) -> None:
        self._num_envs = num_envs
        self.trees = large_zeros((num_envs, 2 * _power_of_two(length)), torch.float64, device)
        self.top = torch.zeros(1, 2 * _power_of_two(num_envs), dtype=torch.float64, device=device)
        self.kernels = None
        if kernels and device.type == "cpu":
            if importlib.util.find_spec("numba") is None:
                log.info("Prioritized replay is several times faster with: pip install numba")
            else:
                self.kernels = importlib.import_module("rl.buffers.kernels")
                self.arrays = self.trees.numpy(), self.top.numpy()

    @property
    def total(self) -> Tensor:
        return self.top[0, 1]

    def find(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """For draws from [0, 1): slots, chosen in proportion to priority, and their priorities."""
        if self.kernels is not None:
            slots, priorities = self.kernels.find(*self.arrays, uniforms.numpy())
            return torch.from_numpy(slots), torch.from_numpy(priorities)
        envs, rest = _descend(self.top, torch.zeros_like(uniforms).long(), uniforms * self.total)
        rows, _ = _descend(self.trees, envs, rest)
        return rows * self._num_envs + envs, self.trees[envs, rows + self.trees.shape[1] // 2]

    def assign(self, slots: Tensor, priorities: Tensor) -> None:
        """A slot that is named twice gets the higher of its priorities."""
        if self.kernels is not None:
            self.kernels.assign(*self.arrays, slots.numpy(), priorities.numpy())
            return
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
    flat, bases, nodes = trees.view(-1), chosen * trees.shape[1], torch.ones_like(chosen)
    for _ in range(_depth(trees)):
        nodes = 2 * nodes
        left, right = flat.view(-1, 2).index_select(0, (bases + nodes) >> 1).unbind(-1)
        # Rounding can leave a mass at the very end of a subtree: it must not enter an empty one.
        goes_right = (masses >= left) & (right > 0)
        masses, nodes = masses - left * goes_right, nodes + goes_right
    return nodes - trees.shape[1] // 2, masses


def _assign(trees: Tensor, chosen: Tensor, leaves: Tensor, values: Tensor) -> None:
    flat, bases, nodes = trees.view(-1), chosen * trees.shape[1], leaves + trees.shape[1] // 2
    flat.scatter_reduce_(0, bases + nodes, values, "amax", include_self=False)
    for _ in range(_depth(trees)):
        sums = flat.view(-1, 2).index_select(0, (bases + nodes) >> 1).sum(-1)
        nodes = nodes >> 1
        flat.index_copy_(0, bases + nodes, sums)


def _rebuild(trees: Tensor) -> None:
    for level in reversed(range(_depth(trees))):
        width = 1 << level
        trees[:, width : 2 * width] = trees[:, 2 * width : 4 * width].unflatten(1, (width, 2)).sum(-1)
