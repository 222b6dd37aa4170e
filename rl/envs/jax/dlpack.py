"""Between torch and JAX with no copy. DLPack makes the reader's stream wait until the writer's is done."""

from typing import Any

import jax
import torch
from torch.utils.dlpack import from_dlpack

from rl.core.errors import ConfigError


def to_torch(arrays: Any) -> Any:
    """Tensors on the arrays' own memory."""
    return jax.tree.map(from_dlpack, arrays)


def to_jax(tensors: Any) -> Any:
    """Arrays on the tensors' own memory, and so on their device. JAX narrows 64-bit numbers to 32 bits."""
    return jax.tree.map(lambda tensor: jax.dlpack.from_dlpack(tensor.contiguous()), tensors)


def jax_device(device: torch.device) -> Any:
    """JAX's name for the run's device."""
    index = torch.cuda.current_device() if device == torch.device("cuda") else device.index or 0
    try:
        return jax.devices(device.type)[index]
    except RuntimeError:
        raise ConfigError(
            f"The run is on {device}, which JAX cannot use. Install JAX's build for it, as in "
            "pip install -c constraints.txt 'jax[cuda13]', or use device=cpu."
        ) from None
