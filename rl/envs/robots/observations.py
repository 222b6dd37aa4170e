"""A simulator's batch of observations: a tensor, or nested dicts of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor


def space_of(observations: Any) -> Space[Any]:
    """One sub-env's space, from a batch. The spaces that tasks declare often lack an entry or a dtype."""
    if isinstance(observations, Mapping):
        return spaces.Dict([(name, space_of(entry)) for name, entry in observations.items()])
    if observations.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(observations.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(observations.shape[1:]), np.float32)


def copied(observations: Any) -> Any:
    if isinstance(observations, Mapping):
        return {name: copied(entry) for name, entry in observations.items()}
    return observations.clone()


def chosen(mask: Tensor, these: Any, others: Any) -> Any:
    """`these` for the sub-envs in `mask`, and `others` for the rest."""
    if isinstance(these, Mapping):
        return {name: chosen(mask, entry, others[name]) for name, entry in these.items()}
    return these.where(mask.view(-1, *[1] * (these.ndim - 1)), others)
