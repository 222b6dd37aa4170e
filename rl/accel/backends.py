"""Tracing a function into a graph, and the ways to run that graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from rl.accel import products, torch_internals

Runner = Callable[[list[Tensor]], list[Tensor]]


def traced(
    function: Callable[..., Any], examples: list[Tensor], onednn: bool = False
) -> tuple[fx.GraphModule, list[Tensor]]:
    """The function's graph, and the state that it reads or changes.

    The graph takes the inputs and then the state, one flat tensor for each storage. So parameters
    that are views of an optimiser's vector stay views of it.
    """
    module = torch_internals.fake_trace(function, examples, products.REWRITES if onednn else None)
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())  # Plain positional inputs, to which more can be added.
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    bases: dict[int, fx.Node] = {}
    state = []
    for node in list(graph.nodes):
        if node.op != "get_attr":
            continue
        tensor = getattr(module, node.target).detach()
        storage, key = tensor.untyped_storage(), torch_internals.storage_key(tensor)
        if key not in bases:
            state.append(tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0))
            with graph.inserting_after(inputs[-1]):
                inputs.append(graph.placeholder(f"state_{len(state)}"))
            inputs[-1].meta["val"] = (
                inputs[0].meta["val"].fake_mode.from_tensor(state[-1], static_shapes=True)
            )
            bases[key] = inputs[-1]
        with graph.inserting_before(node):
            node.replace_all_uses_with(_view(graph, bases[key], tensor))
        graph.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), graph), state


def _view(graph: fx.Graph, base: fx.Node, tensor: Tensor) -> fx.Node:
    aten, start = torch.ops.aten, tensor.storage_offset()
    if not tensor.is_contiguous():
        return graph.call_function(aten.as_strided.default, (base, tensor.shape, tensor.stride(), start))
    piece = graph.call_function(aten.slice.Tensor, (base, 0, start, start + tensor.numel()))
    return graph.call_function(aten.view.default, (piece, list(tensor.shape)))


def written(module: fx.GraphModule, state: list[Tensor]) -> list[Tensor]:
    """The part of the state that the graph changes. The rest may be a whole replay buffer."""
    names = set()
    for node in module.graph.nodes:
        changed = torch_internals.written_arguments(node.target, node.args, node.kwargs)
        if "batch_norm" in str(node.target):  # Its running statistics, which it does not declare.
            changed += [statistic for statistic in node.args[3:5] if isinstance(statistic, fx.Node)]
        for base in changed:
            while base.op == "call_function" and _is_view(base):
                base = base.args[0]
            names.add(base.target)
    return [tensor for number, tensor in enumerate(state, 1) if f"state_{number}" in names]


def _is_view(node: Any) -> bool:
    return node.target is operator.getitem or torch_internals.returns_a_view(node.target)


def plain(graph: fx.GraphModule, state: list[Tensor]) -> Runner:
    return lambda inputs: list(graph(*inputs, *state))


def compiled(graph: fx.GraphModule, examples: list[Tensor], state: list[Tensor]) -> Runner:
    options: dict[str, Any] = {
        "deterministic": True,  # No choice of kernel by timing, which would change the bits.
        "size_asserts": False,
        "cpp_wrapper": all(tensor.is_cpu for tensor in examples),
    }
    run = torch_internals.inductor(graph, [*examples, *state], options)
    return lambda inputs: list(run(*inputs, *state))


def captured(run: Runner, examples: list[Tensor], state: list[Tensor], graphs: list[Any]) -> Runner:
    """`state` is what a run changes; it is put back after the runs that capturing needs.

    `graphs` gets the CUDA graph, to keep and to free.
    """
    saved = [tensor.clone() for tensor in state]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Libraries set themselves up on first use, which cannot be captured.
        for _ in range(2):
            run(examples)
    torch.cuda.current_stream().wait_stream(stream)
    graphs.append(graph := torch.cuda.CUDAGraph())
    with torch.cuda.graph(graph):
        outputs = run(examples)
    for tensor, before in zip(state, saved, strict=True):
        tensor.copy_(before)

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        torch_internals.copy_all(examples, inputs)
        graph.replay()
        results = [torch.empty_like(output) for output in outputs]  # The next replay overwrites those.
        torch_internals.copy_all(results, outputs)
        return results

    return replay
