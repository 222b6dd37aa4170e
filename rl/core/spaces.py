"""What is asked of a Gymnasium space: its bounds, its action mask, and its form in a checkpoint."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

MASK = "action_mask"
GOALS = "achieved_goal", "desired_goal"  # Keys of a goal env's observation.


def is_bounded(space: spaces.Box) -> np.ndarray:
    """For each part. Many envs write "unbounded" as the largest float."""
    return np.asarray(np.maximum(np.abs(space.low * 1.0), np.abs(space.high * 1.0)) < np.float64(1e30))


def mask_size(space: Space[Any]) -> int:
    """An action mask has one entry for each choice of each part. 0 for actions that are no choices."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)
    return spaces.flatdim(space) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else 0


def flat_mask(mask: Any) -> np.ndarray:
    """Also from Gymnasium's form, a tuple with an array for each part."""
    parts = mask if isinstance(mask, tuple) else (mask,)
    return np.asarray(np.concatenate([np.ravel(part) for part in parts]) != 0, np.int8)


def space_to_json(space: Space[Any]) -> dict[str, Any]:
    """Plain values and arrays, as a checkpoint holds them."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, space_to_json(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [space_to_json(part) for part in space]}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": np.asarray(space.n), "start": np.asarray(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec, "start": space.start}
    assert isinstance(space, spaces.MultiBinary), space
    return {"kind": "MultiBinary", "shape": list(space.shape)}


def space_from_json(data: dict[str, Any]) -> Space[Any]:
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["parts"]])
        case "Box":
            low, high = np.array(data["low"]), np.array(data["high"])
            return spaces.Box(low, high, low.shape, low.dtype.type)
        case "Discrete":
            n, start = np.array(data["n"]), np.array(data["start"])
            return spaces.Discrete(int(n), start=int(start), dtype=n.dtype.type)
        case "MultiDiscrete":
            n = np.array(data["n"])
            return spaces.MultiDiscrete(n, n.dtype.type, start=np.array(data["start"]))
    shape = data["shape"]
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
