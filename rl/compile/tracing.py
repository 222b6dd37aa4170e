"""What a step and the tracer tell each other. It is light, so that eager runs need not import the tracer."""

from collections.abc import Callable
from contextvars import ContextVar

tracing: ContextVar[bool] = ContextVar("tracing", default=False)
BRANCH = "the outcome of a branch, or an array"  # A kind of change, as a guard names it.


class Untraceable(BaseException):
    """No graph could stand for the step. The message completes "It runs eagerly, because ...".

    It is no `Exception`, so that the step's own handlers let it pass.
    """


class Retrace(BaseException):
    """The step needs `prepare` to run on real tensors first, which must not change what it computes."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare


def outside_the_trace(prepare: Callable[[], None]) -> None:
    if tracing.get():
        raise Retrace(prepare)
    prepare()
