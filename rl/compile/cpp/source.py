"""A kernel as a C++ function. Its sizes are constants and its arguments pointers, so equal ones share it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from rl.compile.cpp.kernels import COLUMNS, TYPES, Loop, Product, Reduction, TiledProduct, broadcast
from rl.compile.recorder import View

_SIMD = "\n#pragma omp simd"
_LANES, _TILE, _LONGEST_ROW = 16, 64, 4096
_TILE_ROWS, _BLOCK_GRAIN = 4, 8  # As prelude.h assumes.
_BLOCK_ROWS, _LARGE_FACTOR = 64, 2**15
_SHARED_ELEMENTS, _SHARED_PRODUCTS = 2**16, 2**21  # Less work than this does not repay waking threads.


class Split(NamedTuple):
    """Threads share an axis of this size, in pieces that are multiples of `grain`."""

    size: int
    grain: int


class Function(NamedTuple):
    text: str  # The parameter list and the body.
    arguments: list[View]
    split: Split | None = None  # If so, the function also takes the range `begin` to `end` of that axis.


def of_kernel(kernel: Loop | Reduction | Product | TiledProduct, live: set[int], threads: int) -> Function:
    """The function stores only to the `live` storages. The other results stay in registers."""
    if isinstance(kernel, Loop):
        return _of_loop(kernel, live, threads)
    if isinstance(kernel, TiledProduct):
        return _of_tiled_product(kernel, live, threads)
    return _of_product(kernel, threads) if isinstance(kernel, Product) else _of_reduction(kernel, threads)


def call(name: str, pointers: str, split: Split | None) -> str:
    if split is None:
        return f"{name}({pointers});\n"
    work = f"[=](Long begin, Long end) {{{name}({pointers}, begin, end);}}"
    return f"share({split.size}, {split.grain}, {work});\n"


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # One for each view.


class _Parameters:
    """A function's pointers, one for each view that its body uses."""

    def __init__(self) -> None:
        self._used: dict[View, str] = {}
        self.split: Split | None = None

    def pointer(self, view: View) -> str:
        return self._used.setdefault(view, f"a{len(self._used)}")

    def function(self, body: str) -> Function:
        parameters = ", ".join(f"{TYPES[view.dtype]}* __restrict {name}" for view, name in self._used.items())
        parameters += ", Long begin, Long end" if self.split else ""
        return Function(f"({parameters}) {{{body}\n}}", list(self._used), self.split)


class _Nest(_Parameters):
    """Nested loops over the elements of views of one shape, in the first one's order in memory."""

    def __init__(self, views: Sequence[View], ordered: bool = True) -> None:
        super().__init__()
        self._shared = -1
        self.views = list(dict.fromkeys(views))
        every = [
            _Axis(n, tuple(v.strides[i] for v in self.views)) for i, n in enumerate(views[0].shape) if n > 1
        ]
        self.axes: list[_Axis] = []
        for axis in sorted(every, key=lambda axis: axis.strides, reverse=True) if ordered else every:
            if self.axes and self.axes[-1].strides == tuple(axis.size * stride for stride in axis.strides):
                self.axes[-1] = _Axis(self.axes[-1].size * axis.size, axis.strides)
            else:
                self.axes.append(axis)

    def element(self, view: View) -> str:
        place = self.views.index(view)
        steps = [f"{axis.strides[place]} * i{n}" for n, axis in enumerate(self.axes) if axis.strides[place]]
        return f"{self.pointer(view)}[{' + '.join(steps) or 0}]"

    def share(self, outer: Sequence[int], threads: int, inner: int | None = None) -> None:
        """Splits the longest `outer` axis, or else the `inner` one into whole vectors, so no bit changes."""
        if threads > 1 and math.prod(axis.size for axis in self.axes) >= _SHARED_ELEMENTS:
            number = max(outer, key=lambda number: self.axes[number].size, default=inner)
            if number is not None:
                self._shared, self.split = number, Split(self.axes[number].size, 1 if outer else 256)

    def loops(self, numbers: Sequence[int], body: str, pragma: str = "") -> str:
        """The pragma goes before the innermost loop."""
        for number in reversed(numbers):
            i, (begin, end) = f"i{number}", _range(self.axes[number].size, number == self._shared)
            body = f"{pragma}\nfor (Long {i} = {begin}; {i} < {end}; {i}++) {{{body}}}"
            pragma = ""
        return body


