"""One run of a step with its effects undone: its operations, variables and result. Two can be compared."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rl.compile.arguments import flatten, rebuilt
from rl.compile.interception import Functions, Operations
from rl.compile.recorder import Call, Recorder, View, is_scratch, leaves, tensor_at
from rl.compile.tracing import Untraceable
from rl.compile.variables import Variables, formula_of


class Recording:
    """`on_operation` is called before each operation on tensors or variables."""

    def __init__(self, on_operation: Callable[[], None] = lambda: None) -> None:
        self.recorder, self.variables = Recorder(), Variables(on_operation)
        self.trace, self._on_operation = self.recorder.trace, on_operation
        self.template: Any = None  # The step's result.
        self.numbers: list[Any] = []  # The Python numbers in that result. Some may be variables.
        self._form: list[Any] = []

    def record(self, step: Callable[..., Any], arguments: Any, inputs: list[Tensor], numbers: Any) -> None:
        """Calls the step with `inputs` and `numbers` in place of the tensors and numbers in `arguments`."""
        args, kwargs = given = rebuilt(arguments, iter(inputs), iter(numbers))
        before = _identities(given)
        outputs: list[Tensor] = []
        try:
            # On a GPU, the backward pass would have a thread of its own, in which nothing is followed.
            with (
                torch.autograd.set_multithreading_enabled(False),
                Operations(self.recorder, self._on_operation),
                Functions(self.variables, self.recorder),
            ):
                self.template = step(*args, **kwargs)
            if _identities(given) != before:
                raise Untraceable("it changes a dict or list among its arguments")
            flatten([self.template], outputs, self.numbers, self._form)
            self.trace.outputs = list(map(self.recorder.view, outputs))
        finally:
            self.recorder.undo()

    def difference(self, fresh: "Recording", is_cut_short: bool = False) -> tuple[int | None, str] | None:
        """The first difference of `fresh`: the index of the operation, if it is one, and a description."""
        old, new = self.trace, fresh.trace
        constants = {
            place
            for place, tensor in new.state.items()
            if place in old.state and not is_scratch(tensor) and not _same_memory(tensor, old.state[place])
        }
        for place, (before, now) in enumerate(zip(old.calls, new.calls, strict=False)):
            if before != now and repr(before) != repr(now):  # NaN differs from itself.
                return place, f"it has {_described(now)} where it had {_described(before)}"
            if constants and any(view.storage in constants for view in leaves((now.args, now.kwargs))):
                return place, "it makes a tensor of other numbers than before"
        if is_cut_short and len(new.calls) < len(old.calls):
            return None
        if len(old.calls) != len(new.calls):
            return None, f"it has {len(new.calls)} operations where it had {len(old.calls)}"
        for before, now in zip(self._formulas(), fresh._formulas(), strict=False):
            if before != now:
                return None, f"it has {now} where it had {before}"
        return (None, "it returns something else") if constants or old.outputs != new.outputs else None

    def _formulas(self) -> Iterator[Any]:
        yield from self.variables.formulas
        yield from map(formula_of, self.numbers)
        yield f"a result of the form {self._form}"


def callers_line() -> str:
    """The innermost line that is neither torch's nor the tracer's."""
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith((os.path.dirname(__file__), os.path.dirname(torch.__file__))):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _described(call: Call) -> str:
    def shown(value: Any) -> str:
        return f"a tensor of {list(value.shape)}" if isinstance(value, View) else repr(value)[:60]

    return f"{call.operation.__name__.partition('.')[0]}({', '.join(map(shown, call.args))})"


def _same_memory(one: Tensor, other: Tensor) -> bool:
    """Whether their storages are one, or hold the same bytes."""
    first, second = one.untyped_storage(), other.untyped_storage()
    if first.nbytes() != second.nbytes() or first.data_ptr() == second.data_ptr():
        return first.nbytes() == second.nbytes()
    whole = View(0, torch.uint8, (first.nbytes(),), (1,), 0)
    return torch.equal(tensor_at(whole, one), tensor_at(whole, other))


def _identities(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _identities(item) for key, item in value.items()}
    return [_identities(item) for item in value] if isinstance(value, (tuple, list)) else id(value)
