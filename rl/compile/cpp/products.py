"""Rules for matrix products: in registers, as plain sums, or in BLAS. Only shapes and strides decide."""

import torch

from rl.compile.cpp.kernels import (
    COLUMNS,
    MOST_TERMS,
    Builder,
    Loop,
    Product,
    Statement,
    TiledProduct,
    Unsupported,
    narrowed,
    squeezed,
    summing,
    transposed,
    unsqueezed,
)
from rl.compile.recorder import View

_THIN = 8  # With an axis of up to this size, a product has too little arithmetic for BLAS to gain.
_MOST_CACHED = 2**16  # Elements of a right factor. BLAS takes larger ones.
_MOST_COLUMNS = 4096  # Four rows of them are kept on the stack.


def product(builder: Builder, out: View, left: View, right: View) -> None:
    """A matrix product, or a batch of them."""
    if len(out.shape) == 2:
        out, left, right = (unsqueezed(view, 0) for view in (out, left, right))
    (_, rows, inner), columns = left.shape, right.shape[2]
    if not out.dtype.is_floating_point or out.dtype != left.dtype:
        raise Unsupported
    is_float32, is_thin = (
        out.dtype == torch.float32,
        min(rows, inner, columns) <= _THIN and inner <= MOST_TERMS,
    )
    if is_float32 and (is_thin or inner * columns <= _MOST_CACHED) and inner <= MOST_TERMS:
        if _THIN < columns <= _MOST_COLUMNS and (rows > _THIN or _has_dense_rows(right)):
            return _in_registers(builder, out, left, right)
        if rows <= _MOST_COLUMNS and _has_dense_rows(transposed(left)):
            return _in_registers(builder, transposed(out), transposed(right), transposed(left))
    if is_thin:
        return _as_sums(builder, out, left, right)
    if not (is_float32 and out.strides[2] == 1 and _suits_blas(out)):
        raise Unsupported
    left, right = (view if _suits_blas(view) else _copy(builder, view) for view in (left, right))
    return builder.kernels.append(Product(out, left, right))


def _in_registers(builder: Builder, out: View, left: View, right: View) -> None:
    # A vector that straddles two cache lines takes two loads, and weights lie anywhere in their flat vector.
    if not _has_dense_rows(right) or (right.offset % COLUMNS and left.shape[1] >= 64):
        *others, columns = right.shape
        padded = builder.temporary((*others, max(columns, COLUMNS)), right.dtype)
        right = builder.assign(narrowed(padded, 2, 0, columns), "{0}", right)
    builder.kernels.append(TiledProduct(out, left, right, Loop([Statement(squeezed(out), "total", [])])))


def _as_sums(builder: Builder, out: View, left: View, right: View) -> None:
    (_, rows, inner), columns = left.shape, right.shape[2]
    if 1 < columns <= _THIN < min(inner, rows) and left.strides[2] == 1 != right.strides[1]:
        right = transposed(_copy(builder, transposed(right)))  # Dense along the sum.
    factors = unsqueezed(left, 3), unsqueezed(right, 1)
    builder.reduce(unsqueezed(out, 2), summing(out.dtype), "{0} * {1}", *factors)


def _copy(builder: Builder, view: View) -> View:
    return builder.assign(builder.temporary(view.shape, view.dtype), "{0}", view)


def _has_dense_rows(view: View) -> bool:
    return view.strides[2] == 1 and view.shape[2] >= COLUMNS


def _suits_blas(view: View) -> bool:
    (_, rows, columns), (_, down, across) = view.shape, view.strides
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def biased(
    builder: Builder, out: View, bias: View, left: View, right: View, beta: float, alpha: float
) -> None:
    if beta != 1 or alpha != 1:
        raise Unsupported
    product(builder, out, left, right)
    builder.assign(out, "{0} + {1}", out, bias)


def by_vector(builder: Builder, out: View, left: View, right: View) -> None:
    if not out.shape:
        out, left = unsqueezed(out, 0), unsqueezed(left, 0)
    product(builder, unsqueezed(out, 1), left, unsqueezed(right, 1))
