"""Rules for the operations that are not elementwise. Each takes the result, then torch's arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl.compile.cpp import products
from rl.compile.cpp.kernels import (
    MOST_TERMS,
    TYPES,
    Builder,
    Reducer,
    Unsupported,
    axes,
    broadcast,
    cast,
    literal,
    narrowed,
    shaped,
    summing,
    unsqueezed,
)
from rl.compile.recorder import View


def _reduce(
    kind: str, builder: Builder, out: View, source: View, over: Any = None, keep: bool = False, *_: Any
) -> None:
    if over == [] and kind in ("any", "all"):
        raise Unsupported
    rank, name = len(source.shape), TYPES[source.dtype]
    listed = range(rank) if over is None or over == [] else over if isinstance(over, list) else [over]
    reduced = sorted({axis % rank for axis in listed}) if rank else []
    count = math.prod(source.shape[axis] for axis in reduced)
    if count > MOST_TERMS or (kind.startswith("arg") and len(reduced) > 1):
        raise Unsupported
    for axis in reduced if len(out.shape) < rank else ():
        out = unsqueezed(out, axis)
    term = cast("{0}", out.dtype)
    lowest, highest = f"lowest<{name}>()", f"highest<{name}>()"
    reducer, term = {
        "sum": (summing(out.dtype), term),
        "mean": (summing(out.dtype, f"total / {count}"), term),
        "norm": (summing(out.dtype, "maths::sqrt(total)"), f"{term} * {term}"),
        "max": (Reducer(name, lowest, "total = larger(total, term)"), term),
        "min": (Reducer(name, highest, "total = smaller(total, term)"), term),
        "any": (Reducer("Byte", "0", "total |= term"), "Byte({0} != 0)"),
        "all": (Reducer("Byte", "1", "total &= term"), "Byte({0} != 0)"),
        "argmax": (
            Reducer(f"Best<{name}>", "{}", "total.see(term, term > total.value)", "total.place"),
            "{0}",
        ),
        "argmin": (
            Reducer(f"Best<{name}>", "{}", "total.see(term, term < total.value)", "total.place"),
            "{0}",
        ),
    }[kind]
    builder.reduce(out, reducer, term, source)


def _whole(kind: str, builder: Builder, out: View, source: View, *_: Any) -> None:
    _reduce(kind, builder, out, source)


def _with_places(kind: str, builder: Builder, outs: list[View], *arguments: Any) -> None:
    _reduce(kind, builder, outs[0], *arguments)
    _reduce(f"arg{kind}", builder, outs[1], *arguments)


def _norm(builder: Builder, out: View, source: View, order: float, *others: Any) -> None:
    if order != 2:
        raise Unsupported
    _reduce("norm", builder, out, source, *others)


def _cumsum(builder: Builder, out: View, source: View, axis: int, *_: Any) -> None:
    if not source.shape or (out.dtype.is_floating_point and source.shape[axis] > 1024):
        raise Unsupported
    builder.assign(out, cast("{0}", out.dtype), source)
    rest = narrowed(out, axis, 1, out.shape[axis] - 1)
    builder.assign(rest, f"{{out}} += (&{{out}})[-{out.strides[axis]}]", serial=True)


def _cummax(builder: Builder, outs: list[View], source: View, axis: int) -> None:
    if not source.shape:
        raise Unsupported
    values, places = outs
    builder.assign(values, "{0}", source)
    builder.assign(places, "0")
    rest, count = (
        [narrowed(view, axis, 1, source.shape[axis] - 1) for view in (values, places, source)],
        builder.temporary(source.shape, torch.int64),
    )
    builder.assign(rest[0], f"{{out}} = larger({{out}}, (&{{out}})[-{values.strides[axis]}])", serial=True)
    _cumsum(builder, count, builder.assign(count, "1"), axis)
    keeps = f"{{0}} == {{1}} || {{1}} != {{1}} ? {{2}} - 1 : (&{{out}})[-{places.strides[axis]}]"
    builder.assign(
        rest[1],
        f"{{out}} = {keeps}",
        rest[0],
        rest[2],
        narrowed(count, axis, 1, source.shape[axis] - 1),
        serial=True,
    )


def _cat(builder: Builder, out: View, parts: list[View], axis: int) -> None:
    start = 0
    for part in (part for part in parts if math.prod(part.shape)):
        builder.assign(narrowed(out, axis, start, part.shape[axis]), cast("{0}", out.dtype), part)
        start += part.shape[axis]


def _stack(builder: Builder, out: View, parts: list[View], axis: int) -> None:
    _cat(builder, out, [unsqueezed(part, axis) for part in parts], axis)


def _repeat(builder: Builder, out: View, source: View, counts: list[int]) -> None:
    own = [(1, 0)] * (len(counts) - len(source.shape)) + axes(source)
    tiles = [
        ((n, size * step), (size, step)) for n, (size, _), step in zip(counts, own, out.strides, strict=True)
    ]
    builder.assign(
        shaped(out, (axis for pair in tiles for axis in pair)),
        "{0}",
        shaped(source, (axis for each in own for axis in ((1, 0), each))),
    )


def _slice_backward(
    builder: Builder, out: View, part: View, _: Any, axis: int, start: int, end: int, step: int
) -> None:
    builder.assign(out, "0")
    first = slice(start, end, step).indices(out.shape[axis])[0]
    builder.assign(narrowed(out, axis, first, part.shape[axis], step), "{0}", part)


def _select_backward(builder: Builder, out: View, part: View, _: Any, axis: int, place: int) -> None:
    _slice_backward(builder, out, unsqueezed(part, axis), None, axis, place, out.shape[axis], 1)


def _indexed(
    view: View, axis: int, shape: tuple[int, ...], name: str, wraps: bool = False
) -> tuple[View, str]:
    """The view with stride 0 on that axis, and C++ for its element at the index in operand 1."""
    if len(view.shape) != len(shape) or not shape:
        raise Unsupported
    strides, size = list(view.strides), view.shape[axis]
    step, strides[axis] = strides[axis], 0
    place = f"{{1}} + ({{1}} < 0) * {size}" if wraps else "{1}"
    return shaped(view, zip(shape, strides, strict=True)), f"(&{name})[within({place}, {size}) * {step}]"


def _along(places: View, axis: int, rank: int) -> View:
    """An index vector, broadcast along that axis."""
    if not rank:
        raise Unsupported
    return shaped(places, (axes(places) or [(1, 0)]) + [(1, 0)] * (rank - 1 - axis % rank))


def _gather(builder: Builder, out: View, source: View, axis: int, places: View, *_: Any) -> None:
    source, element = _indexed(source, axis, out.shape, "{0}")
    builder.assign(out, f"{{out}} = {element}", source, places, serial=True)


def _index_select(builder: Builder, out: View, source: View, axis: int, places: View) -> None:
    _gather(builder, out, source, axis, _along(places, axis, len(out.shape)))


def _index(builder: Builder, out: View, source: View, indices: list[View | None]) -> None:
    *before, places = indices
    if any(before) or places is None or places.dtype != torch.int64:
        raise Unsupported
    axis, rank, own = len(before), len(places.shape), axes(source)
    if not rank:
        out, places, rank = unsqueezed(out, axis), unsqueezed(places, 0), 1
    source = shaped(source, own[:axis] + [(1, 0)] * (rank - 1) + own[axis:])
    source, element = _indexed(source, axis + rank - 1, out.shape, "{0}", wraps=True)
    places = shaped(places, axes(places) + [(1, 0)] * (len(own) - axis - 1))
    builder.assign(out, f"{{out}} = {element}", source, places, serial=True)


def _scatter(
    sign: str, builder: Builder, out: View, before: View, axis: int, places: View, values: View
) -> None:
    if out.dtype == torch.bool and sign != "=":
        raise Unsupported
    if out != before:
        builder.assign(out, "{0}", before)
    target, element = _indexed(out, axis, places.shape, "{out}")
    values = shaped(values, zip(places.shape, values.strides, strict=True))
    builder.assign(target, f"{element} {sign} {{0}}", values, places, serial=True)


def _scatter_reduce(
    builder: Builder, out: View, before: View, axis: int, places: View, values: View, kind: str, keeps: bool
) -> None:
    if kind != "amax" or keeps:
        raise Unsupported
    _scatter("=", builder, out, before, axis, places, values)
    target, element = _indexed(out, axis, places.shape, "{out}")
    values = shaped(values, zip(places.shape, values.strides, strict=True))
    builder.assign(target, f"{element} = larger({element}, {{0}})", values, places, serial=True)


def _index_copy(builder: Builder, out: View, before: View, axis: int, places: View, values: View) -> None:
    places = broadcast(_along(places, axis, len(values.shape)), values.shape)
    _scatter("=", builder, out, before, axis, places, values)


def _statistic(builder: Builder, like: View, over: list[int]) -> View:
    reduced = [axis % len(like.shape) for axis in over] if like.shape else []
    if math.prod(like.shape[axis] for axis in reduced) > MOST_TERMS:
        raise Unsupported
    return builder.temporary([1 if axis in reduced else n for axis, n in enumerate(like.shape)], like.dtype)


def _softmax(logs: bool, builder: Builder, out: View, logits: View, axis: int, _: bool) -> None:
    peak, total = _statistic(builder, out, [axis]), _statistic(builder, out, [axis])
    _reduce("max", builder, peak, logits, axis, True)
    builder.assign(out, "maths::exp({0} - {1})", logits, peak)
    builder.reduce(total, summing(out.dtype), "{0}", out)
    if logs:
        builder.assign(out, "{0} - {1} - {2}", logits, peak, builder.assign(total, "maths::log({0})", total))
    else:
        builder.assign(out, "{0} / {1}", out, total)


def _softmax_backward(
    logs: bool, builder: Builder, out: View, slope: View, result: View, axis: int, _: Any
) -> None:
    total = _statistic(builder, out, [axis])
    builder.reduce(total, summing(out.dtype), "{0}" if logs else "{0} * {1}", slope, result)
    builder.assign(out, "{0} - maths::exp({1}) * {2}" if logs else "{1} * ({0} - {2})", slope, result, total)


def _layer_norm(
    builder: Builder, outs: list[View], source: View, shape: list[int], gain: Any, bias: Any, epsilon: float
) -> None:
    (out, mean, scale), count = outs, math.prod(shape)
    _reduce("mean", builder, mean, source, list(range(-len(shape), 0)), True)
    inverse = f"1 / maths::sqrt(total / {count} + {literal(epsilon, out.dtype)})"
    builder.reduce(scale, summing(out.dtype, inverse), "({0} - {1}) * ({0} - {1})", source, mean)
    builder.assign(out, "({0} - {1}) * {2}", source, mean, scale)
    for sign, operand in (("*", gain), ("+", bias)):
        if operand:
            builder.assign(out, f"{{0}} {sign} {{1}}", out, operand)


def _layer_norm_backward(
    builder: Builder,
    outs: list[Any],
    slope: View,
    source: View,
    shape: list[int],
    mean: View,
    scale: View,
    *rest: Any,
) -> None:
    gain, inner, normed = rest[0], list(range(-len(shape), 0)), "(({1} - {2}) * {3})"
    operands = [slope, source, mean, scale, gain or scale]
    if outs[0]:
        scaled, average = (
            "({0} * {4})" if gain else "{0}",
            summing(slope.dtype, f"total / {math.prod(shape)}"),
        )
        parts = [
            builder.reduce(_statistic(builder, slope, inner), average, term, *operands)
            for term in (scaled, f"{scaled} * {normed}")
        ]
        builder.assign(outs[0], f"({scaled} - {{5}} - {normed} * {{6}}) * {{3}}", *operands, *parts)
    for out, term in zip(outs[1:], (f"{{0}} * {normed}", "{0}"), strict=True):
        if out:
            spread = shaped(out, [(1, 0)] * (len(slope.shape) - len(shape)) + axes(out))
            builder.reduce(spread, summing(out.dtype), term, *operands)


RULES: dict[str, Callable[..., None]] = {
    **{f"{kind}.default": partial(_whole, kind) for kind in ("sum", "mean", "max", "min", "any", "all")},
    **{f"{kind}.dim": partial(_reduce, kind) for kind in ("mean", "any", "all")},
    **{f"{kind}.dims": partial(_reduce, kind) for kind in ("any", "all")},
    **{f"{kind}.dim": partial(_with_places, kind) for kind in ("max", "min")},
    **{f"a{kind}.default": partial(_reduce, kind) for kind in ("max", "min")},
    **{f"{kind}.default": partial(_reduce, kind) for kind in ("argmax", "argmin")},
    **dict.fromkeys(("mm.default", "bmm.default"), products.product),
    **dict.fromkeys(("addmm.default", "baddbmm.default"), products.biased),
    **dict.fromkeys(("mv.default", "dot.default"), products.by_vector),
    "sum.dim_IntList": partial(_reduce, "sum"),
    "linalg_vector_norm.default": _norm,
    "cumsum.default": _cumsum,
    "cummax.default": _cummax,
    "cat.default": _cat,
    "stack.default": _stack,
    "repeat.default": _repeat,
    "slice_backward.default": _slice_backward,
    "select_backward.default": _select_backward,
    "gather.default": _gather,
    "index_select.default": _index_select,
    "index.Tensor": _index,
    "index_copy.default": _index_copy,
    "scatter.src": partial(_scatter, "="),
    "scatter_add.default": partial(_scatter, "+="),
    "scatter_reduce.two": _scatter_reduce,
    "_softmax.default": partial(_softmax, False),
    "_log_softmax.default": partial(_softmax, True),
    "_softmax_backward_data.default": partial(_softmax_backward, False),
    "_log_softmax_backward_data.default": partial(_softmax_backward, True),
    "native_layer_norm.default": _layer_norm,
    "native_layer_norm_backward.default": _layer_norm_backward,
}
