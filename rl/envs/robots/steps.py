"""Reading what a simulator returns: its observations' space, and the infos among its other values."""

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


def infos_among(values: Mapping[str, Any], num_envs: int) -> dict[str, Any]:
    """The tensors that have a value for each sub-env."""
    return {k: v for k, v in values.items() if isinstance(v, Tensor) and v.shape[:1] == (num_envs,)}
