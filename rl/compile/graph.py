"""One trace of a step: the program made from it, and the guard that says when that stands for the step."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl.compile import cuda, torch_internals
from rl.compile.arguments import flatten, rebuilt
from rl.compile.cpp.program import Program
from rl.compile.cpp.transfer import Transfer
from rl.compile.guards import Guard
from rl.compile.reads import Reads
from rl.compile.recorder import Recorder, is_draw, leaves
from rl.compile.recording import Recording, callers_line
from rl.compile.slots import Slot, put_all
from rl.compile.tracing import BRANCH, Retrace, Untraceable, tracing
from rl.compile.variables import Variable, Variables, formula_of, reader
from rl.compile.watcher import Watcher
from rl.core.errors import TrainingError
from rl.state.random_streams import global_streams_kept

if TYPE_CHECKING:
    from rl.compile.accelerator import Accelerator


class Graph:
    """Building it changes nothing that the step computes, and raises `Untraceable` where that is so.

    `first_values` has each number's first value by its path, or None once it has had another. With `turns`,
    the step is the body of a scan, and a call runs it that many times.
    """

    def __init__(
        self,
        accelerator: "Accelerator",
        name: str,
        step: Callable[..., Any],
        arguments: Any,
        first_values: dict[str, Any],
        is_block: bool = False,
        turns: int | None = None,
        may_draw: bool = True,
    ) -> None:
        self._accelerator, self._name, self._step = accelerator, name, step
        self._first_values, self._is_block = first_values, is_block
        self._calls, self._checked_calls, self._next_check = 1, 1, 2  # It is built for its first call.
        tensors: list[Tensor] = []
        self._numbers: list[Any] = []  # Among the arguments of the call to come.
        flatten(arguments, tensors, self._numbers, [], is_block)
        inputs = self._tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self._arguments = rebuilt(arguments, iter(inputs), iter(self._numbers))
        self._first_numbers = self._numbers
        try:
            while True:
                try:
                    recorder = self._traced()
                    break
                except Retrace as request:
                    request.prepare()
            if not may_draw and any(map(is_draw, recorder.trace.calls)):
                raise Untraceable("it draws random numbers")
            with torch.no_grad(), global_streams_kept():
                self._build(accelerator, recorder, turns or 1)
        except Exception as error:  # If the step itself is at fault, it raises again when it runs eagerly.
            raise Untraceable(f"it cannot be compiled ({_cause(error)})") from None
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

    def _traced(self) -> Recorder:
        """Runs the step with each of its instructions followed, and builds the guard of what it has read."""
        if torch_internals.is_autocasting() or torch.is_inference_mode_enabled():
            raise Untraceable("it is called under autocast or inference_mode")
        reads = Reads(lambda *found: self._stand_in(recording.variables, *found))
        watcher = Watcher(reads)
        recording = Recording(watcher.refuse_if_caught)
        with _tracing():
            try:
                reads.take(self._step, "self")
                reads.take(tuple(_objects(self._arguments)), "its argument")
                numbers = [self._argument(recording.variables, place) for place in range(len(self._numbers))]
                recording.record(
                    lambda args, kwargs: watcher.run(self._step, args, kwargs),
                    self._arguments,
                    self._tensors,
                    numbers,
                )
            finally:
                changed = reads.undo()
        if changed:
            raise Untraceable(f"it changes {changed} in Python")
        self._guard, self._slots = Guard(reads.guarded_slots()), reads.all_slots()
        self._unguarded = [*reads.kernel_choices, *reads.stand_ins]
        self._variable_slots = [(slot, formula_of(variable)) for slot, variable in reads.stand_ins.items()]
        self._variable_arguments = [type(number) is Variable and formula_of(number) for number in numbers]
        self._recording, self._results = recording, recording.numbers
        self._conditions, self.fills = recording.variables.conditions, recording.variables.fills
        vars(reads).clear()  # It is in a cycle, which would keep all that it has read alive.
        return recording.recorder

    def _argument(self, variables: Variables, place: int) -> Any:
        number, path = self._numbers[place], f"its argument number {place + 1}"
        if self._is_block:
            self._first_values[path] = None
        seen = self._stand_in(variables, path, number, lambda: self._numbers[place])
        if seen is number:
            variables.conditions.append(lambda: bool(self._numbers[place] == number))
        return seen

    def _stand_in(self, variables: Variables, path: str, number: Any, read: Callable[[], Any] | None) -> Any:
        first = self._first_values.setdefault(path, float(number))
        if first == float(number) or (first is not None and math.isnan(first) and math.isnan(number)):
            return number
        self._first_values[path] = None
        if read is None:
            raise Untraceable(f"{path} changes, and is part of a tuple or an array")
        variables.conditions.append(lambda: type(read()) is type(number))
        # While the step is traced, the variable itself stands where `read` looks.
        return Variable(path, lambda: number if tracing.get() else read(), variables)

    def admit(self, numbers: list[Any]) -> str | None:
        """Counts the call to come, which has these numbers among its arguments, or says what has changed."""
        self._numbers = numbers
        try:
            for condition in self._conditions:
                if not condition():
                    return BRANCH
        except ArithmeticError:  # The step raises it too, or has taken another branch before it gets there.
            return BRANCH
        if (change := self._guard.change()) is not None:
            return change
        self._calls += 1
        if self._calls == self._next_check:
            self._next_check *= 2
            self.check()
        return None

    def check(self) -> None:
        """Records the step again, and raises unless that gives the trace in use. It changes nothing.

        All that the guard knows of is first set as it was for that trace. So the two can differ only if the
        step reads something else, and that has changed.
        """
        if self._checked_calls == self._calls:
            return
        began = time.perf_counter()
        as_traced = self._guard.change() is None
        with _set_as_traced(self._unguarded if as_traced else self._slots) as could:
            if could and (found := self._difference(Recording())):
                lines: list[str] = []
                self._difference(Recording(lambda: lines.append(callers_line())))
                place, difference = found
                where = f" ({lines[place]})" if place is not None and place < len(lines) else ""
                raise TrainingError(
                    f"{self._name} no longer does what compile recorded of it: {difference}{where}. It reads "
                    "something that compile cannot watch, so its calls since the last check may be wrong. No "
                    "checkpoint holds them. Resume or repeat the run with compile=false."
                )
        self._checked_calls = self._calls
        self._accelerator.seconds += time.perf_counter() - began

    def _difference(self, fresh: Recording) -> tuple[int | None, str] | None:
        def variable(path: str, number: Any) -> Variable:
            return Variable(path, lambda: number, fresh.variables)

        pairs = zip(self._variable_arguments, self._first_numbers, strict=True)
        numbers = [variable(path, number) if path else number for path, number in pairs]
        put_back = put_all([(slot, variable(path, slot.value)) for slot, path in self._variable_slots])
        try:
            with _tracing():
                fresh.record(
                    lambda args, kwargs: self._step(*args, **kwargs), self._arguments, self._tensors, numbers
                )
        except (Exception, Untraceable) as error:
            return None, f"recording it again has failed ({_cause(error)})"
        finally:
            put_back()
        return self._recording.difference(fresh)

    def close(self) -> None:
        """Lets go of the program and of all that the step has read, which would wait for the collector."""
        self._conditions.clear()
        self.fills.clear()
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
        for place, changed in self._changed:
            tensors[place].copy_(changed)
        return self.result(outputs, self._results and self.numbers())

    def on_arrays(self) -> Callable[[list[Any]], Any] | None:
        if self._changed or self._results:
            return None
        inputs = [(place, tensor.numpy()) for place, tensor in zip(self._used, self._inputs, strict=True)]
        result = self.result([output.numpy() for output in self._transfer.outputs], [])

        def call(arrays: list[Any]) -> Any:
            if self.admit([]) is not None:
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
        return rebuilt(self._recording.template, iter(outputs), iter(numbers))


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


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    token = tracing.set(True)
    try:
        with global_streams_kept():
            yield
    finally:
        tracing.reset(token)


@contextlib.contextmanager
def _set_as_traced(slots: list[Slot]) -> Iterator[bool]:
    """Gives False if one cannot be set back, as when a tensor has been given another shape."""
    with torch_internals.unseen():
        unchanged = all(slot.matches(slot.get()) for slot in slots)
        put_back = None if unchanged else put_all([(slot, slot.value) for slot in slots])
        could = unchanged or all(slot.matches(slot.get()) for slot in slots)
    try:
        yield could
    finally:
        if put_back is not None:
            with torch_internals.unseen():
                put_back()


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
