"""Tracing a function into a graph, and the ways to run that graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rl.accel import products
from rl.core.errors import ConfigError

Runner = Callable[[list[Tensor]], list[Tensor]]


class _Undone(TorchDispatchMode):
    """Undoes writes to real tensors: a trace on fake ones still runs `count.add_(1)` for real."""

    def __init__(self) -> None:
        super().__init__()
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and type(args[0]) in (Tensor, torch.nn.Parameter):
            with _disable_current_modes():
                self._before.append((args[0].detach(), args[0].detach().clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for tensor, before in reversed(self._before):
            tensor.copy_(before)


def traced(
    function: Callable[..., Any], examples: list[Tensor], onednn: bool = False
) -> tuple[fx.GraphModule, list[Tensor]]:
    """The function's graph, and the state that it reads or changes. Tracing changes nothing.

    The graph takes the inputs and then the state, one flat tensor for each storage. So parameters
    that are views of an optimiser's vector stay views of it.
    """
    rewrites = products.REWRITES if onednn else None
    try:
        with _Undone():
            module = make_fx(function, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    except RuntimeError as error:
        raise ConfigError(
            f"compile cannot trace this step: {str(error).splitlines()[0]}\nA compiled step may not "
            "read a tensor's value (.item(), if, a boolean index). Move that out, or use compile=false."
        ) from error
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())  # Plain positional inputs, to which more can be added.
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    bases: dict[int, fx.Node] = {}
    state = []
    for node in list(graph.nodes):
        tags = getattr(node.target, "tags", ())
        if (
            torch.Tag.nondeterministic_seeded in tags
            or node.target is torch.ops.aten._local_scalar_dense.default
        ):
            raise ConfigError(
                f"compile cannot trace {node.target}: a compiled step may neither draw random numbers "
                "nor read a tensor's value. Do that outside it, or use compile=false."
            )
        if node.op != "get_attr":
            continue
        tensor = getattr(module, node.target).detach()
        storage = tensor.untyped_storage()
        if storage._cdata not in bases:
            state.append(tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0))
            with graph.inserting_after(inputs[-1]):
                inputs.append(graph.placeholder(f"state_{len(state)}"))
            inputs[-1].meta["val"] = (
                inputs[0].meta["val"].fake_mode.from_tensor(state[-1], static_shapes=True)
            )
            bases[storage._cdata] = inputs[-1]
        with graph.inserting_before(node):
            node.replace_all_uses_with(_view(graph, bases[storage._cdata], tensor))
        graph.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), graph), state


def _view(graph: fx.Graph, base: fx.Node, tensor: Tensor) -> fx.Node:
    aten, start = torch.ops.aten, tensor.storage_offset()
    if not tensor.is_contiguous():
        return graph.call_function(aten.as_strided.default, (base, tensor.shape, tensor.stride(), start))
    piece = graph.call_function(aten.slice.Tensor, (base, 0, start, start + tensor.numel()))
    return graph.call_function(aten.view.default, (piece, list(tensor.shape)))


def refuse_rebinding(owner: object) -> None:
    """`self.x = ...` happens once, in the trace, and leaves a fake tensor behind."""
    for part in owner.modules() if isinstance(owner, torch.nn.Module) else (owner,):
        members = getattr(part, "__dict__", {}) | getattr(part, "_buffers", {})
        for name in (name for name, value in members.items() if isinstance(value, FakeTensor)):
            raise ConfigError(
                f"compile cannot trace an assignment to {type(part).__name__}.{name}. Change that tensor "
                "in place, as with copy_, or use compile=false."
            )


def written(module: fx.GraphModule, state: list[Tensor]) -> list[Tensor]:
    """The part of the state that the graph changes. The rest may be a whole replay buffer."""
    names = set()
    for node in module.graph.nodes:
        if hasattr(node.target, "_schema") and node.target._schema.is_mutable:
            for base in node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args[:1]:
                while base.op == "call_function" and _is_view(base):
                    base = base.args[0]
                names.add(base.target)
    return [tensor for number, tensor in enumerate(state, 1) if f"state_{number}" in names]


def _is_view(node: Any) -> bool:
    return node.target is operator.getitem or node.target._schema.returns[0].alias_info is not None


def plain(graph: fx.GraphModule, state: list[Tensor]) -> Runner:
    return lambda inputs: list(graph(*inputs, *state))


def compiled(graph: fx.GraphModule, examples: list[Tensor], state: list[Tensor]) -> Runner:
    import torch._inductor

    options: dict[str, Any] = {
        "deterministic": True,  # No choice of kernel by timing, which would change the bits.
        "size_asserts": False,
        "cpp_wrapper": all(tensor.is_cpu for tensor in examples),
    }
    run: Any = torch._inductor.compile(graph, [*examples, *state], options)
    return lambda inputs: list(run(*inputs, *state))


def captured(run: Runner, examples: list[Tensor], state: list[Tensor]) -> Runner:
    """`state` is what a run changes; it is put back after the runs that capturing needs."""
    saved = [tensor.clone() for tensor in state]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Libraries set themselves up on first use, which cannot be captured.
        for _ in range(2):
            run(examples)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run(examples)
    for tensor, before in zip(state, saved, strict=True):
        tensor.copy_(before)

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(examples, inputs)
        graph.replay()
        results = [torch.empty_like(output) for output in outputs]  # The next replay overwrites those.
        if results:
            torch._foreach_copy_(results, outputs)
        return results

    return replay
