"""`SumTrees.find` and `SumTrees.assign` for a CPU, compiled by Numba.

They take the whole batch down one level at a time, so that its cache misses overlap.
"""

import numba
import numpy as np

_ONE = np.uint64(1)  # Unsigned indices spare Numba a check for negative ones at every access.


@numba.njit(cache=True)
def _descend(trees: np.ndarray, chosen: np.ndarray, masses: np.ndarray) -> np.ndarray:
    flat, bases = trees.ravel(), (chosen * trees.shape[1]).astype(np.uint64)
    nodes, leaves = np.ones(len(masses), np.uint64), trees.shape[1] // 2
    while nodes[0] < leaves:
        for i in range(len(masses)):
            child = nodes[i] << _ONE
            left, right = flat[bases[i] + child], flat[bases[i] + child + _ONE]
            goes_right = np.uint64(masses[i] >= left) & np.uint64(right > 0)
            masses[i] -= left * np.int64(goes_right)
            nodes[i] = child + goes_right
    return nodes.astype(np.int64) - leaves


@numba.njit(cache=True)
def find(trees: np.ndarray, top: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    masses = uniforms * top[0, 1]
    envs = _descend(top, np.zeros(len(masses), np.int64), masses)
    rows = _descend(trees, envs, masses)
    for i in range(len(masses)):
        masses[i] = trees[envs[i], trees.shape[1] // 2 + rows[i]]
    return rows * len(trees) + envs, masses


@numba.njit(cache=True)
def _assign(trees: np.ndarray, chosen: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    flat, bases = trees.ravel(), (chosen * trees.shape[1]).astype(np.uint64)
    nodes = (leaves + trees.shape[1] // 2).astype(np.uint64)
    for i in range(len(nodes)):
        flat[bases[i] + nodes[i]] = 0.0
    for i in range(len(nodes)):
        flat[bases[i] + nodes[i]] = max(flat[bases[i] + nodes[i]], values[i])
    while nodes[0] > 1:
        for i in range(len(nodes)):
            base, parent = bases[i], nodes[i] >> _ONE
            flat[base + parent] = flat[base + (parent << _ONE)] + flat[base + (parent << _ONE) + _ONE]
            nodes[i] = parent


@numba.njit(cache=True)
def assign(trees: np.ndarray, top: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
    envs = slots % len(trees)
    _assign(trees, envs, slots // len(trees), priorities)
    _assign(top, np.zeros_like(envs), envs, trees[:, 1][envs])
