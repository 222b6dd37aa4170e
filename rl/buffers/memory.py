"""Where a buffer lives, and how its large tensors are allocated."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from rl.core.agent import Needs
from rl.core.errors import ArgumentError
from rl.core.spec import EnvSpec
from rl.system.batch import claim
from rl.system.resources import usable_memory

log = logging.getLogger(__name__)

_SMALL_FIELDS = 48  # Bytes a slot needs for its reward, flags and sampling, at most.


def large_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU it uses NumPy, whose memory is committed lazily and in huge pages, which speed up reads."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, torch.empty(0, dtype=dtype).numpy().dtype))


def slot_bytes(spec: EnvSpec, needs: Needs) -> int:
    observation, stack = 0, spec.frame_stack
    for name, leaf in spec.observation_fields.items():
        frames = stack.size if stack and name.startswith(stack.field) else 1
        observation += math.prod(leaf.space.shape or ()) * spec.observation_dtypes[name].itemsize // frames
    observation *= 1 + spec.finals
    numbers = math.prod(spec.action_space.shape or (2,)) + needs.carry_size
    states = spec.state_fields.items() if needs.state and not spec.derived_state else ()
    state = sum(math.prod(leaf.space.shape or ()) * spec.state_dtypes[name].itemsize for name, leaf in states)
    return spec.num_agents * (observation + 4 * numbers + _SMALL_FIELDS) + state


def home(size: int, capacity: int, learner: torch.device, storage: str) -> torch.device:
    """The learner's device if the ring fits there, and otherwise the host."""
    device = _with_room(size, capacity, learner, storage)
    claim(size, device.type)
    return device


def _with_room(size: int, capacity: int, learner: torch.device, storage: str) -> torch.device:
    needs = f"capacity is {capacity:,}, which takes {size / 2**30:,.1f} GiB"
    if learner.type == "cuda" and storage != "host":
        free = torch.cuda.mem_get_info(learner)[0]
        if size <= 0.8 * free:  # The rest is for the networks and their activations.
            return learner
        if storage == "device":
            raise ArgumentError(f"{needs}; the GPU has {free / 2**30:.1f} GiB free. Use buffer.storage=host.")
        log.info("buffer.%s, so the buffer stays in host memory.", needs)
    elif storage != "host" and learner.type != "cpu":
        return learner
    if size > (free := usable_memory()):
        raise ArgumentError(
            f"{needs}, but only {free / 2**30:.1f} GiB of memory is free. "
            f"Lower it to under {int(capacity * free / size):,}."
        )
    return torch.device("cpu")
