"""What happens to torch's operations while a step is traced.

Random draws and changing numbers become inputs: real tensors, which `Inputs.fills` refill before each call.
The draws are eager ones, in the step's order, so the random stream moves as it does without `compile`.
"""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl.accel.torch_internals import TorchDispatchMode, drops_nothing, on_real_tensors, written_arguments
from rl.accel.tracing import Untraceable
from rl.accel.variables import Variable, reader

aten = torch.ops.aten

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__repr__"}
_READS |= {"__bool__", "__float__", "__int__", "__index__", "__array__", "__format__"}
_WRITES = {"backward", "__set__", "requires_grad_", "register_hook", "set_", "resize_", "__deepcopy__"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "pow", "lerp", "where", "fill", "masked_fill"}
_ELEMENTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max"}
_ELEMENTWISE |= {f"{side}{name}" for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
# Draws that depend on their tensor's shape, and not on its values.
_SHAPED_DRAWS = {aten.rand_like, aten.randn_like, aten.randint_like, aten.native_dropout}
_SHAPED_DRAWS |= {aten.normal_, aten.uniform_, aten.bernoulli_, aten.exponential_, aten.random_}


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
        with on_real_tensors():
            value = torch.zeros((), dtype=_dtype(read(), like), device=like.device)
        self.fills.append(lambda: value.fill_(read()))
        return value

    def draw(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if len(tensors) > (operation.overloadpacket in _SHAPED_DRAWS) or kwargs.get("generator"):
            raise Untraceable(f"the draw {operation.overloadpacket} depends on a tensor's values")
        dropout = operation.overloadpacket is aten.native_dropout
        with on_real_tensors():
            blanks = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors
            ]
            arguments = (*blanks, *args[len(blanks) :])

            def drawn() -> Tensor:
                result = operation(*arguments, **kwargs)
                return result[1] if dropout else result

            noise = drawn().clone()
        self.fills.append(lambda: noise.copy_(drawn()))
        if dropout:
            return args[0] * noise * (1 / (1 - args[1]) if args[2] and args[1] < 1 else 1), noise.clone()
        return args[0].copy_(noise) if written_arguments(operation, args, kwargs) else noise.clone()


class Functions(TorchFunctionMode):
    """Sees the calls as the step makes them."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READS:
            raise Untraceable(f"it reads a tensor's value in Python (through {name})")
        if name in _WRITES or function == Tensor.grad.__get__:  # type: ignore[union-attr]
            raise Untraceable(
                f"it uses a tensor's {getattr(getattr(function, '__self__', None), '__name__', name)}"
            )
        values = (*args, *kwargs.values())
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


class Operations(TorchDispatchMode):
    """Sees the operations that those calls come to, the backward pass's too.

    It undoes writes to real tensors: a trace on fake ones still runs `count.add_(1)` for real.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watcher = kwargs or {}, sys.gettrace()
        tags = getattr(operation, "tags", ())
        if torch.Tag.data_dependent_output in tags:
            raise Untraceable("it reads a tensor's value in Python")
        masks = operation is not aten.index.Tensor or any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if torch.Tag.dynamic_output_shape in tags and masks:
            raise Untraceable(f"the shape that {operation.overloadpacket} gives depends on a tensor's values")
        sys.settrace(None)  # From here on it is the tracer's code that runs, and not the step's.
        try:
            for tensor in written_arguments(operation, args, kwargs):
                if type(tensor) in (Tensor, torch.nn.Parameter):
                    with on_real_tensors():
                        self._before.append((tensor.detach(), tensor.detach().clone()))
            if torch.Tag.nondeterministic_seeded in tags and not drops_nothing(operation, args, kwargs):
                return self._inputs.draw(operation, args, kwargs)
            return operation(*args, **kwargs)
        finally:
            sys.settrace(watcher)

    def undo(self) -> None:
        for tensor, before in reversed(self._before):
            tensor.copy_(before)
