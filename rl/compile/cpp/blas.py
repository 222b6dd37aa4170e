"""Which library multiplies large matrices. Each rounds differently, so no timing decides."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

from rl.compile import torch_internals


class Blas(NamedTuple):
    name: str
    addresses: tuple[int, ...] = (0, 0, 0)  # Of sgemm, and of what gets and sets the number of threads.


def _found(name: str, file: str, *symbols: str) -> Blas | None:
    library = ctypes.CDLL(file)
    if not all(hasattr(library, symbol) for symbol in symbols):
        return None
    addresses: Any = [ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value for symbol in symbols]
    return Blas(name, (*addresses, 0, 0)[:3])


def of_torch() -> Blas | None:
    """MKL on x86. Within torch's thread pool, it starts no threads of its own."""
    return _found("torch", torch_internals.extension_file(), "sgemm_")


def of_numpy() -> Blas | None:
    """The OpenBLAS in NumPy's wheels."""
    threads = (f"scipy_openblas_{verb}_num_threads64_" for verb in ("get", "set"))
    return _found(
        "openblas", str(sys.modules["numpy._core._multiarray_umath"].__file__), "scipy_sgemm_64_", *threads
    )


@functools.cache
def chosen() -> Blas:
    """On AMD's processors MKL takes up to twice as long as OpenBLAS."""
    is_amd = "AMD" in torch_internals.processor().get("cpu_name", "")
    return (is_amd and of_numpy()) or of_torch() or of_numpy() or Blas("none")


@functools.cache
def thread_pool() -> int:
    """The address of the function that runs a task on torch's OpenMP threads, or 0 if torch has none.

    Products are split over these threads too. Two pools would each spin while the other works.
    """
    found = _found("openmp", torch_internals.extension_file(), "GOMP_parallel")
    return found.addresses[0] if found else 0
