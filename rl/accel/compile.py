"""One wrapper that runs a tensor-only function as it is, compiled, or as a CUDA graph.

The function is traced once into a single graph, its backward pass and optimiser step included, so
there are no graph breaks and no guards to check at each call. In return it may not read a tensor's
value or draw random numbers, and the tensors that it reaches through `self` may change only in
place. Arguments are tensors, dicts and tuples of them, or plain values; each new combination of
shapes and plain values is traced again.
"""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from rl.accel.backends import Runner


class Accelerator:
    """Wraps functions. `inductor` compiles them; `capture` replays them as CUDA graphs.

    With `onednn`, compiled functions leave their large matrix products to that library.
    """

    def __init__(self, inductor: bool = False, capture: bool = False, onednn: bool = False) -> None:
        self.inductor, self.capture, self.onednn = inductor, capture, onednn
        self.seconds = 0.0  # Spent tracing, compiling and capturing.

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.inductor and not self.capture:
            return function
        variants: dict[tuple[Any, ...], tuple[Runner, Any]] = {}

        def wrapped(*arguments: Any) -> Any:
            tensors: list[Tensor] = []
            signature: list[Any] = []
            _flatten(arguments, tensors, signature)
            key = tuple(signature)
            if key not in variants:
                started = time.perf_counter()
                variants[key] = self._built(function, arguments, tensors)
                self.seconds += time.perf_counter() - started
            run, template = variants[key]
            return _rebuilt(template, iter(run(tensors)))

        return wrapped

    def _built(
        self, function: Callable[..., Any], arguments: Any, tensors: list[Tensor]
    ) -> "tuple[Runner, Any]":
        from rl.accel import backends  # Slow to import.

        template = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            template.append(function(*_rebuilt(arguments, iter(inputs))))
            outputs: list[Tensor] = []
            _flatten(template, outputs, [])
            return outputs

        examples = [tensor.clone() for tensor in tensors]
        graph, state = backends.traced(flat, examples, self.onednn)
        backends.refuse_rebinding(getattr(function, "__self__", None))
        with torch.no_grad():
            run = backends.compiled(graph, examples, state) if self.inductor else backends.plain(graph, state)
            if self.capture:
                run = backends.captured(run, examples, backends.written(graph, state))
        return run, template[0]


def _flatten(value: Any, tensors: list[Tensor], signature: list[Any]) -> None:
    if isinstance(value, dict):
        signature += value
        value = value.values()
    for item in value:
        if isinstance(item, Tensor):
            tensors.append(item.contiguous())
            signature += item.shape, item.dtype
        elif isinstance(item, (dict, tuple, list)):
            _flatten(item, tensors, signature)
        else:
            signature.append(item)


def _rebuilt(template: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(template, Tensor):
        return next(tensors)
    if isinstance(template, dict):
        return {key: _rebuilt(item, tensors) for key, item in template.items()}
    if isinstance(template, (tuple, list)):
        return getattr(type(template), "_make", type(template))([_rebuilt(i, tensors) for i in template])
    return template
