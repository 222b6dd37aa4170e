"""Runs a step, such as an update, eagerly, compiled or as a CUDA graph. Only the rounding differs.

The step is traced into a single graph, with its backward pass and optimiser step. Before each call, a guard
checks the Python state that the step has read. A number that has changed becomes an input of the graph.
After any other change the step is traced again. A step that no graph can represent, or that keeps changing,
runs eagerly from then on, with one note that says why. In case the guard has missed something, a graph is
compared with a fresh recording at its 2nd, 4th, 8th, ... call and before each checkpoint.

A block holds several steps: sampling a batch with its update, a round's minibatches, or a rollout. If a block
cannot be traced, its steps are compiled one by one, with no note.
"""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rl.compile.arguments import flatten
from rl.compile.tracing import BRANCH, Backend, Entry, Untraceable, tracing
from rl.system.batch import current_member

if TYPE_CHECKING:
    from rl.compile.graph import Graph

log = logging.getLogger(__name__)

_MOST_RETRACES, _MOST_SEQUENCES = 6, 64
_MOST_BYTES = 2**22  # For a block's arguments on a CPU. Past this, copying them costs more than Python does.


class InPlace(NamedTuple):
    """A program with its own memory, for a caller that writes the arguments there."""

    tensors: Any  # The arguments.
    arrays: Any  # The same, with NumPy arrays in place of the tensors.
    result: Any  # With arrays too, which are valid until the next run.
    reads: set[int]  # The ids of those arrays that the program reads.
    admit: Callable[[list[Any]], str | None]  # As `Graph.admit`, with the guard.
    # Takes the numeric arguments, checks no guard, and says whether the step would take the same branches.
    suits: Callable[[list[Any]], bool] | None  # None if it always would.
    run: Callable[[], Any]
    entry: Entry | None  # For native code. Calling `fills` and then this is the same as `run`.
    fills: list[Callable[[], Any]]


class Accelerator(Backend):
    """Wraps the steps of one run. Call it on a function to get the accelerated function."""

    def __init__(self, compiles: bool = False, capture: bool = False) -> None:
        super().__init__(compiles, capture)
        # For each step: which numbers have changed, how often it was traced again, and why it is eager.
        # Eager and compiled code round differently, so checkpoints keep this for an exact resume.
        self.histories: dict[str, dict[str, Any]] = {}
        self.inexact: list[str] = []  # Reasons why a resumed run may have chosen otherwise.
        self._wrapped: Counter[str] = Counter()
        self.steps: list[Step] = []

    @property
    def active(self) -> bool:
        return self.compiles or self.capture

    def close(self) -> None:
        """Frees the graphs. Left to the garbage collector, a CUDA graph could break a later capture, and one
        that holds NCCL's calls must go before its process group.
        """
        while self.steps:
            self.steps.pop().close()
        while self.cuda_graphs:
            self.cuda_graphs.pop().reset()

    def check(self) -> None:
        """Raises if a call since the last check may have used a stale trace."""
        for step in self.steps:
            step.check()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return Step(self, function) if self.active else function

    def key(self, name: str) -> str:
        self._wrapped[name] += 1
        return f"{name}/{self._wrapped[name]}"


