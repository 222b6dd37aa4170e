"""Saving and shielding random streams."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch


def restore_generator(generator: torch.Generator, state: torch.Tensor) -> None:
    """A state from another kind of device does not fit, and only seeds the generator."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))


@contextlib.contextmanager
def global_streams_kept() -> Iterator[None]:
    """Some simulators seed or draw from the global streams, which training may be using."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
