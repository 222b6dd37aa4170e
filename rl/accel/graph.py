"""One trace of a step: the program made from it, and the guard that says when that stands for the step."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl.accel import cuda, torch_internals
from rl.accel.arguments import flatten, rebuilt
from rl.accel.cpp.program import Program
from rl.accel.cpp.transfer import Transfer
from rl.accel.guards import Guard
from rl.accel.interception import Functions, Inputs, Operations
from rl.accel.reads import Reads
from rl.accel.recorder import Recorder, is_draw, leaves
from rl.accel.tracing import Retrace, Untraceable, tracing
from rl.accel.variables import Variable, reader
from rl.system.random_streams import global_streams_kept

if TYPE_CHECKING:
    from rl.accel.compile import Accelerator


class Graph:
    """Building it changes nothing that the step computes, and raises `Untraceable` where that is so.

    `first_values` has each number's first value by its path, or None once it has had another. With `turns`,
    the step is the body of a scan, and a call runs it that many times.
    """

    def __init__(
        self,
        accelerator: "Accelerator",
        step: Callable[..., Any],
        arguments: Any,
        first_values: dict[str, Any],
        is_unit: bool = False,
        turns: int | None = None,
        may_draw: bool = True,
    ) -> None:
        self._first_values, self._is_unit, self._objects = first_values, is_unit, tuple(_objects(arguments))
        self._checked_under: object = None  # The accelerator's `trusted` when the whole guard last passed.
        tensors: list[Tensor] = []
        self._numbers: list[Any] = []
        flatten(arguments, tensors, self._numbers, [], is_unit)
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        try:
            while True:
                try:
                    with global_streams_kept():
                        recorder = self._traced(step, arguments, inputs)
                    break
                except Retrace as request:
                    request.prepare()
            if not may_draw and any(map(is_draw, recorder.trace.calls)):
                raise Untraceable("it draws random numbers")
            with torch.no_grad(), global_streams_kept():
                self._build(accelerator, recorder, turns or 1)
        except Exception as error:  # If the step itself is at fault, it raises again when it runs eagerly.
            cause = str(error).strip().partition("\n")[0][:200]
            raise Untraceable(f"it cannot be compiled ({type(error).__name__}: {cause})") from None
        storages = [recorder.storage(tensor) for tensor in inputs]
        self._used = [place for place, storage in enumerate(storages) if storage is not None]
        self._inputs = [inputs[place] for place in self._used]
        changed = (
            [] if turns else [place for place in self._used if storages[place] in recorder.trace.written]
        )
        self._changed = [(place, inputs[place]) for place in changed]
        if self._program is not None:
            self._transfer = Transfer(self._inputs, self._program.outputs)

    def _build(self, accelerator: "Accelerator", recorder: Recorder, turns: int) -> None:
        trace = recorder.trace
        self._program: Program | None = None
        self.generators = list(leaves([call.kwargs for call in trace.calls], torch.Generator))
        if accelerator.capture and cuda.holds(trace.devices):
            try:
                run: Callable[[], list[Tensor]] = cuda.runner(trace, accelerator.compiles)
                recorder.undo()
                cuda.warm_up(run)
            finally:
                recorder.undo()
        elif accelerator.compiles and not accelerator.capture and all(d.type == "cpu" for d in trace.devices):
            run = self._program = Program(trace)
        else:
            raise Untraceable("it uses tensors that are not on the run's device")

        def repeated() -> list[Tensor]:
            for _ in range(turns - 1):
                run()
            return run()

        self.run = self.launch = repeated if turns > 1 else run
        if accelerator.capture:
            self.launch = cuda.captured(self.run, self.generators, accelerator.cuda_graphs)

    def _traced(self, step: Callable[..., Any], arguments: Any, tensors: list[Tensor]) -> Recorder:
        self._conditions: list[Callable[[], bool]] = []
        inputs, recorder, reads = Inputs(), Recorder(), Reads(self._stand_in)
        outputs: list[Tensor] = []
        self._results: list[Any] = []
        token = tracing.set(True)
        try:
            reads.visit(step, "self")
            reads.visit(self._objects, "its argument")
            numbers = [self._argument(place) for place in range(len(self._numbers))]
            args, kwargs = given = rebuilt(arguments, iter(tensors), iter(numbers))
            before = _identities(given)
            with Operations(recorder), Functions(inputs, recorder), reads.watching():
                self._template = step(*args, **kwargs)
            if _identities(given) != before:
                raise Untraceable("it changes a dict or list among its arguments")
            flatten([self._template], outputs, self._results, [])
            recorder.trace.outputs = list(map(recorder.view, outputs))
        finally:
            tracing.reset(token)
            recorder.undo()
            changed = reads.undo()
        if changed:
            raise Untraceable(f"it changes {changed} in Python")
        self._runs_users_code = reads.entered_users_code
        self._guard, self.fills = Guard(reads, self._conditions), inputs.fills
        return recorder

    def _argument(self, place: int) -> Any:
        number, path = self._numbers[place], f"its argument number {place + 1}"
        if self._is_unit:
            self._first_values[path] = None
        seen = self._stand_in(path, number, lambda: self._numbers[place])
        if seen is number:
            self._conditions.append(lambda: bool(self._numbers[place] == number))
        return seen

    def _stand_in(self, path: str, number: Any, read: Callable[[], Any] | None) -> Any:
        first = self._first_values.setdefault(path, float(number))
        if first == float(number) or (first is not None and math.isnan(first) and math.isnan(number)):
            return number
        self._first_values[path] = None
        if read is None:
            raise Untraceable(f"{path} changes, and is part of a tuple or an array")
        self._conditions.append(lambda: type(read()) is type(number))
        # While the step is traced, the variable itself stands where `read` looks.
        return Variable(path, lambda: number if tracing.get() else read(), self._conditions)

    def change(self, numbers: list[Any], trusted: object) -> str | None:
        """`numbers` are those among the arguments of the call to come."""
        self._numbers = numbers
        if trusted is None or trusted is not self._checked_under:
            if (change := self._guard.change()) is not None:
                return change
            self._checked_under = None if self._runs_users_code else trusted
        return self._guard.other_branch()

    def __call__(self, tensors: list[Tensor]) -> Any:
        for fill in self.fills:
            fill()
        given = [tensors[place] for place in self._used]
        if self._program is not None:
            outputs = self._transfer.around(self.launch, given)
        else:
            torch_internals.copy_all(self._inputs, given)
            outputs = copies(self.launch())
        for place, changed in self._changed:
            tensors[place].copy_(changed)
        return self.result(outputs, self._results and self.numbers())

    def on_arrays(self, accelerator: "Accelerator") -> Callable[[list[Any]], Any] | None:
        if self._changed or self._results:
            return None
        inputs = [(place, tensor.numpy()) for place, tensor in zip(self._used, self._inputs, strict=True)]
        result = self.result([output.numpy() for output in self._transfer.outputs], [])

        def call(arrays: list[Any]) -> Any:
            if self.change([], accelerator.trusted) is not None:
                return None
            for fill in self.fills:
                fill()
            for place, own in inputs:
                own[...] = arrays[place]
            self.launch()
            return result

        return call

    def numbers(self) -> list[Any]:
        """Those in the result of the call to come."""
        return [reader(result)() if type(result) is Variable else result for result in self._results]

    def result(self, outputs: Iterable[Any], numbers: list[Any]) -> Any:
        return rebuilt(self._template, iter(outputs), iter(numbers))


def captured_together(
    graphs: Sequence[Graph], accelerator: "Accelerator"
) -> Callable[[], list[list[Tensor]]]:
    generators = [generator for graph in graphs for generator in graph.generators]
    return cuda.captured(
        lambda: [copies(graph.run()) for graph in graphs], generators, accelerator.cuda_graphs
    )


def copies(outputs: list[Tensor]) -> list[Tensor]:
    """The next run overwrites the originals."""
    results = list(map(torch.empty_like, outputs))
    torch_internals.copy_all(results, outputs)
    return results


def _objects(value: Any) -> list[Any]:
    if isinstance(value, (dict, tuple, list)):
        return [
            each for item in (value.values() if isinstance(value, dict) else value) for each in _objects(item)
        ]
    return [] if isinstance(value, (Tensor, int, float)) else [value]


def _identities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _identities(item) for key, item in value.items()}
    return [_identities(item) for item in value] if isinstance(value, (tuple, list)) else id(value)
