"""Sums and decisions over all ranks. In a run of one process each function returns its argument.

Every rank must make the same calls in the same order. Tensors on a GPU go by NCCL, others by gloo.
"""

import contextlib
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from rl.core.errors import TrainingError
from rl.system import ranks

T = TypeVar("T")

_size, _timeout = 1, timedelta()
_lost: list[str] = []


@contextlib.contextmanager
def process_group(timeout: float) -> Iterator[None]:
    global _size, _timeout
    _timeout = timedelta(seconds=timeout)
    with _contact():
        distributed.init_process_group("gloo", timeout=_timeout)
    # The sum is a custom operator, so that a traced or compiled update treats it as one opaque step.
    library = torch.library.Library("manyfold", "DEF")
    library.define("all_reduce_sum(Tensor values) -> Tensor")
    library.impl("all_reduce_sum", _all_reduced, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "manyfold::all_reduce_sum", lambda values: values.new_empty(values.shape), lib=library
    )
    _size = ranks.count()
    try:
        yield
    except RuntimeError:
        if _lost:  # Compiled code replaces our error with a RuntimeError.
            raise TrainingError(_lost[0]) from None
        raise
    finally:
        _size = 1
        _nccl.cache_clear()
        distributed.destroy_process_group()


@functools.cache
def _nccl() -> Any:
    """The group is made at its first use, so that a run on the CPU needs no NCCL."""
    return distributed.new_group(backend="nccl", timeout=_timeout)


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    """Turns the failure of a collective call into a clear error."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0].split("] ")[-1][:120]
        _lost.append(
            f"Rank {ranks.rank()} lost contact with another rank, which has failed, died or hung; see its "
            f"output. If it is only slow, raise rank_timeout. ({cause})"
        )
        raise TrainingError(_lost[0]) from None


def _all_reduced(values: Tensor) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    with _contact():
        distributed.all_reduce(values, group=_nccl() if values.is_cuda else None)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """The sum over all ranks. No gradient flows through the sum."""
    return values if _size == 1 else torch.ops.manyfold.all_reduce_sum(values.detach())


def all_reduce_mean(values: Tensor) -> Tensor:
    return values if _size == 1 else all_reduce_sum(values) / _size


def all_reduce_amax(values: Tensor) -> Tensor:
    """Each element's highest value over the ranks."""
    if _size == 1:
        return values
    is_own = torch.arange(_size, device=values.device).view(-1, *[1] * values.ndim) == ranks.rank()
    return all_reduce_sum(values.where(is_own, 0)).amax(0)


def all_reduce_max(number: int) -> int:
    return number if _size == 1 else int(all_reduce_amax(torch.tensor(number)))


def all_reduce_min(number: int) -> int:
    return -all_reduce_max(-number)


def broadcast(value: T) -> T:
    """Rank 0's value: a string, or a tensor that has the same shape on every rank."""
    if _size == 1:
        return value
    if isinstance(value, str):
        encoded = value.encode(errors="surrogateescape")
        length = int(broadcast(torch.tensor(len(encoded))))
        shared = broadcast(torch.tensor(list(encoded.ljust(length)[:length]), dtype=torch.uint8))
        result: Any = bytes(shared.tolist()).decode(errors="surrogateescape")
        return result
    assert isinstance(value, Tensor)
    result = value.detach().clone(memory_format=torch.contiguous_format)
    with _contact():
        distributed.broadcast(result, 0, _nccl() if result.is_cuda else None)
    return result
