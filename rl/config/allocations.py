"""Refusing networks that are too large, also a user's, before their memory is allocated."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rl.config.limits import MOST_PARAMETERS, refuse_past_memory
from rl.config.nodes import Config
from rl.core.errors import ConfigError
from rl.system.resources import usable_memory

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)
_BYTES = 28  # For each parameter: itself, two moments, a target, and its gradient and the step's temporaries.


class Allocations(TorchFunctionMode):
    """A context that counts the elements of all new tensors, and raises once they are too many."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__()
        self._count = 0
        self._free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else usable_memory()
        sizes = {
            f"{group}.{key}": v
            for group in ("net", "critic_net", "memory_net")
            for key, v in config.get(group, {}).items()
        }
        sizes |= {f"agent.{key}": config["agent"].get(key) for key in ("memory", "critics")}
        named = (
            f"{key}={v}".replace(" ", "") for key, v in sizes.items() if v and type(v) in (int, float, list)
        )
        self._keys = ", ".join(named)[:200] or "net"

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FACTORIES:
            shape = args or (kwargs or {}).get("size", ())
            self._count += math.prod(shape[0] if shape and not isinstance(shape[0], int) else shape)
            if self._count > MOST_PARAMETERS:
                raise ConfigError(
                    f"With {self._keys}, the networks have at least {self._count:,} parameters, and the "
                    f"limit is {MOST_PARAMETERS:,}. Make them smaller."
                )
            if self._count * _BYTES > self._free:
                refuse_past_memory(f"Training networks with {self._keys}", self._count * _BYTES, self._free)
        return function(*args, **(kwargs or {}))
