"""A guarded trace made runnable: as a C++ program on a CPU, or as a CUDA graph."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rl.compile import cuda, torch_internals
from rl.compile.accelerator import InPlace
from rl.compile.arguments import rebuilt
from rl.compile.batched_graphs import Seat, launched, seat_for
from rl.compile.batched_programs import on_any_core
from rl.compile.cpp.program import Builds, Program
from rl.compile.cpp.transfer import Transfer
from rl.compile.recorder import Recorder, is_draw
from rl.compile.trace import GuardedTrace
from rl.compile.tracing import Backend, Untraceable, cause_of
from rl.compile.variables import Variable, reader
from rl.core.errors import TrainingError
from rl.state.random_streams import global_streams_kept
from rl.system.batch import current_member


class Graph:
    """Raises `Untraceable` if the step cannot be traced or built.

    With `iterations`, the step is the body of a scan, and one call runs it that many times.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        step: Callable[..., Any],
        arguments: Any,
        first_values: dict[str, Any],
        is_block: bool = False,
        iterations: int | None = None,
        may_draw: bool = True,
    ) -> None:
        self._backend, self._name = backend, name
        self._calls, self._checked_calls, self._next_check = 1, 1, 2  # A graph is built for its first call.
        try:
            self._trace = GuardedTrace(step, arguments, first_values, is_block)
            recording, recorder = self._trace.recording, self._trace.recording.recorder
            if not may_draw and any(map(is_draw, recorder.trace.calls)):
                raise Untraceable("it draws random numbers")
            with torch.no_grad(), global_streams_kept():
                self._build(recorder, iterations or 1)
        except Exception as error:  # An error in the step itself is raised again when it runs eagerly.
            raise Untraceable(f"it cannot be compiled ({cause_of(error)})") from None
        self._template, self._results = recording.template, recording.numbers
        self.fills = recording.variables.fills
        inputs = self._trace.inputs
        storages = [recorder.storage(tensor) for tensor in inputs]
        self._used = [place for place, storage in enumerate(storages) if storage is not None]
        self._inputs = [inputs[place] for place in self._used]
        written = () if iterations else recorder.trace.written  # A scan returns its carry instead.
        self._written = [(place, inputs[place]) for place in self._used if storages[place] in written]
        if self._program is not None:
            self._transfer = Transfer(self._inputs, self._program.outputs)

    def _build(self, recorder: Recorder, iterations: int) -> None:
        trace, backend = recorder.trace, self._backend
        self._program: Program | None = None
        self.generators = trace.generators()
        self.seat: Seat | None = None  # In a batch on a GPU.
        self.launch: Callable[[], list[Tensor]]
        member = current_member.get()
        if backend.capture and cuda.holds(trace.devices):
            if member and member.batch.size > 1 and (seat := seat_for(member, self._name, trace, iterations)):
                self.seat, self.launch = seat, lambda: launched([seat])[0]
                return
            try:
                run: Callable[[], list[Tensor]] = cuda.runner(trace, backend.compiles)
                recorder.undo()
                cuda.warm_up(run)
            finally:
                recorder.undo()
        elif backend.compiles and not backend.capture and all(d.type == "cpu" for d in trace.devices):
            if member:
                self._program = Program(trace, iterations, builds=member.batch.shared(Builds))
                run = on_any_core(member, self._program)
            else:
                run = self._program = Program(trace, iterations)
            iterations = 1  # The program does the repeating.
        else:
            raise Untraceable("it uses tensors that are not on the run's device")

        def repeated() -> list[Tensor]:
            for _ in range(iterations - 1):
                run()
            return run()

        self.run = self.launch = repeated if iterations > 1 else run
        if backend.capture:
            self.launch = cuda.captured(self.run, self.generators, backend.cuda_graphs)

    def admit(self, numbers: list[Any]) -> str | None:
        """Before each call, with its numeric arguments. Returns what has changed, or else counts the call."""
        if (change := self._trace.change(numbers)) is None:
            self._count_call()
        return change

    def _count_call(self) -> None:
        self._calls += 1
        if self._calls == self._next_check:
            self._next_check *= 2
            self.check()

    def check(self) -> None:
        """Raises if the graph has been called since its last check, and its trace is stale."""
        if self._checked_calls == self._calls:
            return
        began = time.perf_counter()
        if difference := self._trace.staleness():
            raise TrainingError(
                f"{self._name} no longer does what compile recorded of it: {difference}. It reads something "
                "that compile cannot watch, so its calls since the last check may be wrong. No checkpoint "
                "holds them. Resume or repeat the run with compile=false."
            )
        self._checked_calls = self._calls
        self._backend.seconds += time.perf_counter() - began

    def close(self) -> None:
        self._trace.close()
        vars(self).clear()

    def __call__(self, tensors: list[Tensor]) -> Any:
        for fill in self.fills:
            fill()
        given = [tensors[place] for place in self._used]
        if self._program is not None:
            outputs = self._transfer.around(self.launch, given)
        else:
            torch_internals.copy_all(self._inputs, given)
            outputs = copies(self.launch())
        for place, written in self._written:
            tensors[place].copy_(written)
        return self.result(outputs, self._results and self.numbers())

    def holds(self, changing: frozenset[str]) -> bool:
        """Whether the guard holds now, and watches no attribute with one of these names."""
        if holds := changing.isdisjoint(self._trace.names) and self._trace.guard.change() is None:
            self._count_call()
        return holds

    @cached_property
    def in_place(self) -> InPlace | None:
        trace, program = self._trace, self._program
        if program is None or self._written or self._results:
            return None
        if any(tensor.dtype == torch.bfloat16 for tensor in (*trace.inputs, *program.outputs)):
            return None

        def filled_and_run() -> None:
            for fill in self.fills:
                fill()
            self.launch()

        tensors = trace.arguments[0]
        inputs: list[Any] = [tensor.numpy() for tensor in trace.inputs]
        arrays, reads = (
            rebuilt(tensors, iter(inputs), itertools.repeat(None)),
            {id(inputs[i]) for i in self._used},
        )
        result = self.result(map(Tensor.numpy, program.outputs), [])
        suits = trace.suits if trace.recording.variables.conditions else None
        run = filled_and_run if self.fills else self.launch
        return InPlace(tensors, arrays, result, reads, self.admit, suits, run, program.entry(), self.fills)

    def numbers(self) -> list[Any]:
        """The Python numbers in the current call's result."""
        return [reader(result)() if type(result) is Variable else result for result in self._results]

    def result(self, outputs: Iterable[Any], numbers: list[Any]) -> Any:
        return rebuilt(self._template, iter(outputs), iter(numbers))


def captured_together(graphs: Sequence[Graph], backend: Backend) -> Callable[[], list[list[Tensor]]]:
    """One CUDA graph that runs these graphs in order."""
    if seats := [graph.seat for graph in graphs if graph.seat]:
        if len(seats) < len(graphs):
            return lambda: [copies(graph.launch()) for graph in graphs]
        return lambda: launched(seats)
    generators = [generator for graph in graphs for generator in graph.generators]
    return cuda.captured(lambda: [copies(graph.run()) for graph in graphs], generators, backend.cuda_graphs)


def copies(outputs: list[Tensor]) -> list[Tensor]:
    """A graph's next run overwrites its outputs, so callers get copies."""
    results = list(map(torch.empty_like, outputs))
    torch_internals.copy_all(results, outputs)
    return results
