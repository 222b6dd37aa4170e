"""What training knows about its envs, and how their observations are named and stored."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl.core.errors import ConfigError
from rl.core.layout import Layout, Leaf


@dataclass(frozen=True)
class EnvSpec:
    observation_space: Space[Any]  # One agent's, in one env.
    action_space: Space[Any]
    num_envs: int = 1  # Over all workers.
    num_agents: int = 1

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.observation_space)

    @cached_property
    def observation_fields(self) -> dict[str, Leaf]:
        """The observation's leaves by the names they have in steps, rows and batches."""
        for leaf in self.layout.leaves:
            if not leaf.fixed:
                raise ConfigError(
                    f"env has observation{leaf.path} in {leaf.space}, which has no fixed size. Wrap "
                    "the env so that it gives Box, Discrete, MultiDiscrete or MultiBinary values."
                )
        return {f"observation{leaf.path}": leaf for leaf in self.layout.leaves}

    @cached_property
    def observation_dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: _stored_dtype(leaf.space) for name, leaf in self.observation_fields.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": _to_json(self.observation_space),
            "action_space": _to_json(self.action_space),
            "num_envs": self.num_envs,
            "num_agents": self.num_agents,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvSpec":
        both = (_from_json(data["observation_space"]), _from_json(data["action_space"]))
        return cls(*both, data["num_envs"], data["num_agents"])


def _stored_dtype(space: Space[Any]) -> np.dtype[Any]:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return np.dtype(np.int64)
    assert space.dtype is not None
    return space.dtype if space.dtype in (np.uint8, np.int8) else np.dtype(np.float32)


def _to_json(space: Space[Any]) -> dict[str, Any]:
    """Plain values and arrays, as a checkpoint holds them."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, _to_json(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [_to_json(part) for part in space]}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": np.asarray(space.n), "start": np.asarray(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec, "start": space.start}
    assert isinstance(space, spaces.MultiBinary), space
    return {"kind": "MultiBinary", "shape": list(space.shape)}


def _from_json(data: dict[str, Any]) -> Space[Any]:
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, _from_json(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([_from_json(part) for part in data["parts"]])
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
