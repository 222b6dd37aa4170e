"""A loop with one compiled body: the steps of a rollout, or the minibatches of a round."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.compile.arguments import flatten, rebuilt
from rl.compile.recorder import scratch
from rl.compile.tracing import Untraceable


def body(function: Callable[..., Any], carry: Any, inputs: list[Tensor], *constants: Any) -> tuple[Any, Any]:
    """One iteration of `carry, output = function(carry, [each[t] for each in inputs], *constants)`.

    It keeps t in a tensor and works in place, so running its trace again is the next iteration.
    """
    length, device = len(inputs[0]), inputs[0].device
    index = scratch((1,), torch.int64, device)
    after, output = function(carry, [each.index_select(0, index)[0] for each in inputs], *constants)
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    flatten([output], tensors, numbers, [])
    stacks = [scratch((length, *each.shape), each.dtype, each.device) for each in tensors]
    for stack, tensor in zip(stacks, tensors, strict=True):
        stack.index_copy_(0, index, tensor.unsqueeze(0))
    for old, new in [(old, new.clone()) for old, new in _paired(carry, after)]:
        old.copy_(new)
    index.add_(1).mul_(index < length)
    return carry, rebuilt(output, iter(stacks), iter(numbers))


def _paired(old: Any, new: Any) -> list[tuple[Tensor, Tensor]]:
    if (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    ):
        return [(old, new)]
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return [pair for key in old for pair in _paired(old[key], new[key])]
    if isinstance(old, tuple) and isinstance(new, tuple):
        return _paired(dict(enumerate(old)), dict(enumerate(new)))
    raise Untraceable("what it carries from one iteration to the next changes its form")
