"""What a step and the tracer tell each other. Eager runs import this, and not the tracer."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

tracing: ContextVar[bool] = ContextVar("tracing", default=False)
BRANCH = "the outcome of a branch, or an array"  # A kind of change, as a guard names it.
SCHEDULED = "_scheduled"  # An object's attribute that names those of its numbers that a schedule changes.


class Backend:
    """How traces run: built into code if it `compiles`, and replayed as CUDA graphs with `capture`."""

    def __init__(self, compiles: bool = False, capture: bool = False) -> None:
        self.compiles, self.capture = compiles, capture
        self.seconds = 0.0  # Spent tracing, compiling, capturing and checking.
        self.cuda_graphs: list[Any] = []


class Untraceable(BaseException):
    """No graph can represent the step. The message completes "It runs eagerly, because ...".

    It is not an `Exception`, so the step's own `except` clauses do not catch it.
    """


class Retrace(BaseException):
    """Asks for `prepare` to run outside the trace, and for a new trace. It must not change any result."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def outside_the_trace(prepare: Callable[[], None]) -> None:
    """For setup that a step does once, such as allocating an optimiser's state."""
    if tracing.get():
        raise Retrace(prepare)
    prepare()


class Entry(NamedTuple):
    """A CPU program for native callers: `function(table, 1)` runs it, and gives 0 or a key of `faults`."""

    function: int
    table: int
    faults: dict[int, Any]
    owner: object  # Both addresses last as long as it does.
