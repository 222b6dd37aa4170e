"""One trace of a step: its graph, and the guard that says when that graph stands for the step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl.accel import backends
from rl.accel.arguments import flatten, rebuilt
from rl.accel.guards import Guard
from rl.accel.interception import Functions, Inputs, Operations
from rl.accel.reads import Reads
from rl.accel.tracing import Retrace, Untraceable, tracing
from rl.accel.variables import Variable, reader
from rl.system.random_streams import global_streams_kept

if TYPE_CHECKING:
    from rl.accel.compile import Accelerator


class Graph:
    """Building it changes nothing that the step computes, and raises `Untraceable` where that is so.

    `first_values` has each number's first value by its path, or None once it has had another.
    """

    def __init__(
        self,
        accelerator: "Accelerator",
        step: Callable[..., Any],
        arguments: Any,
        first_values: dict[str, Any],
    ) -> None:
        self._first_values = first_values
        self.checked_under: object = None  # The accelerator's `trusted` when the guard last passed.
        tensors: list[Tensor] = []
        self._numbers: list[Any] = []
        flatten(arguments, tensors, self._numbers, [])
        examples = [tensor.clone() for tensor in tensors]
        try:
            with global_streams_kept():
                while True:
                    try:
                        graph, state = self._traced(step, arguments, examples, accelerator.onednn)
                        break
                    except Retrace as request:
                        request.prepare()
                with torch.no_grad():
                    self._run = (
                        backends.compiled(graph, examples, state)
                        if accelerator.inductor
                        else backends.plain(graph, state)
                    )
                    if accelerator.capture:
                        written = backends.written(graph, state)
                        self._run = backends.captured(self._run, examples, written, accelerator.cuda_graphs)
        except Exception as error:  # If the step itself is at fault, it raises again when it runs eagerly.
            cause = str(error).strip().partition("\n")[0][:200]
            raise Untraceable(f"torch cannot compile it ({type(error).__name__}: {cause})") from None

    def _traced(self, step: Callable[..., Any], arguments: Any, examples: list[Tensor], onednn: bool) -> Any:
        self._conditions: list[Callable[[], bool]] = []
        inputs = Inputs()
        operations, reads = Operations(inputs), Reads(self._stand_in)

        def flat(*tensors: Tensor) -> list[Tensor]:
            numbers = [self._argument(place) for place in range(len(self._numbers))]
            args, kwargs = given = rebuilt(arguments, iter(tensors), iter(numbers))
            before = _identities(given)
            with operations, Functions(inputs), reads.watching():
                self._template = step(*args, **kwargs)
            if _identities(given) != before:
                raise Untraceable("it changes a dict or list among its arguments")
            outputs: list[Tensor] = []
            self._results: list[Any] = []
            flatten([self._template], outputs, self._results, [])
            return outputs

        token = tracing.set(True)
        try:
            reads.visit(step, "self")
            result = backends.traced(flat, examples, onednn)
        finally:
            tracing.reset(token)
            operations.undo()
            changed = reads.undo()
        if changed:
            raise Untraceable(f"it changes {changed} in Python")
        self.runs_users_code = reads.entered_users_code
        self._guard, self._fills = Guard(reads, self._conditions), inputs.fills
        return result

    def _argument(self, place: int) -> Any:
        number = self._numbers[place]
        seen = self._stand_in(f"its argument number {place + 1}", number, lambda: self._numbers[place])
        if seen is number:
            self._conditions.append(lambda: bool(self._numbers[place] == number))
        return seen

    def _stand_in(self, path: str, number: Any, read: Callable[[], Any] | None) -> Any:
        if self._first_values.setdefault(path, float(number)) == float(number):
            return number
        self._first_values[path] = None
        if read is None:
            raise Untraceable(f"{path} changes, and is part of a tuple or an array")
        self._conditions.append(lambda: type(read()) is type(number))
        # While the step is traced, the variable itself stands where `read` looks.
        return Variable(path, lambda: number if tracing.get() else read(), self._conditions)

    def change(self, numbers: list[Any]) -> str | None:
        """`numbers` are those among the arguments of the call to come."""
        self._numbers = numbers
        return self._guard.change()

    def __call__(self, tensors: list[Tensor]) -> Any:
        for fill in self._fills:
            fill()
        numbers = (reader(result)() if type(result) is Variable else result for result in self._results)
        return rebuilt(self._template, iter(self._run(tensors)), numbers)


def _identities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _identities(item) for key, item in value.items()}
    return [_identities(item) for item in value] if isinstance(value, (tuple, list)) else id(value)
