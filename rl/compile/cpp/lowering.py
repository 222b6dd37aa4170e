"""Lowers a trace's operations to kernels, drops the unused ones, and fuses loops."""

import math

import torch

from rl.compile import torch_internals
from rl.compile.cpp import elementwise
from rl.compile.cpp.kernels import TYPES, Builder, Kernel, Loop, Product, Reduction, TiledProduct, Unsupported
from rl.compile.cpp.rules import RULES
from rl.compile.recorder import Call, Trace, View, is_draw, leaves

_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "is_same_size")
_IN_PLACE = ("cumsum", "index_copy", "scatter", "scatter_add", "scatter_reduce")  # These rules can.
_LOOK_BACK, _LONGEST_LOOP = 24, 48  # In kernels, and in statements.


def lowered(trace: Trace, has_blas: bool) -> Builder:
    builder = Builder(trace.sizes)
    for call in trace.calls:
        known = len(builder.kernels)
        try:
            _lower(builder, call)
            if not has_blas and any(isinstance(kernel, Product) for kernel in builder.kernels[known:]):
                raise Unsupported
        except Unsupported:
            builder.kernels[known:] = [call]
    builder.kernels = _fused(_needed(builder.kernels, kept_storages(trace)))
    return builder


def kept_storages(trace: Trace) -> set[int]:
    return {*trace.state, *(view.storage for view in trace.outputs)}


def _lower(builder: Builder, call: Call) -> None:
    operation, results = call.operation, list(leaves(call.result))
    name, _, overload = operation.__name__.partition(".")
    views, writes = list(leaves((call.args, call.kwargs))), _written(call)
    aliases = {view.storage for view in results} <= {view.storage for view in views}
    if torch.Tag.inplace_view in operation.tags or name in _UNFILLED or (results and aliases and not writes):
        return  # Its results are other views of what is there.
    name, in_place = name.removesuffix("_"), name.endswith("_")
    given = torch_internals.named_arguments(operation, call.args, call.kwargs)
    if (
        any(view.dtype not in TYPES for view in views + results)
        or len(writes) != in_place
        or (in_place and not results)
    ):
        raise Unsupported
    if in_place and any(
        _overlap(results[0], view)
        for view in views[1:]
        if view != results[0] or name not in elementwise.EXPRESSIONS
    ):
        raise Unsupported  # The result then depends on the order of torch's own loop.
    if name in elementwise.EXPRESSIONS and len(results) == 1:
        elementwise.lower(builder, name, in_place, given, results[0])
        return
    rule = None if in_place and name not in _IN_PLACE else RULES.get(f"{name}.{overload}")
    if rule is None or any(v.dtype == torch.bfloat16 or not math.prod(v.shape) for v in views + results):
        raise Unsupported
    rule(builder, call.result, *given.values())


def _overlap(one: View, other: View) -> bool:
    """Whether the stretches of memory that they span meet."""
    if one.storage != other.storage:
        return False
    starts, ends = [], []
    for view in (one, other):
        span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        starts.append(view.offset * view.dtype.itemsize)
        ends.append((view.offset + span) * view.dtype.itemsize)
    return max(starts) < min(ends)


def _written(call: Call) -> list[View]:
    return torch_internals.written_arguments(call.operation, call.args, call.kwargs)


def accesses(kernel: Kernel) -> tuple[list[View], list[View]]:
    """The views that a kernel reads, and those that it writes."""
    if isinstance(kernel, Call):
        return list(leaves((kernel.args, kernel.kwargs))), [*leaves(kernel.result), *_written(kernel)]
    if isinstance(kernel, Product):
        return [kernel.left, kernel.right], [kernel.out]
    if isinstance(kernel, TiledProduct):
        reads, writes = accesses(kernel.then)
        return [kernel.left, kernel.right, *reads], writes
    statements = [kernel.terms] if isinstance(kernel, Reduction) else kernel.statements
    return [view for each in statements for view in each.operands], [each.out for each in statements]


def _storages(kernel: Kernel) -> tuple[set[int], set[int]]:
    reads, writes = accesses(kernel)
    return {view.storage for view in reads}, {view.storage for view in writes}


def _needed(kernels: list[Kernel], live: set[int]) -> list[Kernel]:
    """Drops kernels whose results nothing reads. A random draw stays, since it advances a generator."""
    needed = []
    for kernel in reversed(kernels):
        reads, writes = _storages(kernel)
        stays = isinstance(kernel, Call) and (
            is_draw(kernel) or kernel.operation.namespace != "aten" or not writes
        )
        if stays or writes & live:
            needed.append(kernel)
            live = live | reads
    return needed[::-1]


def _fused(kernels: list[Kernel]) -> list[Kernel]:
    """A loop joins the latest kernel that it depends on, if that ends in a loop over the same elements."""
    result: list[tuple[Kernel, set[int], set[int]]] = []
    for kernel in kernels:
        reads, writes = _storages(kernel)
        for earlier, its_reads, its_writes in result[:-_LOOK_BACK:-1]:
            if its_writes & (reads | writes) or its_reads & writes:
                loop = earlier
                if isinstance(earlier, TiledProduct) and not writes & {
                    earlier.left.storage,
                    earlier.right.storage,
                }:
                    loop = earlier.then
                if isinstance(loop, Loop) and isinstance(kernel, Loop) and _can_join(loop, kernel):
                    loop.statements += kernel.statements
                    its_reads |= reads
                    its_writes |= writes
                else:
                    result.append((kernel, reads, writes))
                break
        else:
            result.append((kernel, reads, writes))
    return [kernel for kernel, _, _ in result]


def _can_join(first: Loop, second: Loop) -> bool:
    """Two loops fuse only if each written storage has a single view, so that elements stay independent."""
    if first.serial or second.serial or len(first.statements) >= _LONGEST_LOOP:
        return False
    if first.statements[0].out.shape != second.statements[0].out.shape:
        return False
    reads, writes = accesses(Loop(first.statements + second.statements))
    written = {view.storage: view for view in writes}
    return all(written.get(view.storage, view) == view for view in reads + writes)
