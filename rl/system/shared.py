"""NumPy arrays in memory that child processes share.

The memory has no name in any file system, so nothing can stay behind, however the processes end.
"""

import math
import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Shapes = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]

_CACHE_LINE = 64


def packed_offsets(shapes: Shapes) -> list[int]:
    offsets = [0]
    for shape, dtype in shapes.values():
        size = math.prod(shape) * dtype.itemsize
        offsets.append(offsets[-1] + math.ceil(size / _CACHE_LINE) * _CACHE_LINE)
    return offsets


def packed_size(shapes: Shapes) -> int:
    return max(packed_offsets(shapes)[-1], _CACHE_LINE)


def packed_arrays(shapes: Shapes, memory: Any) -> Arrays:
    """Arrays laid end to end in `memory`, each starting on its own cache line."""
    return {
        name: np.ndarray(shape, dtype, memory, offset)
        for (name, (shape, dtype)), offset in zip(shapes.items(), packed_offsets(shapes), strict=False)
    }


class SharedMemory:
    """A block of memory that is made before the children start, and sized once the shapes are known.

    A pickled copy works in any `Child` that was started with this memory.
    """

    def __init__(self) -> None:
        self._tag = uuid.uuid4().hex
        self.descriptor: int | None = None
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("manyfold")
        elif sys.platform != "win32":
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    def arrays(self, shapes: Shapes) -> Arrays:
        """Map the memory. The parent calls this first; every process passes the same shapes."""
        size = packed_size(shapes)
        if sys.platform == "win32":
            return packed_arrays(shapes, mmap.mmap(-1, size, tagname=self._tag))
        assert self.descriptor is not None
        if os.fstat(self.descriptor).st_size < size:
            os.ftruncate(self.descriptor, size)
        return packed_arrays(shapes, mmap.mmap(self.descriptor, size))

    def close(self) -> None:
        """Arrays that are already mapped stay valid."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