def _range(size: int, is_shared: object) -> tuple[int | str, int | str]:
    return ("begin", "end") if is_shared else (0, size)


def _of_loop(loop: Loop, live: set[int], threads: int) -> Function:
    nest = _Nest([view for each in loop.statements for view in (each.out, *each.operands)], not loop.serial)
    order = list(range(len(nest.axes)))
    if loop.serial:
        ((out, statement, operands),) = loop.statements
        text = statement.format(*map(nest.element, operands), out=nest.element(out))
        return nest.function(nest.loops(order, f"\n{text};"))
    if transposition := _transposition(loop):
        return transposition
    if order and nest.axes[-1].size < _LANES // 2:  # Too short a row for the processor's vectors.
        order.sort(key=lambda number: nest.axes[number].size)
    nest.share(order[:-1], threads, *order[-1:])
    return nest.function(nest.loops(order, _statements(loop, live, nest.element), _SIMD))


def _statements(loop: Loop, live: set[int], element: Callable[[View], str]) -> str:
    lines: list[str] = []
    values: dict[View, str] = {}
    for out, expression, operands in loop.statements:
        for view in operands:
            if view not in values:
                values[view] = f"v{len(lines)}"
                lines.append(f"{TYPES[view.dtype]} {values[view]} = {element(view)};")
        lines.append(f"{TYPES[out.dtype]} v{len(lines)} = {expression.format(*map(values.get, operands))};")
        values[out] = f"v{len(lines) - 1}"
    stored = dict.fromkeys(each.out for each in loop.statements if each.out.storage in live)
    lines += [f"{element(out)} = {values[out]};" for out in stored]
    return "".join(f"\n{line}" for line in lines)


def _transposition(loop: Loop) -> Function | None:
    """A loop that only copies matrices from columns to rows. One element at a time, that is slow."""
    (out, expression, operands), *others = loop.statements
    if others or expression != "{0}" or len(out.shape) not in (2, 3) or min(out.shape[-2:]) < COLUMNS:
        return None
    (source,) = operands
    if {out.dtype, source.dtype} != {torch.float32} or (out.strides[-1], source.strides[-2]) != (1, 1):
        return None
    count, rows, columns = (1, *out.shape)[-3:]
    call = f"a0 + {out.strides[0]} * i, {out.strides[-2]}, a1 + {source.strides[0]} * i, {source.strides[-1]}"
    body = f"for (Long i = 0; i < {count}; i++) transpose({call}, {rows}, {columns});"
    return Function(f"(float* a0, float* a1) {{{body}}}", [out, source])


def _of_reduction(reduction: Reduction, threads: int) -> Function:
    (kind, start, add, result), (out, expression, operands) = reduction.reducer, reduction.terms
    out = broadcast(out, operands[0].shape)
    nest = _Nest([out, *operands])
    kept = [number for number, axis in enumerate(nest.axes) if axis.strides[0]]
    reduced = [number for number in range(len(nest.axes)) if number not in kept]
    target, term = nest.element(out), expression.format(*map(nest.element, operands))
    begin, step, end = (
        f"\n{kind} total = {start};",
        f"\nauto term = {term}; {add};",
        f"\n{target} = {result};",
    )

    def suits_vectors(number: int) -> tuple[bool, int, bool, bool]:
        size, strides = nest.axes[number]
        return (
            size >= _LANES // 2 and max(strides[1:]) <= 1,
            min(size, _LANES),
            number in kept,
            strides[0] == 1,
        )

    inner = max(kept + reduced, key=suits_vectors, default=-1)
    terms, outer = math.prod(nest.axes[n].size for n in reduced), [n for n in kept if n != inner]
    nest.share(outer, threads)
    if inner in kept and terms <= 8:
        unrolled = step
        for number in reversed(reduced):
            unrolled = nest.loops([number], unrolled, "\n#pragma GCC unroll 8")
        return nest.function(nest.loops([*outer, inner], begin + unrolled + end, _SIMD))
    size = nest.axes[inner].size if inner in kept else 0
    tile = _TILE if size % _TILE == 0 else size
    if not size or tile > _LONGEST_ROW:
        if add != "total += term" or inner not in reduced or nest.axes[inner].size < _LANES:
            return nest.function(nest.loops(kept, begin + nest.loops(reduced, step) + end))
        whole, rest = divmod(
            nest.axes[inner].size, _LANES
        )  # A total for each lane, and their sum at the end.
        chunks = _tiles(whole * _LANES, _LANES, _across(inner, _LANES, step))
        chunks += f"{{Long tile = {whole * _LANES};{_across(inner, rest, step)}}}" if rest else ""
        summed = nest.loops([number for number in reduced if number != inner], chunks)
        return nest.function(
            nest.loops(kept, f"{kind} totals[{_LANES}] = {{}};{summed}\n{kind} total = folded(totals);{end}")
        )
    across = partial(_across, inner, tile)
    body = (
        f"{kind} totals[{tile}];{across(f'total = {start};')}{nest.loops(reduced, across(step))}{across(end)}"
    )
    return nest.function(nest.loops(outer, _tiles(size, tile, body)))


