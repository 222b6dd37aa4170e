"""Seeding, saving and restoring random generators, above all Python's, NumPy's and torch's global streams.

Envs swap the global streams at every step. The public functions for that take 120 microseconds, ten times a
small env's step, so `read` and `write` copy the generators' memory. Env processes import this module, which
therefore uses torch only if the program has already imported torch.
"""

import contextlib
import ctypes
import random
import struct
import sys
import zlib
from functools import cache
from typing import Any

import numpy as np

PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]

_numpy: Any = np.random
_get_bits, _set_bits = _numpy.get_bit_generator, _numpy.set_bit_generator
_BITS = _get_bits()


def is_generator(value: Any) -> bool:
    """Whether `value` is a random generator of Python, NumPy or torch that has a state."""
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
        return not isinstance(value, random.SystemRandom)
    return isinstance(value, getattr(sys.modules.get("torch"), "Generator", ()))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, (np.random.RandomState, random.Random)):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def restore_generator(generator: Any, state: Any) -> None:
    """Sets a torch generator's state. A state from another kind of device does not fit, and is a seed."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))


def seed_global_streams(seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves alone the GPUs that are not in use."""
    for generator in torch_generators():
        generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_streams() -> dict[str, Any]:
    """The global streams' states, as a checkpoint holds them."""
    cpu, *gpu = (generator.get_state() for generator in torch_generators())
    others = random.getstate(), np.random.get_state()
    return {"random": cpu, "cuda_random": gpu[0] if gpu else None, "other_random": others}


def restore_global_streams(state: dict[str, Any]) -> None:
    for generator, saved in zip(torch_generators(), (state["random"], state["cuda_random"]), strict=False):
        if saved is not None:
            generator.set_state(saved)
    random.setstate(state["other_random"][0])
    np.random.set_state(state["other_random"][1])


class global_streams_kept(contextlib.ContextDecorator):  # In lower case, like torch.no_grad.
    """A context or decorator that undoes every draw from the global streams, and every seeding of them."""

    def __init__(self) -> None:
        self._saved: list[Any] = []  # A stack, because a decorated function may call itself.

    def __enter__(self) -> None:
        others = [(generator, generator.get_state()) for generator in torch_generators()]
        # `read` does not copy the state of a bit generator that the user has installed in NumPy.
        self._saved.append((read(), others, None if _get_bits() is _BITS else generator_state(NUMPY)))

    def __exit__(self, *exception: object) -> None:
        state, others, numpy = self._saved.pop()
        write(state)
        if numpy is not None:
            NUMPY.set_state(numpy)
        for generator, saved in others:
            generator.set_state(saved)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _views() -> tuple[memoryview, ...] | None:
    """The memory of Python's Mersenne Twister, of NumPy's, and of the normal sample that NumPy has cached.

    Returns None if the memory is not laid out as expected.
    """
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
    """The state of Python's and NumPy's streams, valid only in this process. Equal states compare equal."""
    if _VIEWS is None:
        kind, key, *rest = np.random.get_state()
        return random.getstate(), kind, tuple(key), *rest
    return _PYTHON.tobytes(), PYTHON.gauss_next, _get_bits(), _NUMPY.tobytes(), _RESERVE.tobytes()


def read_again(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Like `read()`, but quicker if nothing has been drawn since `state` was written."""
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


def seed_python_and_numpy(python: int, numpy: int) -> None:
    if _get_bits() is not _BITS:  # The user has installed a bit generator, which must not be reseeded.
        _set_bits(_BITS)
    random.seed(python)
    np.random.seed(numpy)


def torch_generators() -> list[Any]:
    """Torch's default generators: the CPU's, and the GPU's if CUDA is in use. Empty without torch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


@cache
def torch_head() -> memoryview | None:
    """The first bytes of torch's CPU generator, for reading only. A first draw or a new seed changes them."""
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
