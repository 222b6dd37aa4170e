"""Torch's private names that `compile` needs, each in one place. tests/test_private_apis.py tries each."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as on_real_tensors

__all__ = ["TorchDispatchMode", "on_real_tensors"]


def fake_trace(function: Callable[..., Any], examples: list[Tensor], rewrites: Any) -> fx.GraphModule:
    """The graph of its operations, in which the real tensors that it reaches are attributes."""
    return make_fx(function, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operation changes in place."""
    found: list[Any] = []
    for place, argument in enumerate(operation._schema.arguments if hasattr(operation, "_schema") else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            found += value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return found


def drops_nothing(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention counts as random even without dropout."""
    given = (
        dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
    )
    return "attention" in operation.__name__ and not given.get("dropout_p")


gradient_hooks = operator.attrgetter("_backward_hooks")


def returns_a_view(operation: Any) -> bool:
    return operation._schema.returns[0].alias_info is not None


def storage_key(tensor: Tensor) -> int:
    """The same for all views of one storage, also on a device without addresses."""
    return int(tensor.untyped_storage()._cdata)


def inductor(graph: fx.GraphModule, examples: list[Any], options: dict[str, Any]) -> Any:
    import torch._inductor

    return torch._inductor.compile(graph, examples, options)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)
