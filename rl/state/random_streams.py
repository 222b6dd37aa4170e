"""Saving and shielding random streams."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def restore_generator(generator: torch.Generator, state: torch.Tensor) -> None:
    """A state from another kind of device does not fit, and only seeds the generator."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))


def seed_global_streams(seed: int) -> None:
    """A GPU's only if it is in use: `torch.manual_seed` would also seed, later, those that are not."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_streams() -> dict[str, Any]:
    """Their states, as a checkpoint holds them."""
    return {
        "random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "other_random": (random.getstate(), np.random.get_state()),
    }


def restore_global_streams(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["random"])
    if state["cuda_random"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda_random"])
    if "other_random" in state:  # Release 0.1 saved torch's alone.
        random.setstate(state["other_random"][0])
        np.random.set_state(state["other_random"][1])


@contextlib.contextmanager
def global_streams_kept() -> Iterator[None]:
    """Some simulators seed or draw from the global streams, which training may be using."""
    before = global_streams()
    try:
        yield
    finally:
        restore_global_streams(before)
