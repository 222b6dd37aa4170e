"""What happens to torch's operations while a step is traced.

Changing numbers become inputs. Whatever would carry a tensor's value into Python, where a trace would freeze
it, is refused.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl.compile.recorder import Recorder, leaves, tags_of
from rl.compile.torch_internals import DispatchMode
from rl.compile.tracing import Untraceable
from rl.compile.variables import Variable, Variables, dtype_with

aten = torch.ops.aten

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__repr__"}
_READS |= {"__bool__", "__float__", "__int__", "__index__", "__array__", "__format__", "__complex__"}
_READS |= {"apply_", "map_", "map2_", "storage", "__dlpack__", "__reduce_ex__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_MAY_HIDE_TENSORS = {*_CONSTRUCTORS, "__getitem__", "__setitem__"}
_WRITES = {"backward", "__set__", "requires_grad_", "register_hook", "set_", "resize_", "__deepcopy__"}
_INDEX, _PACK = aten.index.Tensor, aten._pack_padded_sequence.default
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_INTEGERS = (torch.int64, torch.int32)
_ELEMENTWISE = {"add", "sub", "mul", "div", "truediv", "pow", "lerp", "where", "fill", "masked_fill"}
_ELEMENTWISE |= {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max"}
_ELEMENTWISE |= {f"{side}{name}" for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class Functions(TorchFunctionMode):
    """Sees each call of a torch function, as the step's Python code makes it."""

    def __init__(self, variables: Variables | None, recorder: Recorder) -> None:
        """Without `variables`, a changing number is refused."""
        super().__init__()
        self._variables, self._recorder = variables, recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, integers = self._prepared(function, args, kwargs or {})
        calls = len(self._recorder.trace.calls)
        result = (_one_hot if function is functional.one_hot else function)(*args, **kwargs)
        if integers:
            self._refuse_read_in_place(function, integers, calls)
        return result

    def _prepared(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, list[Tensor]]:
        """The arguments with tensors in the variables' places, and the tensors of integers among them."""
        name = getattr(function, "__name__", "")
        if name in _READS:
            raise Untraceable(f"it reads a tensor's value in Python (through {name})")
        if name == "requires_grad_" and self._recorder.is_result(args[0]):  # As for a gradient penalty.
            return args, kwargs, []
        if name in _WRITES or function == _GRAD:
            raise Untraceable(
                f"it uses a tensor's {getattr(getattr(function, '__self__', None), '__name__', name)}"
            )
        if len(values := (*args, *kwargs.values())) < 2 and name not in _CONSTRUCTORS:
            return args, kwargs, []
        if name not in _MAY_HIDE_TENSORS and not any(map(_needs_care, values)):
            return args, kwargs, []
        indices = args[1] if name in ("__getitem__", "__setitem__") and type(args[1]) in (tuple, list) else ()
        if any(map(_lists_tensors, values if name in _CONSTRUCTORS else indices)):
            raise Untraceable("it reads tensors' values in Python, to make a tensor of a list of them")
        if variables := [value for value in values if type(value) is Variable]:
            tensors = [value for value in values if isinstance(value, Tensor)]
            uses = self._variables
            if uses is None or name.strip("_") not in _ELEMENTWISE or not tensors or "alpha" in kwargs:
                variables[0].refuse()
            like = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])

            def replaced(value: Any) -> Any:
                if type(value) in (int, float):  # Torch has no mixed forms, such as clamp(tensor, number).
                    return like.new_full((), value, dtype=dtype_with(value, like))
                return uses.tensor(value, like) if type(value) is Variable else value

            args, kwargs = tuple(map(replaced, args)), {key: replaced(v) for key, v in kwargs.items()}
        if name == "to" or name.endswith("_as"):  # These take only the dtype or shape of a second tensor.
            return args, kwargs, []
        return args, kwargs, [v for v in values[1:] if isinstance(v, Tensor) and v.dtype in _INTEGERS]

    def _refuse_read_in_place(self, function: Any, integers: list[Tensor], first_call: int) -> None:
        """Some functions, such as `tensor_split`, read sizes from a tensor's memory with no operation."""
        calls = self._recorder.trace.calls[first_call:]
        used = {view.storage for call in calls for view in leaves((call.args, call.kwargs))}
        if calls and any(self._recorder.storage(tensor) not in used for tensor in integers):
            raise Untraceable(f"it reads a tensor's values in Python (through {function.__name__})")


def _needs_care(value: Any) -> bool:
    return type(value) is Variable or (isinstance(value, Tensor) and value.dtype in _INTEGERS)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the values in Python, to check their range. Scattering checks that too."""
    if num_classes < 0:
        return functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _lists_tensors(value: Any, inside: bool = False) -> bool:
    """Torch reads the values of tensors in a list, unseen, to make one tensor of them."""
    if isinstance(value, (list, tuple)):
        return any(_lists_tensors(item, True) for item in value)
    return inside and isinstance(value, Tensor)


class Operations(DispatchMode):
    """Sees each ATen operation that those calls dispatch to, including the backward pass's."""

    def __init__(self, recorder: Recorder, on_operation: Callable[[], None]) -> None:
        super().__init__()
        self._recorder, self._on_operation = recorder, on_operation

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watcher = kwargs or {}, sys.gettrace()
        tags = tags_of(operation)
        if "data_dependent_output" in tags:
            raise Untraceable("it reads a tensor's value in Python")
        masks = operation is not _INDEX or any(
            i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]
        )
        if ("dynamic_output_shape" in tags and masks) or operation is _PACK:
            raise Untraceable(f"the shape that {operation.overloadpacket} gives depends on a tensor's values")
        sys.settrace(None)  # From here on it is the tracer's code that runs, and not the step's.
        try:
            self._on_operation()
            return self._recorder.run(operation, args, kwargs)
        finally:
            sys.settrace(watcher)
