"""Torch's private names that `compile` needs, each in one place. tests/test_private_apis.py tries each."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unrecorded

__all__ = ["DispatchMode", "unrecorded"]


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of them, in the operation's order, with their defaults."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(operation._schema.arguments)
    }


@functools.cache
def _written_names(operation: Any) -> list[str]:
    arguments = operation._schema.arguments
    names = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    undeclared = "batch_norm" in operation.__name__ and "backward" not in operation.__name__
    return names or [each.name for each in arguments if undeclared and each.name.startswith("running_")]


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operation changes in place."""
    if not (names := _written_names(operation)):
        return []
    values = map(named_arguments(operation, args, kwargs).get, names)
    return [v for value in values for v in (value if isinstance(value, list) else [value]) if v is not None]


def drops_nothing(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention counts as random even without dropout."""
    return "attention" in operation.__name__ and not named_arguments(operation, args, kwargs).get("dropout_p")


gradient_hooks = operator.attrgetter("_backward_hooks")


def extension_file() -> str:
    """The library through which those that torch links can be found."""
    return str(torch._C.__file__)


def processor() -> dict[str, Any]:
    """Its name and its instructions; empty in a torch that does not tell."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def inductor(graph: fx.GraphModule, examples: list[Any]) -> Any:
    import torch._inductor

    # No choice of kernel by timing, which would change the bits.
    return torch._inductor.compile(graph, examples, {"deterministic": True, "size_asserts": False})


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)
