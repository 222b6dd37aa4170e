"""A trace as a program: its memory laid out once, its kernels built, and torch's calls in between."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl.compile.cpp import blas, cache, source
from rl.compile.cpp.kernels import TYPES, Kernel, Product
from rl.compile.cpp.lowering import accesses, kept_storages, lowered
from rl.compile.recorder import Call, Trace, View, is_draw, leaves, mapped, tensor_at
from rl.compile.tracing import Entry

_PRELUDE = Path(__file__).with_name("prelude.h")
_ALIGNMENT = 64
_FAULTS: dict[int, Any] = {
    1: partial(IndexError, "index out of range"),
    2: partial(ZeroDivisionError, "integer division or modulo by zero"),
}

_DRAWS: dict[str, Any] = {
    **dict.fromkeys(
        ("aten.randn.default", "aten.randn.generator", "aten.randn_like.default"), Tensor.normal_
    ),
    **dict.fromkeys(("aten.rand.default", "aten.rand.generator", "aten.rand_like.default"), Tensor.uniform_),
    **dict.fromkeys(("aten.randint.default", "aten.randint.generator", "aten.randint.low"), Tensor.random_),
}


def _run(function: Callable[[], Any]) -> None:
    function()


class Build:
    """What follows from a trace's operations and shapes alone: the library, and the layout of its memory."""

    def __init__(self, trace: Trace, threads: int) -> None:
        built = lowered(trace, has_blas=any(blas.chosen().addresses))
        self.table, self.numbers = built.table, built.numbers or bytearray(1)
        self.uses_blas = any(isinstance(kernel, Product) for kernel in built.kernels)
        self._places = {storage: place for place, storage in enumerate((*trace.state, built.table), 1)}
        parts = _written_out(built.kernels, kept_storages(trace), threads)
        self.starts, self.size = _laid_out(parts, trace.outputs, self._places, built.sizes)
        runs: list[list[Any]] = [
            list(run) for _, run in itertools.groupby(parts, lambda part: isinstance(part, Call))
        ]
        self.library = cache.library(self._source(runs))
        weakref.finalize(self, cache.unload, self.library).atexit = False
        places = {id(call): place for place, call in enumerate(trace.calls)}
        self.steps: list[str | int] = []  # Each names a function of the library, or one of the trace's calls.
        for number, run in enumerate(runs):
            self.steps += [places[id(call)] for call in run] if isinstance(run[0], Call) else [f"run{number}"]

    def _source(self, runs: list[list[Any]]) -> str:
        names: dict[str, str] = {}
        entries = []
        for number, run in enumerate(runs):
            if not isinstance(run[0], Call):
                calls = ""
                for text, views, split in run:
                    name = names.setdefault(text, f"kernel{len(names)}")
                    calls += source.call(name, ", ".join(map(self._pointer, views)), split)
                body = f"return guarded([](char** m) {{\n{calls}}}, table, iterations);"
                entries.append(f'extern "C" int run{number}(Table* table, int iterations) {{{body}}}')
        return "\n".join(
            [_PRELUDE.read_text(), *(f"KERNEL {name}{text}" for text, name in names.items()), *entries]
        )

    def _pointer(self, view: View) -> str:
        start = self.starts.get(view.storage, 0) + view.offset * view.dtype.itemsize
        return f"({TYPES[view.dtype]}*)(m[{self._places.get(view.storage, 0)}] + {start})"


class Builds(dict[str, Build]):
    """Those that several programs share, by `_key`."""


def _key(trace: Trace, threads: int) -> str:
    """All that a `Build` reads, as text, which tells 1 from 1.0 and 0.0 from -0.0."""
    calls = [mapped(call, torch.Generator, type) if is_draw(call) else call for call in trace.calls]
    return repr((calls, trace.outputs, trace.sizes, list(trace.state), threads, torch.get_default_dtype()))


