"""The memory of networks: refusing those that are too large before it is allocated, and an estimate of it."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rl.config.limits import MOST_PARAMETERS, refuse_past_memory
from rl.config.nodes import Config
from rl.core.agent import Agent
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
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
        sizes |= {f"agent.{key}": config["agent"].get(key) for key in ("memory", "memory_head", "critics")}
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


def training_bytes(agent: Agent, spec: EnvSpec) -> int:
    """A generous estimate of what a round and an update will add to a run that has been built."""
    needs, parameters = agent.needs, list(agent.parameters())
    rows = (needs.rollout_steps + 1) * spec.num_envs
    samples = rows if needs.on_policy else needs.batch_size * max(needs.burn_in + needs.window, 1)
    inputs = sum(math.prod(leaf.space.shape or ()) for leaf in spec.observation_fields.values())
    widths = sum(
        p.numel() // p.shape[-1] if p.ndim < 4 else inputs for p in parameters if p.ndim > 1 and len(p)
    )
    floats = spec.num_agents * (3 * rows * (inputs + needs.carry_size + 16) + 2 * samples * (inputs + widths))
    return 4 * floats + _BYTES * sum(parameter.numel() for parameter in parameters)