class Step:
    is_block = False

    def __init__(self, accelerator: Accelerator, function: Callable[..., Any]) -> None:
        self._accelerator, self._function = accelerator, function
        self._name = getattr(function, "__qualname__", type(function).__name__)
        if owner := getattr(function, "__self__", None):
            self._name = f"{type(owner).__name__}.{function.__name__}"
        key = accelerator.key(self._name)
        self._resumed = key in accelerator.histories
        self._history = accelerator.histories.setdefault(key, {"numbers": {}, "retraces": 0, "eager": None})
        self._was_compiled = bool(self._history["numbers"])  # Before a resume, and not yet since.
        self._graphs: dict[tuple[Any, ...], list[Graph]] = {}
        self._newest: tuple[Any, ...] = ()  # The signature of the last call.
        self._sequences: dict[tuple[Graph, ...], Callable[[], list[list[Tensor]]]] = {}
        accelerator.steps.append(self)
        if self._history["eager"]:
            self._go_eager(self._history["eager"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """The copy is the plain function, since the graphs refer to the original's tensors."""
        return copy.deepcopy(self._function, memo)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        graph = self._graph_for(args, kwargs, tensors)
        return self._function(*args, **kwargs) if graph is None else graph(tensors)

    def in_place(self, changing: frozenset[str] = frozenset()) -> list[InPlace]:
        """The programs for arguments like the last call's whose guards hold now. It counts as a call.

        They stay valid while no Python state changes but attributes with a name in `changing`.
        """
        graphs = self._graphs.get(self._newest, ())
        return [graph.in_place for graph in graphs if graph.in_place and graph.holds(changing)]

    def check(self) -> None:
        for graphs in self._graphs.values():
            for graph in graphs:
                graph.check()

    def close(self) -> None:
        self._sequences.clear()
        while self._graphs:
            for graph in self._graphs.popitem()[1]:
                graph.close()

    def _drop_graphs(self) -> None:
        self.check()
        self._graphs.clear()

    def _graph_for(self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> "Graph | None":
        if tracing.get() or self._history["eager"]:
            return None
        numbers: list[Any] = []
        signature: list[Any] = [torch.is_grad_enabled()]
        try:
            flatten((args, kwargs) if kwargs else args, tensors, numbers, signature, self.is_block)
            change = None
            self._newest = key = tuple(signature)
            for graph in self._graphs.get(key, ()):
                if (change := graph.admit(numbers)) is None:
                    return graph
            if self.is_block and sum(each.nbytes for each in tensors if each.is_cpu) > _MOST_BYTES:
                raise Untraceable("its arguments are too large to be worth a copy")
            return self._new_graph(key, (args, kwargs), change)
        except Untraceable as reason:
            if self._was_compiled:
                self._accelerator.inexact.append(f"{self._name} was compiled, and now is not: {reason}")
            self._go_eager(str(reason))
            return None

    def _new_graph(self, signature: tuple[Any, ...], arguments: Any, change: str | None) -> "Graph":
        started, history = time.perf_counter(), self._history
        # A block may branch on its update count, as for a policy delay. Such traces are not counted.
        expected = self.is_block and change == BRANCH and len(self._graphs[signature]) <= _MOST_RETRACES
        counts = change is not None and not expected
        history["retraces"] += counts
        if history["retraces"] > _MOST_RETRACES or len(self._graphs) > 4 * _MOST_RETRACES:
            if self._resumed:
                self._accelerator.inexact.append(f"{self._name} may have turned eager at another step")
            raise Untraceable(f"{change or 'the shape of its arguments'} keeps changing")
        log.debug("Tracing %s, after a change in %s.", self._name, change)
        constants = [path for path, first in history["numbers"].items() if first is not None]
        try:
            graph = self._traced(arguments)
        finally:
            self._accelerator.seconds += time.perf_counter() - started
        if any(history["numbers"][path] is None for path in constants):  # A number has become a variable.
            history["retraces"] -= counts
            self._drop_graphs()
        self._graphs.setdefault(signature, []).append(graph)
        self._was_compiled = False
        return graph

    def _traced(self, arguments: Any) -> "Graph":
        from rl.compile.graph import Graph  # Imported late, so that eager runs start faster.

        return Graph(
            self._accelerator, self._name, self._function, arguments, self._history["numbers"], self.is_block
        )

    def _go_eager(self, reason: str) -> None:
        others = (other for other in self._accelerator.histories.values() if other is not self._history)
        if self.is_block:
            log.debug("%s is not compiled as a whole, because %s.", self._name, reason)
            reason = f"as a whole: {reason}"
        elif not any(other["eager"] == reason for other in others):
            how = ", member by member" if current_member.get() else ""
            log.warning("%s runs as written%s, without compile, because %s.", self._name, how, reason)
        self._history["eager"] = self._history["eager"] or reason
        self._drop_graphs()


class CompiledBlock(Step):
    """A step that may also take objects, such as a buffer. Its numeric arguments are always graph inputs."""

    is_block = True

    def each(self, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Makes the calls in order. On a GPU, neighbouring calls that take no tensor share one launch."""
        if not self._accelerator.capture:
            return [self(*args) for args in calls]
        results: list[Any] = []
        waiting: list[tuple[Graph, list[Any]]] = []
        for args in calls:
            tensors: list[Tensor] = []
            graph = self._graph_for(args, {}, tensors)
            if graph is not None and not tensors and not graph.fills:
                waiting.append((graph, graph.numbers()))
            else:
                results += self._launched(waiting)
                results.append(self._function(*args) if graph is None else graph(tensors))
                waiting = []
        return results + self._launched(waiting)

    def _launched(self, waiting: list[tuple["Graph", list[Any]]]) -> list[Any]:
        from rl.compile.graph import captured_together, copies

        graphs = tuple(graph for graph, _ in waiting)
        if len(graphs) > 1 and graphs not in self._sequences and len(self._sequences) < _MOST_SEQUENCES:
            self._sequences[graphs] = captured_together(graphs, self._accelerator)
        if graphs not in self._sequences:
            return [graph.result(copies(graph.launch()), numbers) for graph, numbers in waiting]
        outputs = iter(copies([tensor for own in self._sequences[graphs]() for tensor in own]))
        return [graph.result(outputs, numbers) for graph, numbers in waiting]


class Scan(CompiledBlock):
    """A whole loop in one call, as `rl.compile.scan.body` defines it. `may_draw` allows random numbers."""

    def __init__(self, accelerator: Accelerator, function: Callable[..., Any], may_draw: bool = True) -> None:
        super().__init__(accelerator, function)
        self.may_draw = may_draw

    def __call__(self, carry: Any, inputs: list[Tensor], *constants: Any) -> Any:
        """The last carry and the stacked outputs. None, with nothing run, if the loop cannot be traced."""
        tensors: list[Tensor] = []
        graph = self._graph_for((carry, inputs, *constants), {}, tensors)
        return graph and graph(tensors)

    def _traced(self, arguments: Any) -> "Graph":
        from rl.compile.graph import Graph
        from rl.compile.scan import body

        step, iterations = partial(body, self._function), len(arguments[0][1][0])
        return Graph(
            self._accelerator,
            self._name,
            step,
            arguments,
            self._history["numbers"],
            True,
            iterations,
            self.may_draw,
        )


def in_place(step: Any, changing: frozenset[str]) -> list[InPlace]:
    return step.in_place(changing) if isinstance(step, Step) else []


def as_block(wrap: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    return CompiledBlock(wrap, function) if isinstance(wrap, Accelerator) and wrap.active else function


def as_scan(wrap: Any, function: Callable[..., Any], may_draw: bool = True) -> Scan | None:
    return Scan(wrap, function, may_draw) if isinstance(wrap, Accelerator) and wrap.active else None
