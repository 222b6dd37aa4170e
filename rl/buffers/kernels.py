"""`SumTrees.find` and `SumTrees.assign` for a CPU, compiled by Numba.

They take the whole batch down one level at a time, so that its cache misses overlap.
"""

import numba
import numpy as np


@numba.njit(cache=True)
def _descend(trees: np.ndarray, chosen: np.ndarray, masses: np.ndarray) -> np.ndarray:
    leaves = trees.shape[1] // 2
    nodes = np.ones(len(masses), np.int64)
    while nodes[0] < leaves:
        for i in range(len(masses)):
            left, right = trees[chosen[i], 2 * nodes[i]], trees[chosen[i], 2 * nodes[i] + 1]
            turns = (masses[i] >= left) & (right > 0)
            masses[i] -= left * turns
            nodes[i] = 2 * nodes[i] + turns
    return nodes - leaves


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
    nodes = leaves + trees.shape[1] // 2
    for i in range(len(nodes)):
        trees[chosen[i], nodes[i]] = 0.0
    for i in range(len(nodes)):
        trees[chosen[i], nodes[i]] = max(trees[chosen[i], nodes[i]], values[i])
    while nodes[0] > 1:
        for i in range(len(nodes)):
            nodes[i] >>= 1
            left, right = trees[chosen[i], 2 * nodes[i]], trees[chosen[i], 2 * nodes[i] + 1]
            trees[chosen[i], nodes[i]] = left + right


@numba.njit(cache=True)
def assign(trees: np.ndarray, top: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
    envs = slots % len(trees)
    _assign(trees, envs, slots // len(trees), priorities)
    _assign(top, np.zeros_like(envs), envs, trees[:, 1][envs])