class Program:
    """Calling it runs the trace `iterations` times, and gives its outputs, which last until the next call.

    Programs that are given the same `builds` share one if their traces have the same operations.
    """

    def __init__(self, trace: Trace, iterations: int = 1, builds: Builds | None = None) -> None:
        threads = torch.get_num_threads() if blas.thread_pool() else 1
        builds, key = (Builds(), "") if builds is None else (builds, _key(trace, threads))
        if key not in builds:
            builds[key] = Build(trace, threads)
        self._build = build = builds[key]
        self._state = trace.state | {build.table: torch.frombuffer(build.numbers, dtype=torch.uint8)}
        self._arena = torch.zeros(build.size, dtype=torch.uint8, device="cpu")
        memory = [tensor.untyped_storage().data_ptr() for tensor in (self._arena, *self._state.values())]
        addresses = blas.chosen().addresses if build.uses_blas else (0, 0, 0)
        entries = (*addresses, blas.thread_pool(), threads, *memory)
        self._table = (ctypes.c_void_p * len(entries))(*entries)

        self.in_torch = [str(trace.calls[step].operation) for step in build.steps if isinstance(step, int)]
        self._repeats, in_native_code = (iterations, 1) if self.in_torch else (1, iterations)
        self._steps: list[Callable[[], int | None]] = [
            self._in_torch(trace.calls[step])
            if isinstance(step, int)
            else partial(build.library[step], self._table, in_native_code)
            for step in build.steps
        ]
        self.outputs = list(map(self._tensor, trace.outputs))

    def __call__(self) -> list[Tensor]:
        for _ in range(self._repeats):
            for step in self._steps:
                if fault := step():
                    raise _FAULTS[fault]()
        return self.outputs

    def entry(self) -> Entry | None:
        """None if a part of the program runs in torch."""
        if self.in_torch or not self._build.steps:
            return None
        function = ctypes.cast(self._build.library[str(self._build.steps[0])], ctypes.c_void_p)
        return Entry(function.value or 0, ctypes.addressof(self._table), _FAULTS, self)

    def _tensor(self, view: View) -> Tensor:
        if view.storage in self._state:
            return tensor_at(view, self._state[view.storage])
        return tensor_at(view, self._arena, self._build.starts.get(view.storage, 0))

    def _in_torch(self, call: Call) -> Callable[[], None]:
        if fill := _DRAWS.get(str(call.operation)):  # The same numbers, drawn in their place.
            bounds = (0, *call.args[:-1])[-2:] if fill is Tensor.random_ else ()
            return partial(
                _run,
                partial(fill, self._tensor(call.result), *bounds, generator=call.kwargs.get("generator")),
            )
        args, kwargs = mapped((call.args, call.kwargs), View, self._tensor)
        given = {view.storage for view in leaves((call.args, call.kwargs))}
        targets = [
            (place, self._tensor(view))
            for place, view in enumerate(leaves(call.result))
            if view.storage not in given
        ]
        operation = partial(call.operation, *args, **kwargs)

        def step() -> None:
            result = operation()
            results = [result] if type(result) is Tensor else list(leaves(result, Tensor))
            for place, target in targets:
                target.copy_(results[place])

        return step


def _written_out(kernels: list[Kernel], live: set[int], threads: int) -> list[source.Function | Call]:
    parts: list[source.Function | Call] = []
    for kernel in reversed(kernels):
        parts.append(kernel if isinstance(kernel, Call) else source.of_kernel(kernel, live, threads))
        live.update(view.storage for view in _views(parts[-1]))
    return parts[::-1]


def _views(part: source.Function | Call) -> list[View]:
    return [view for views in accesses(part) for view in views] if isinstance(part, Call) else part.arguments


def _laid_out(
    parts: list[source.Function | Call], outputs: list[View], state: Container[int], sizes: list[int]
) -> tuple[dict[int, int], int]:
    """Each temporary storage's offset, and the total bytes. Memory is reused after a storage's last use."""
    uses = [[view.storage for view in views] for views in (*map(_views, parts), outputs)]
    last = {storage: time for time, storages in enumerate(uses) for storage in storages}
    starts: dict[int, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end and last use.
    total = 0
    for time, storages in enumerate(uses):
        taken = [block for block in taken if block[2] >= time]
        for storage in storages:
            if storage not in starts and storage not in state:
                size, start = -(-sizes[storage] // _ALIGNMENT) * _ALIGNMENT, 0
                for begin, end, _ in sorted(taken):
                    if begin - start >= size:
                        break
                    start = end
                starts[storage], total = start, max(total, start + size)
                taken.append((start, start + size, last[storage]))
    return starts, total
