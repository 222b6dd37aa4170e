"""What a Box's bounds say about its values, which decides how networks scale them.

A space is read in one of two ways. Reading by bounds, which new runs use, scales and shifts values by the
space's shape and bounds. Reading by dtype divides every `uint8` array of two or more axes by 255, and shifts
nothing. A stored policy keeps the reading that it was trained with.
"""

import copy
import math
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space, spaces

from rl.core.layout import Layout

_Space = TypeVar("_Space", bound=Space[Any])

_BY_DTYPE = "read_by_dtype"
_FAR = 16  # A range is shifted to start at 0 if its distance from 0 reaches this value, or its width.
_MOST_LEVELS = 32  # The most values that a grid's cell takes. With more, they are an image's intensities.


def read_by_dtype(space: _Space) -> _Space:
    """A copy of the space that is marked to be read by dtype.

    Every leaf carries the mark, so that it reaches the networks of any agent.
    """
    space = copy.deepcopy(space)
    for leaf in Layout(space).leaves:
        setattr(leaf.space, _BY_DTYPE, True)
    return space


def is_read_by_dtype(space: Space[Any]) -> bool:
    return any(hasattr(leaf.space, _BY_DTYPE) for leaf in Layout(space).leaves)


def is_bounded(space: spaces.Box) -> np.ndarray:
    """Whether each element is bounded. Many envs write "unbounded" as the largest number of some type."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    largest = np.maximum(np.abs(low), np.abs(high))
    if is_read_by_dtype(space):
        return np.asarray(largest < 1e30)
    limit = (largest >= 1e18) | (np.abs(largest - 2**31) <= 3) | (np.abs(largest - 2**32) <= 3)
    if space.dtype == np.float16:
        limit |= largest == np.finfo(np.float16).max
    # A narrow range that lies far from 0 has real bounds.
    stands_for_infinity = limit & (high / 2 - low / 2 >= largest / 4)
    return np.asarray(space.bounded_below & space.bounded_above & ~stands_for_infinity)


def origin(space: Space[Any]) -> np.ndarray:
    """What to subtract from each element of an observation: its bound nearest to 0, if that is far from 0.

    A small offset, as in a range of 1 to 99, does no harm, so such values reach the networks unchanged.
    """
    start = nearest_to_zero(space)
    if not isinstance(space, spaces.Box) or not start.any():
        return start
    half_width = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    return np.asarray(start * (np.abs(start.astype(np.float64)) >= np.minimum(2 * half_width, _FAR)))


def nearest_to_zero(space: Space[Any]) -> np.ndarray:
    """For each element of a Box, the value in its range that is nearest to 0."""
    if not isinstance(space, spaces.Box) or is_read_by_dtype(space):
        return np.zeros(space.shape or ())
    return np.asarray(np.zeros_like(space.low).clip(space.low, space.high))


def brightest(space: Space[Any]) -> float | None:
    """The upper bound of an image, or None for any other space.

    An image is a Box of two or more axes whose elements all range from 0 to one bound. A `uint8` Box may have
    any bounds, as with video's range of 16 to 235 or a mask channel. Its highest bound is returned.
    """
    if len(space.shape or ()) < 2 or not isinstance(space, spaces.Box) or not space.low.size:
        return None
    if is_read_by_dtype(space):
        return 255.0 if space.dtype == np.uint8 else None
    top = float(space.high.max())
    alike = (space.low == 0).all() and (space.high == space.high.max()).all() and is_bounded(space).all()
    return top if (alike or space.dtype == np.uint8) and top > _MOST_LEVELS else None


def is_picture(space: Space[Any]) -> bool:
    """Whether the space is a `uint8` image too large to be a game board, so that 255 is its true bound."""
    shape = space.shape or ()
    large = math.prod(shape) > (512 if shape[-1:] == (3,) else 4096)
    if space.dtype != np.uint8 or not isinstance(space, spaces.Box) or brightest(space) != 255:
        return False
    return is_read_by_dtype(space) or (large and bool((space.high == 255).all()))


def needs_float64(space: Space[Any]) -> bool:
    """Whether float32 would merge values: whole numbers past 2^24, or any that lie far from 0."""
    if not isinstance(space, spaces.Box) or is_read_by_dtype(space) or np.can_cast(space.dtype, np.float32):
        return False
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if space.low.dtype.kind != "f":
        return bool((np.maximum(-low, high) > 2**24).any())
    return bool(((high > low) & (np.abs(origin(space)) > 512 * np.minimum(high / 2 - low / 2, 0.5))).any())