def _tiles(size: int, lanes: int, body: str) -> str:
    return f"\nfor (Long tile = 0; tile < {size}; tile += {lanes}) {{{body}}}"


def _across(axis: int, lanes: int, body: str) -> str:
    """Reduces a tile of totals at a time, so that they stay in registers."""
    names = f"Long i{axis} = tile + lane; auto& total = totals[lane];"
    return f"{_SIMD}\nfor (Long lane = 0; lane < {lanes}; lane++) {{{names}{body}}}"


def _of_product(product: Product, threads: int) -> Function:
    (count, rows, columns), out, left, right = product.out.shape, product.out, product.left, product.right
    parameters = _Parameters()
    parameters.split = Split(rows, COLUMNS) if threads > 1 else None
    begin, end = _range(rows, parameters.split)

    def matrix(view: View, row: int | str) -> str:
        by_rows = view.strides[2] == 1 and view.strides[1] >= view.shape[2]
        start = f"{parameters.pointer(view)} + {view.strides[0]} * i + {view.strides[1]} * {row}"
        return f"{{{start}, {int(not by_rows)}, {view.strides[1 if by_rows else 2]}}}"

    matrices = f"{matrix(out, begin)}, {matrix(left, begin)}, {matrix(right, 0)}"
    sizes = f"{end} - {begin}, {columns}, {left.shape[2]}"
    return parameters.function(f"for (Long i = 0; i < {count}; i++) product({sizes}, {matrices});")


def _rows_at_once(rows: int, inner: int, columns: int) -> int:
    """More than a tile's if the right factor is far larger than the L1 cache. They are held on the stack."""
    if rows < _BLOCK_ROWS or inner * columns < _LARGE_FACTOR or max(inner, columns) > 512:
        return min(rows, _TILE_ROWS)
    return math.ceil(rows / math.ceil(rows / _BLOCK_ROWS) / _BLOCK_GRAIN) * _BLOCK_GRAIN


def _of_tiled_product(product: TiledProduct, live: set[int], threads: int) -> Function:
    (count, rows, columns), left, right = product.out.shape, product.left, product.right
    parameters, tile = _Parameters(), _rows_at_once(rows, left.shape[2], columns)
    elements = count * rows * columns
    if threads > 1 and (elements >= _SHARED_ELEMENTS or elements * left.shape[2] >= _SHARED_PRODUCTS):
        parameters.split = Split(rows, tile)
    begin, end = _range(rows, parameters.split)
    indices = [name for name, size in zip(("i0", "i1", "i2"), product.out.shape, strict=True) if size > 1]

    def element(view: View) -> str:
        steps = [f"{stride} * {index}" for stride, index in zip(view.strides, indices, strict=True)]
        return f"{parameters.pointer(view)}[{' + '.join(steps)}]"

    sizes = tile, max(columns, COLUMNS), left.shape[2], *left.strides[1:], right.strides[1]
    return parameters.function(f"""
Rows<{", ".join(map(str, sizes))}> rows;
for (Long i0 = 0; i0 < {count}; i0++) for (Long row = {begin}; row < {end}; row += {tile}) {{
Long first = {f"inside(row, {tile}, {rows})" if rows % tile else "row"};
rows.multiply({parameters.pointer(left)} + {left.strides[0]} * i0 + {left.strides[1]} * first,
    {parameters.pointer(right)} + {right.strides[0]} * i0);
for (Long i1 = row; i1 < first + {tile}; i1++) {{{_SIMD}
for (Long i2 = 0; i2 < {columns}; i2++) {{
float total = rows.totals[i1 - first][i2];{_statements(product.then, live, element)}}}}}}}""")
