"""Running a trace on a GPU: as it is or through Inductor, and captured as a CUDA graph."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from rl.compile import torch_internals
from rl.compile.recorder import Trace, View, is_draw, leaves, mapped, tensor_at

T = TypeVar("T")


def runner(trace: Trace, inductor: bool) -> Callable[[], list[Tensor]]:
    """Inductor has its own random numbers, so draws are made first and passed in as inputs."""
    draws = [call for call in trace.calls if is_draw(call)]
    inductor = inductor and not any(any(leaves((call.args, call.kwargs))) for call in draws)
    ahead = [partial(call.operation, *call.args, **call.kwargs) for call in draws] if inductor else []
    module, given = _module(trace, draws_are_inputs=inductor)
    run = (
        torch_internals.inductor(module, [*(draw() for draw in ahead), *given])
        if inductor
        else module.forward
    )
    return lambda: list(run(*(draw() for draw in ahead), *given))


def _module(trace: Trace, draws_are_inputs: bool) -> tuple[fx.GraphModule, list[Any]]:
    """An FX module, and the state to pass to it after the draws. Each storage is one input."""
    graph, given = fx.Graph(), []
    nodes: dict[Any, fx.Node] = {}
    calls = [call for call in trace.calls if not (draws_are_inputs and is_draw(call))]
    for call in trace.calls if draws_are_inputs else ():
        if is_draw(call):
            nodes[call.result.number] = graph.placeholder(f"draw_{len(nodes)}")
    used = list(leaves(([(call.args, call.kwargs) for call in calls], trace.outputs)))
    for view in used:
        if view.number < 0 and (key := (view.storage, view.dtype)) not in nodes:
            size = trace.sizes[view.storage] // view.dtype.itemsize
            given.append(tensor_at(View(*key, (size,), (1,), 0), trace.state[view.storage]))
            nodes[key] = graph.placeholder(f"state_{len(given)}")
    for generator in leaves([(call.args, call.kwargs) for call in calls], torch.Generator):
        if generator not in nodes:
            given.append(generator)
            nodes[generator] = graph.placeholder(f"generator_{len(given)}")

    def node(value: Any) -> fx.Node:
        if not isinstance(value, View):
            return nodes[value]
        if value.number >= 0:
            return nodes[value.number]
        base = nodes[value.storage, value.dtype]
        return graph.call_function(
            torch.ops.aten.as_strided.default, (base, value.shape, value.strides, value.offset)
        )

    for call in calls:
        args, kwargs = mapped((call.args, call.kwargs), (View, torch.Generator), node)
        result = graph.call_function(call.operation, tuple(args), kwargs)
        if isinstance(call.result, View):
            nodes[call.result.number] = result
        for place, view in enumerate(call.result if isinstance(call.result, list) else ()):
            if view is not None:
                nodes[view.number] = graph.call_function(operator.getitem, (result, place))
    graph.output(list(map(node, trace.outputs)))
    return fx.GraphModule(torch.nn.Module(), graph), given


def warm_up(run: Callable[[], Any]) -> None:
    """Libraries set themselves up on first use, which cannot be captured."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.current_stream().wait_stream(stream)


def captured(run: Callable[[], T], generators: list[torch.Generator], graphs: list[Any]) -> Callable[[], T]:
    """`run` as one launch, whose results last until the next. The graph is added to `graphs`."""
    graphs.append(graph := torch.cuda.CUDAGraph())
    for generator in set(generators):
        graph.register_generator_state(generator)
    with torch.no_grad(), torch.cuda.graph(graph):
        results = run()

    def replay() -> T:
        graph.replay()
        return results

    return replay


def holds(devices: set[torch.device]) -> bool:
    """Whether a CUDA graph can hold work on these devices. It would freeze a CPU tensor's value."""
    return [device.type for device in devices] == ["cuda"]
