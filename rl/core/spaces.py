"""Action masks, and the form that a Gymnasium space has in a checkpoint."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

MASK = "action_mask"
GOALS = "achieved_goal", "desired_goal"  # Keys of a goal env's observation.


def mask_size(space: Space[Any]) -> int:
    """The length of an action mask: one entry for each choice of each part. 0 for other kinds of action."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)
    return spaces.flatdim(space) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else 0


def flat_mask(mask: Any) -> np.ndarray:
    """A mask as one flat array. Also takes Gymnasium's form, a tuple with an array or tuple for each part."""
    if isinstance(mask, (tuple, list)) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(part) for part in mask])
    return np.asarray(np.ravel(mask) != 0, np.int8)


def space_to_json(space: Space[Any]) -> dict[str, Any]:
    """The space as plain values and arrays, which a checkpoint can hold."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, space_to_json(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [space_to_json(part) for part in space]}
    if isinstance(space, spaces.Box):
        box = {"kind": "Box", "low": space.low, "high": space.high}
        if space.low.dtype.kind == "f" or space.is_bounded():
            return box
        # An integer Box stores an infinite bound as the dtype's limit, so save which bounds are finite.
        return box | {"finite": [np.asarray(space.bounded_below), np.asarray(space.bounded_above)]}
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
            box = spaces.Box(low, high, low.shape, low.dtype.type)
            if "finite" in data:
                box.bounded_below, box.bounded_above = map(np.array, data["finite"])
            return box
        case "Discrete":
            n, start = np.array(data["n"]), np.array(data["start"])
            return spaces.Discrete(int(n), start=int(start), dtype=n.dtype.type)
        case "MultiDiscrete":
            n = np.array(data["n"])
            return spaces.MultiDiscrete(n, n.dtype.type, start=np.array(data["start"]))
    shape = data["shape"]
    return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
