"""Reading and writing Python's, NumPy's and torch's global random streams, cheaply enough for each step.

The public ways take 120 microseconds, ten times a small env's step. So Python's and NumPy's generators
are copied as memory, once their layout has been confirmed. Torch is never imported here.
"""

import ctypes
import random
import struct
import sys
from functools import cache
from typing import Any

import numpy as np

PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]

_numpy: Any = np.random
_get_bits, _set_bits = _numpy.get_bit_generator, _numpy.set_bit_generator
_BITS = _get_bits()


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _views() -> tuple[memoryview, ...] | None:
    """Python's Mersenne Twister, NumPy's, and the normal deviate that NumPy holds in reserve."""
    if sys.implementation.name != "cpython" or type(_BITS) is not np.random.MT19937:
        return None
    *words, position = random.getstate()[1]
    python = _memory(id(PYTHON), type(PYTHON).__basicsize__)
    start = python.tobytes().find(struct.pack("i624I", position, *words))
    numpy, state = _memory(_BITS.ctypes.state_address, 2500), _BITS.state["state"]
    probe = np.random.RandomState(0)
    probe.set_state(("MT19937", state["key"], 0, 0x5EED, np.pi))
    size = type(probe).__basicsize__
    reserve = _memory(id(probe), size).tobytes().find(struct.pack("id", 0x5EED, np.pi))
    if min(start, reserve) < 0 or numpy != struct.pack("624Ii", *state["key"], state["pos"]):
        return None
    return python[start : start + 2500], numpy, _memory(id(NUMPY) + reserve, 16)


_VIEWS = _views()
_PYTHON, _NUMPY, _RESERVE = _VIEWS or (memoryview(b""),) * 3


def read() -> tuple[Any, ...]:
    """Python's and NumPy's state, for `write` in this process. Equal states compare equal."""
    if _VIEWS is None:
        kind, key, *rest = np.random.get_state()
        return random.getstate(), kind, tuple(key), *rest
    return _PYTHON.tobytes(), PYTHON.gauss_next, _get_bits(), _NUMPY.tobytes(), _RESERVE.tobytes()


def read_again(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """`read()`, which is quicker where nothing has changed since `state` was written."""
    if _VIEWS is not None:
        python, reserve, bits, numpy, numpy_reserve = state
        if python.startswith(_PYTHON) and numpy.startswith(_NUMPY) and numpy_reserve.startswith(_RESERVE):
            return state if PYTHON.gauss_next is reserve and _get_bits() is bits else read()
    return read()


def write(state: tuple[Any, ...]) -> None:
    if _VIEWS is None:
        random.setstate(state[0])
        np.random.set_state(state[1:])
        return
    if _get_bits() is not state[2]:
        _set_bits(state[2])
    _PYTHON[:], PYTHON.gauss_next, _, _NUMPY[:], _RESERVE[:] = state


def seed(python: int, numpy: int) -> None:
    if _get_bits() is not _BITS:  # Someone else's, which must stay as it is.
        _set_bits(_BITS)
    random.seed(python)
    np.random.seed(numpy)


def torch_generators() -> list[Any]:
    """The CPU's, and the GPU's if it is in use. None before torch is imported."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


@cache
def torch_head() -> memoryview | None:
    """The start of the CPU generator's memory, only ever read. Any first draw or new seed changes it."""
    torch = sys.modules["torch"]
    probe = torch.Generator().manual_seed(0)
    if not hasattr(probe, "_cdata"):
        return None
    head = _memory(probe._cdata, 256)
    seen = {head.tobytes()}
    for count in (1, 1, 624):
        torch.rand(count, generator=probe, device="cpu")
        seen.add(head.tobytes())
    return _memory(torch.default_generator._cdata, 256) if len(seen) == 4 else None


class Kept:
    """Whatever happens inside, the global streams are afterwards as they were before."""

    def __enter__(self) -> None:
        self._state = read()
        self._torch = [(generator, generator.get_state()) for generator in torch_generators()]

    def __exit__(self, *exception: object) -> None:
        write(self._state)
        for generator, state in self._torch:
            generator.set_state(state)
