"""A call from the middle of a compiled step back to Python, for code that no trace can follow."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from rl.compile.tracing import Untraceable, tracing

_calls: weakref.WeakValueDictionary[str, "HostCall"] = weakref.WeakValueDictionary()
_library = torch.library.Library("manyfold_host", "DEF")
_library.define("call(Tensor like, Tensor[] inputs, str name) -> Tensor")
_library.impl("call", lambda like, inputs, name: _calls[name].function(*inputs), "CPU")
_CALL = torch.ops.manyfold_host.call.default


class HostCall:
    """Each run of a program calls `function` anew, so it may read anything. Tracing does not call it.

    It must change nothing that the step reads, and give a tensor with the shape and dtype of `like`.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function: Callable[..., Tensor] = function
        self._name = str(id(self))
        _calls[self._name] = self

    def __call__(self, like: Tensor, *inputs: Tensor) -> Tensor:
        if not tracing.get():
            return self.function(*inputs).to(like.device)
        if not like.is_cpu:
            raise Untraceable("it calls back into Python, which a CUDA graph cannot")
        result: Tensor = _CALL(like, list(inputs), self._name)
        return result
