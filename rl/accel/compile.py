"""One wrapper that runs a step as it is, compiled, or as a CUDA graph. It never changes what is computed.

The step is traced into a single graph, with its backward pass and optimiser step. Before each call, a guard
checks the Python state that the step can read. A number that has changed becomes an input of the graph, as
does each random draw. After any other change the step is traced again. A step that no graph can stand for,
or that keeps changing, runs eagerly from then on, with one note that says why.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rl.accel.arguments import flatten
from rl.accel.tracing import Untraceable, tracing

if TYPE_CHECKING:
    from rl.accel.graph import Graph

log = logging.getLogger(__name__)

_MOST_RETRACES = 6


class Accelerator:
    """Wraps functions. `inductor` compiles them; `capture` replays them as CUDA graphs.

    With `onednn`, compiled functions leave their large matrix products to that library.
    """

    def __init__(self, inductor: bool = False, capture: bool = False, onednn: bool = False) -> None:
        self.inductor, self.capture, self.onednn = inductor, capture, onednn
        self.seconds = 0.0  # Spent tracing, compiling and capturing.
        # What each step has shown of itself. Eager and compiled code round differently, so a checkpoint
        # holds this, and the resumed run makes the same choices.
        self.histories: dict[str, dict[str, Any]] = {}
        self.inexact: list[str] = []  # Why it may not have made them.
        self._wrapped: Counter[str] = Counter()
        self.trusted: object = None  # Unless None, the state of shipped code stays as it is while this does.
        self.cuda_graphs: list[Any] = []

    def close(self) -> None:
        """Frees the CUDA graphs. Left to the garbage collector, one could break a later capture, and one
        that holds NCCL's calls must go before its process group.
        """
        while self.cuda_graphs:
            self.cuda_graphs.pop().reset()

    def trust(self, module: nn.Module) -> None:
        """Where all of it is shipped, its guards need run only once until the next call of this.

        Call it again whenever other code has had the module.
        """
        packages = {type(part).__module__.partition(".")[0] for part in module.modules()}
        self.trusted = object() if packages <= {"rl", "torch"} else None

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.inductor and not self.capture:
            return function
        name = getattr(function, "__qualname__", type(function).__name__)
        if owner := getattr(function, "__self__", None):
            name = f"{type(owner).__name__}.{function.__name__}"
        self._wrapped[name] += 1
        return _Step(self, function, name, f"{name}/{self._wrapped[name]}")


class _Step:
    def __init__(self, accelerator: Accelerator, function: Callable[..., Any], name: str, key: str) -> None:
        self._accelerator, self._function, self._name = accelerator, function, name
        self._resumed = key in accelerator.histories
        self._history = accelerator.histories.setdefault(key, {"numbers": {}, "retraces": 0, "eager": None})
        self._graphs: dict[tuple[Any, ...], list[Graph]] = {}
        if self._history["eager"]:
            self._go_eager(self._history["eager"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._history["eager"] and not tracing.get():
            tensors: list[Tensor] = []
            numbers: list[Any] = []
            signature: list[Any] = [torch.is_grad_enabled()]
            try:
                flatten((args, kwargs) if kwargs else args, tensors, numbers, signature)
                graph = self._graph(tuple(signature), (args, kwargs), numbers)
            except Untraceable as reason:
                self._go_eager(str(reason))
            else:
                return graph(tensors)
        return self._function(*args, **kwargs)

    def _graph(self, signature: tuple[Any, ...], arguments: Any, numbers: list[Any]) -> "Graph":
        change, trusted = None, self._accelerator.trusted
        for graph in self._graphs.get(signature, ()):
            if trusted is not None and graph.checked_under is trusted:
                return graph
            if (change := graph.change(numbers)) is None:
                graph.checked_under = None if graph.runs_users_code or numbers else trusted
                return graph
        from rl.accel.graph import Graph  # Slow to import.

        started, history = time.perf_counter(), self._history
        history["retraces"] += change is not None
        if history["retraces"] > _MOST_RETRACES or len(self._graphs) > 4 * _MOST_RETRACES:
            if self._resumed:
                self._accelerator.inexact.append(f"{self._name} may have turned eager at another step")
            raise Untraceable(f"{change or 'the shape of its arguments'} keeps changing")
        log.debug("Tracing %s, after a change in %s.", self._name, change)
        variables = list(history["numbers"].values()).count(None)
        try:
            graph = Graph(self._accelerator, self._function, arguments, history["numbers"])
        finally:
            self._accelerator.seconds += time.perf_counter() - started
        if list(history["numbers"].values()).count(None) > variables:  # The other graphs hold it fixed.
            history["retraces"] -= change is not None
            self._graphs.clear()
        self._graphs.setdefault(signature, []).append(graph)
        return graph

    def _go_eager(self, reason: str) -> None:
        if not any(
            other["eager"] == reason
            for other in self._accelerator.histories.values()
            if other is not self._history
        ):
            log.warning("%s runs as written, without compile, because %s.", self._name, reason)
        self._history["eager"] = reason
        self._graphs.clear()
