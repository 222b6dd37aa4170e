"""A guarded trace: one recording of a step, the guard of the Python state that it read, and its checks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl.compile import torch_internals
from rl.compile.arguments import flatten, rebuilt
from rl.compile.guards import Guard
from rl.compile.interception import Functions
from rl.compile.reads import Reads
from rl.compile.recording import Recording, callers_line
from rl.compile.slots import Slot, put_all
from rl.compile.tracing import BRANCH, Retrace, Untraceable, cause_of, tracing
from rl.compile.variables import Variable, Variables, formula_of
from rl.compile.watcher import Watcher
from rl.state.random_streams import global_streams_kept
from rl.state.rollback import Rollback

_FIXED = "fixed"  # In place of a first value: a scheduled integer that sets a shape, so each value is traced.


class GuardedTrace:
    """Tracing leaves no effect behind. It raises `Untraceable` if no trace can represent the step.

    `first_values` maps each number's path to its first value, or to None once the number has changed. A
    changed number becomes a `Variable`. A block's numeric arguments and scheduled numbers are variables from
    the start.
    """

    def __init__(
        self, step: Callable[..., Any], arguments: Any, first_values: dict[str, Any], is_block: bool
    ) -> None:
        self._step, self._first_values, self._is_block = step, first_values, is_block
        tensors: list[Tensor] = []
        self._numbers: list[Any] = []  # The numeric arguments of the current call.
        flatten(arguments, tensors, self._numbers, [], is_block)
        self.inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        self.arguments = rebuilt(arguments, iter(self.inputs), iter(self._numbers))
        self._traced_numbers = self._numbers
        while True:
            self._scheduled_integers: list[str] = []  # The paths of those that are variables.
            try:
                self.recording = self._record()
                break
            except Retrace as request:
                request.prepare()
            except (Exception, Untraceable):
                if not self._scheduled_integers:
                    raise
                first_values |= dict.fromkeys(self._scheduled_integers, _FIXED)
        self._conditions = self.recording.variables.conditions
        self._refuse_shared_memory(tensors)

    def _record(self) -> Recording:
        """Runs the step under the watcher, and builds the guard from what the step has read."""
        if torch_internals.is_autocasting() or torch.is_inference_mode_enabled():
            raise Untraceable("it is called under autocast or inference_mode")
        reads = Reads(lambda *found: self._number_or_variable(recording.variables, *found))
        watcher = Watcher(reads)
        recording = Recording(watcher.refuse_if_caught)
        before = Rollback(self._step, *_objects(self.arguments))
        with _tracing():
            try:
                reads.take(self._step, "self")
                reads.take(tuple(_objects(self.arguments)), "its argument")
                numbers = [self._argument(recording.variables, place) for place in range(len(self._numbers))]
                watched = watcher.watched(self._step, Functions(None, recording.recorder))
                recording.record(watched, self.arguments, self.inputs, numbers)
            except BaseException:
                reads.undo()
                before.restore()  # After a refusal, `finally` blocks run with nothing watching them.
                raise
        if changed := reads.undo():
            raise Untraceable(f"it changes {changed} in Python")
        self.guard, self._slots = Guard(guarded := reads.guarded_slots()), reads.all_slots()
        self.names = {slot.key for slot in guarded if type(slot.key) is str}  # Of the guarded attributes.
        self._unguarded_slots = [*reads.kernel_choices, *reads.variables]
        self._variable_slots = [(slot, formula_of(variable)) for slot, variable in reads.variables.items()]
        self._variable_arguments = [type(number) is Variable and formula_of(number) for number in numbers]
        vars(reads).clear()  # A reference cycle would otherwise keep all that the step has read alive.
        return recording

    def _refuse_shared_memory(self, arguments: list[Tensor]) -> None:
        """A graph works on copies of its arguments, and takes different storages for different memory."""
        recorder, trace = self.recording.recorder, self.recording.trace
        originals = {
            recorder.storage(copy): given for copy, given in zip(self.inputs, arguments, strict=True)
        }
        spans = {
            place: _span(originals.get(place, tensor), place in originals)
            for place, tensor in trace.state.items()
        }
        for written in trace.written:
            start, end = spans[written]
            if any(
                max(start, span[0]) < min(end, span[1]) for place, span in spans.items() if place != written
            ):
                raise Untraceable("it writes to memory that it also reaches through another tensor")

    def _argument(self, variables: Variables, place: int) -> Any:
        number, path = self._numbers[place], f"its argument number {place + 1}"
        if self._is_block:
            self._first_values[path] = None
        seen = self._number_or_variable(variables, path, number, lambda: self._numbers[place])
        if seen is number:
            variables.conditions.append(lambda: bool(self._numbers[place] == number))
        return seen

    def _number_or_variable(
        self,
        variables: Variables,
        path: str,
        number: Any,
        read: Callable[[], Any] | None,
        scheduled: bool = False,
    ) -> Any:
        first = self._first_values.setdefault(path, None if scheduled else float(number))
        if first == _FIXED:
            return number
        if scheduled and type(number) is int:
            self._scheduled_integers.append(path)
        if first == float(number) or (first is not None and math.isnan(first) and math.isnan(number)):
            return number
        self._first_values[path] = None
        if read is None:
            raise Untraceable(f"{path} changes, and is part of a tuple or an array")
        variables.conditions.append(lambda: type(read()) is type(number))
        # During tracing, `read` would find the variable itself in the number's place.
        return Variable(path, lambda: number if tracing.get() else read(), variables)

    def change(self, numbers: list[Any]) -> str | None:
        """What has changed since tracing, for a call with these numeric arguments. None if nothing has."""
        return self.guard.change() if self.suits(numbers) else BRANCH

    def suits(self, numbers: list[Any]) -> bool:
        """Whether the step would take the traced branches, with these arguments and its variables' values."""
        self._numbers = numbers
        try:
            for condition in self._conditions:
                if not condition():
                    return False
        except ArithmeticError:  # The step either raises this too, or takes another branch before it.
            return False
        return True

    def staleness(self) -> str | None:
        """Records the step again, with no lasting effect, and says how that differs from this trace.

        All guarded state is first set back to its traced values. So the two recordings can differ only if
        the step reads something that the guard has missed, and that has changed.
        """
        slots = self._unguarded_slots if self.guard.change() is None else self._slots
        with _set_as_traced(slots) as succeeded:
            if not succeeded or not (found := self._difference(Recording())):
                return None
            lines: list[str] = []
            self._difference(Recording(lambda: lines.append(callers_line())))
        call, difference = found
        return f"{difference} ({lines[call]})" if call is not None and call < len(lines) else difference

    def _difference(self, fresh: Recording) -> tuple[int | None, str] | None:
        def variable(path: str, number: Any) -> Variable:
            return Variable(path, lambda: number, fresh.variables)

        pairs = zip(self._variable_arguments, self._traced_numbers, strict=True)
        numbers = [variable(path, number) if path else number for path, number in pairs]
        put_back = put_all([(slot, variable(path, slot.value)) for slot, path in self._variable_slots])
        try:
            with _tracing():
                fresh.record(self._step, self.arguments, self.inputs, numbers)
        except (Exception, Untraceable) as error:
            if fresh.recorder.is_in_operation:  # The last call's inputs may not suit the present state.
                return self.recording.difference(fresh, is_cut_short=True)
            return None, f"recording it again has failed ({cause_of(error)})"
        finally:
            put_back()
        return self.recording.difference(fresh)

    def close(self) -> None:
        """Breaks the reference cycles that keep the step's tensors and objects alive."""
        self._conditions.clear()
        self.recording.variables.fills.clear()
        vars(self).clear()


def _span(tensor: Tensor, elements_only: bool) -> tuple[int, int]:
    """The first address and the one past the last: of the tensor's elements, or of its whole storage."""
    if not elements_only:
        return (start := tensor.untyped_storage().data_ptr()), start + tensor.untyped_storage().nbytes()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


def _objects(value: Any) -> list[Any]:
    """The arguments that are neither tensors nor numbers, such as a buffer."""
    if isinstance(value, (dict, tuple, list)):
        items = value.values() if isinstance(value, dict) else value
        return [each for item in items for each in _objects(item)]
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
    """Yields False if a slot cannot be set back, as when a tensor has been given another shape."""
    with torch_internals.unseen():
        unchanged = all(slot.matches(slot.get()) for slot in slots)
        put_back = None if unchanged else put_all([(slot, slot.value) for slot in slots])
        succeeded = unchanged or all(slot.matches(slot.get()) for slot in slots)
    try:
        yield succeeded
    finally:
        if put_back is not None:
            with torch_internals.unseen():
                put_back()
