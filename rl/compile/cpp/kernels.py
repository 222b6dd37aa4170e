"""The five kinds of kernel that a trace is lowered to, and helpers that reshape views."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rl.compile.recorder import Call, View

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "SignedByte",
    torch.uint8: "Byte",
    torch.bool: "Byte",
}
MOST_TERMS = 2**15  # Past this, torch's sum in stages is more exact, and the cost of calling it is nothing.


class Unsupported(Exception):
    """No rule covers this form of a call, so torch runs it."""


class Statement(NamedTuple):
    """`out = expression` for each element. `{0}` in it is the first operand's; all have the same shape."""

    out: View
    expression: str
    operands: list[View]


@dataclass
class Loop:
    """An elementwise loop. A `serial` loop has one statement, which may read and write any element."""

    statements: list[Statement]
    serial: bool = False


class Reducer(NamedTuple):
    """How to reduce, as C++ text in which `total` has type `kind` and `term` is each element."""

    kind: str
    start: str
    add: str
    result: str = "total"


def summing(dtype: torch.dtype, result: str = "total") -> Reducer:
    return Reducer(TYPES[dtype], "0", "total += term", result)


@dataclass
class Reduction:
    """Reduces over the axes on which `out` has size 1."""

    reducer: Reducer
    terms: Statement


@dataclass
class Product:
    """A float32 matrix product in BLAS, for each entry of the first axis."""

    out: View
    left: View
    right: View


@dataclass
class TiledProduct:
    """The same in registers, a few rows at a time. The loop `then` goes over each row as it is finished.

    The first of its statements takes the product's element, `total`. The rows of `right` are dense, and
    `COLUMNS` of each can be read.
    """

    out: View
    left: View
    right: View
    then: Loop


COLUMNS = 16  # The floats in the widest vector of any processor.
Kernel = Loop | Reduction | Product | TiledProduct | Call


def shaped(view: View, axes: Iterable[tuple[int, int]], skip: int = 0) -> View:
    """The same memory, with other sizes and strides."""
    pairs = list(axes)
    shape, strides = tuple(size for size, _ in pairs), tuple(stride for _, stride in pairs)
    return View(view.storage, view.dtype, shape, strides, view.offset + skip)


def axes(view: View) -> list[tuple[int, int]]:
    return list(zip(view.shape, view.strides, strict=True))


def broadcast(view: View, shape: Sequence[int]) -> View:
    own = [(1, 0)] * (len(shape) - len(view.shape)) + axes(view)
    if len(own) != len(shape) or any(
        size not in (1, wanted) for (size, _), wanted in zip(own, shape, strict=True)
    ):
        raise Unsupported
    return shaped(
        view, ((wanted, stride * (size > 1)) for (size, stride), wanted in zip(own, shape, strict=True))
    )


def squeezed(view: View) -> View:
    return shaped(view, (axis for axis in axes(view) if axis[0] != 1))


def unsqueezed(view: View, axis: int) -> View:
    own = axes(view)
    own.insert(axis % (len(own) + 1), (1, 0))
    return shaped(view, own)


def transposed(view: View) -> View:
    """A batch of matrices, each transposed."""
    return shaped(view, (axes(view)[axis] for axis in (0, 2, 1)))


def narrowed(view: View, axis: int, start: int, size: int, step: int = 1) -> View:
    own, stride = axes(view), view.strides[axis]
    own[axis] = size, stride * step
    return shaped(view, own, start * stride)


def literal(number: float, dtype: torch.dtype) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    else:
        text = number.hex() if isinstance(number, float) else f"{int(number)}LL"
    return cast(text, dtype)


def cast(expression: str, dtype: torch.dtype) -> str:
    return f"Byte(({expression}) != 0)" if dtype == torch.bool else f"{TYPES[dtype]}({expression})"


class Builder:
    """Collects kernels. `sizes` has each storage's bytes, and grows with each temporary."""

    def __init__(self, sizes: list[int]) -> None:
        self.kernels: list[Kernel] = []
        self.sizes = [*sizes, 0]
        self.table, self.numbers = len(sizes), bytearray()  # The storage of the constants, and its content.

    def constant(self, number: float, dtype: torch.dtype) -> View:
        """A float is kept out of the C++, so that runs which differ only in such settings share a build."""
        self.numbers += bytes(
            (ctypes.c_float * 2)(number) if dtype == torch.float32 else ctypes.c_double(number)
        )
        return View(self.table, dtype, (), (), (len(self.numbers) - 8) // dtype.itemsize)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(len(self.sizes) - 1, dtype, tuple(shape), strides, 0)

    def assign(self, out: View, expression: str, *operands: View, serial: bool = False) -> View:
        if math.prod(out.shape):
            spread = [squeezed(broadcast(operand, out.shape)) for operand in operands]
            self.kernels.append(Loop([Statement(squeezed(out), expression, spread)], serial))
        return out

    def reduce(self, out: View, reducer: Reducer, term: str, *operands: View) -> View:
        """`out` has the operands' axes, with size 1 on those that are reduced."""
        spread = [broadcast(operand, _common_shape(operands)) for operand in operands]
        self.kernels.append(Reduction(reducer, Statement(out, term, spread)))
        return out


def _common_shape(views: Sequence[View]) -> list[int]:
    rank = max(len(view.shape) for view in views)
    return [
        max(sizes) for sizes in zip(*((1,) * (rank - len(v.shape)) + v.shape for v in views), strict=True)
    ]
