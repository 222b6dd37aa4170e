"""A loop with one compiled body: the steps of a rollout, or the minibatches of a round."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.compile.arguments import flatten, rebuilt
from rl.compile.recorder import scratch
from rl.compile.tracing import Untraceable


def body(function: Callable[..., Any], carry: Any, inputs: list[Tensor], *constants: Any) -> tuple[Any, Any]:
    """One turn of `carry, output = function(carry, [each[turn] for each in inputs], *constants)`.

    It counts the turns itself and works in place, so that its trace can simply be run again.
    """
    turns, device = len(inputs[0]), inputs[0].device
    turn = scratch((1,), torch.int64, device)
    after, output = function(carry, [each.index_select(0, turn)[0] for each in inputs], *constants)
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    flatten([output], tensors, numbers, [])
    stacks = [scratch((turns, *each.shape), each.dtype, each.device) for each in tensors]
    for stack, tensor in zip(stacks, tensors, strict=True):
        stack.index_copy_(0, turn, tensor.unsqueeze(0))
    for old, new in [(old, new.clone()) for old, new in _paired(carry, after)]:
        old.copy_(new)
    turn.add_(1).mul_(turn < turns)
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
    raise Untraceable("what it carries from one turn to the next changes its form")
