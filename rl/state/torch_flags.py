"""A private copy of torch's global settings for a simulator.

Simulators turn on TF32, or turn off cuDNN's deterministic mode, as they start or are seeded. That would
change the learner's arithmetic.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]  # Its getter and its setter.


def _backend(path: str) -> _Flag:
    parent, _, name = f"backends.{path}".rpartition(".")
    holder = attrgetter(parent)(torch)
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _legacy(get: Callable[[], Any], put: Callable[[Any], Any]) -> _Flag:
    """The older TF32 flags cannot be read once an `fp32_precision` disagrees with them, and are then None."""

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return read, put


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


# Setting a flag may change those after it.
_FLAGS: tuple[_Flag, ...] = (
    _legacy(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _legacy(*_backend("cudnn.allow_tf32")),
    *(
        _backend(f"{holder}fp32_precision")
        for holder in ("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul.")
    ),
    *map(_backend, ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled")),
    (_determinism, lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])),
    (torch.get_default_dtype, torch.set_default_dtype),
    # Any default device but None, even the CPU, slows every call of torch.
    (
        torch.get_default_device,
        lambda where: torch.set_default_device(None if where.type == "cpu" else where),
    ),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else None, torch.cuda.set_device),
)


class TorchFlags:
    """What code sets inside a `with` block holds in every later block, and never outside one."""

    def __init__(self) -> None:
        self._own: dict[_Flag, Any] = {}

    def __enter__(self) -> None:
        self._outside = _read()
        _write(self._own)

    def __exit__(self, *exception: object) -> None:
        if (inside := _read()) != self._outside:
            changed = zip(_FLAGS, inside, self._outside, strict=True)
            self._own = {flag: value for flag, value, before in changed if value != before}
            _write(dict(zip(_FLAGS, self._outside, strict=True)))
        else:
            self._own = {}


def _read() -> list[Any]:
    return [get() for get, _ in _FLAGS]


def _write(values: dict[_Flag, Any]) -> None:
    for (get, put), value in values.items():
        if value is not None and get() != value:
            put(value)
