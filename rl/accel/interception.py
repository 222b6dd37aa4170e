"""What happens to torch's operations while a step is traced.

Changing numbers become inputs: tensors that `Inputs.fills` refill before each call. Whatever would carry a
tensor's value into Python, where a trace would freeze it, is refused.
"""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl.accel.recorder import Recorder
from rl.accel.torch_internals import DispatchMode, unrecorded
from rl.accel.tracing import Untraceable
from rl.accel.variables import Variable, reader

aten = torch.ops.aten

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__repr__"}
_READS |= {"__bool__", "__float__", "__int__", "__index__", "__array__", "__format__", "__complex__"}
_READS |= {"apply_", "map_", "map2_", "storage", "__dlpack__", "__reduce_ex__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_WRITES = {"backward", "__set__", "requires_grad_", "register_hook", "set_", "resize_", "__deepcopy__"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "pow", "lerp", "where", "fill", "masked_fill"}
_ELEMENTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max"}
_ELEMENTWISE |= {f"{side}{name}" for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


def _dtype(number: Any, like: Tensor) -> torch.dtype:
    """That in which torch would compute with this Python number and tensor."""
    if like.is_floating_point():
        return like.dtype
    return torch.int64 if isinstance(number, Integral) else torch.get_default_dtype()


class Inputs:
    def __init__(self) -> None:
        self.fills: list[Callable[[], Any]] = []

    def number(self, variable: Variable, like: Tensor) -> Tensor:
        read = reader(variable)
        with unrecorded():
            value = torch.full((), read(), dtype=_dtype(read(), like), device=like.device)
        self.fills.append(lambda: value.fill_(read()))
        return value


class Functions(TorchFunctionMode):
    """Sees the calls as the step makes them."""

    def __init__(self, inputs: Inputs, recorder: Recorder) -> None:
        super().__init__()
        self._inputs, self._recorder = inputs, recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READS:
            raise Untraceable(f"it reads a tensor's value in Python (through {name})")
        if name == "requires_grad_" and self._recorder.is_result(args[0]):  # As for a gradient penalty.
            return function(*args, **kwargs)
        if name in _WRITES or function == Tensor.grad.__get__:  # type: ignore[union-attr]
            raise Untraceable(
                f"it uses a tensor's {getattr(getattr(function, '__self__', None), '__name__', name)}"
            )
        values = (*args, *kwargs.values())
        indices = args[1] if name in ("__getitem__", "__setitem__") and type(args[1]) in (tuple, list) else ()
        if any(map(_lists_tensors, values if name in _CONSTRUCTORS else indices)):
            raise Untraceable("it reads tensors' values in Python, to make a tensor of a list of them")
        if variables := [value for value in values if type(value) is Variable]:
            tensors = [value for value in values if isinstance(value, Tensor)]
            if name.strip("_") not in _ELEMENTWISE or not tensors or "alpha" in kwargs:
                variables[0].refuse()
            like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])

            def replaced(value: Any) -> Any:
                if type(value) in (int, float):  # Torch has no mixed forms, such as clamp(tensor, number).
                    return like.new_full((), value, dtype=_dtype(value, like))
                return self._inputs.number(value, like) if type(value) is Variable else value

            args, kwargs = tuple(map(replaced, args)), {key: replaced(v) for key, v in kwargs.items()}
        return function(*args, **kwargs)


def _lists_tensors(value: Any, inside: bool = False) -> bool:
    """Torch reads the values of tensors in a list, unseen, to make one tensor of them."""
    if isinstance(value, (list, tuple)):
        return any(_lists_tensors(item, True) for item in value)
    return inside and isinstance(value, Tensor)


class Operations(DispatchMode):
    """Sees the operations that those calls come to, the backward pass's too."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watcher = kwargs or {}, sys.gettrace()
        tags = getattr(operation, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            raise Untraceable("it reads a tensor's value in Python")
        masks = operation is not aten.index.Tensor or any(
            i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]
        )
        if torch.Tag.dynamic_output_shape in tags and masks:
            raise Untraceable(f"the shape that {operation.overloadpacket} gives depends on a tensor's values")
        sys.settrace(None)  # From here on it is the tracer's code that runs, and not the step's.
        try:
            return self._recorder.run(operation, args, kwargs)
        finally:
            sys.settrace(watcher)
