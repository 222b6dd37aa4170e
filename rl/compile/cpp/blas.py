"""Which library multiplies matrices. Each rounds differently, so the choice never depends on a timing."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import torch

from rl.compile import torch_internals

MOST_SMALL = 10**6  # Multiplications. It is the limit of OpenBLAS's own kernels for small products.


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
    """MKL on x86. Torch sets its threads."""
    return _found("torch", torch_internals.extension_file(), "sgemm_")


def of_numpy() -> Blas | None:
    """The OpenBLAS in NumPy's wheels."""
    threads = (f"scipy_openblas_{verb}_num_threads64_" for verb in ("get", "set"))
    return _found(
        "openblas", str(sys.modules["numpy._core._multiarray_umath"].__file__), "scipy_sgemm_64_", *threads
    )


@functools.cache
def chosen() -> tuple[Blas, Blas]:
    """The library for small products, and the one for the others.

    With AVX-512, OpenBLAS has kernels for small ones that beat MKL's by a third. On AMD's processors MKL
    takes up to twice as long at any size.
    """
    default = of_torch() or of_numpy() or Blas("none")
    if "AMD" in torch_internals.processor().get("cpu_name", ""):
        default = of_numpy() or default
    return (torch.backends.cpu.get_cpu_capability() == "AVX512" and of_numpy()) or default, default
