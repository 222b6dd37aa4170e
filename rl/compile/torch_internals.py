"""Torch's private names that `compile` needs, each in one place. tests/test_private_apis.py tries each."""

import contextlib
import contextvars
import ctypes
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unrecorded

__all__ = ["DispatchMode", "unrecorded"]

_C: Any = torch._C
unseen = _C.DisableTorchFunction  # A context in which no `TorchFunctionMode` sees a call.
is_autocasting = _C._is_any_autocast_enabled
TENSOR_CLASSES = (_C.TensorBase, _C._TensorMeta)
gradient_hooks = operator.attrgetter("_backward_hooks")
CONSTANTS = (_C._ImperativeEngine, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
TEMPORARY_CLASSES = (_C._FunctionBase, _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass)
CUSTOM_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__
push_mode, pop_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
DISPATCHER = (
    torch._ops,
    torch._library.simple_registry,
)  # The modules through which an operation reaches a mode.
# What torch's Python code asks of its own modes and switches, or sets for the length of a `with` block.
_SWITCHES = """
    is_grad_enabled _set_grad_enabled get_default_dtype _get_tracing_state _is_tracing
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _is_torch_function_mode_enabled
    _len_torch_function_stack _get_function_stack_at _pop_torch_function_stack _push_on_torch_function_stack
    _are_functorch_transforms_active _stash_obj_in_tls _remove_obj_from_tls _is_key_in_tls _get_obj_in_tls
    is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype is_autocast_cache_enabled
    set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache
    _is_autocast_available _get_privateuse1_backend_name _get_cudnn_enabled _get_deterministic_algorithms
    _is_torch_function_enabled is_inference_mode_enabled _log_api_usage_once
    _infer_size _len_torch_dispatch_stack _get_dispatch_stack_at _get_default_device
"""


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
def written_names(operation: Any) -> list[str]:
    arguments = operation._schema.arguments
    names = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    undeclared = "batch_norm" in operation.__name__ and "backward" not in operation.__name__
    return names or [each.name for each in arguments if undeclared and each.name.startswith("running_")]


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operation changes in place."""
    if not (names := written_names(operation)):
        return []
    values = map(named_arguments(operation, args, kwargs).get, names)
    return [v for value in values for v in (value if isinstance(value, list) else [value]) if v is not None]


def drops_nothing(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention counts as random even without dropout."""
    return "attention" in operation.__name__ and not named_arguments(operation, args, kwargs).get("dropout_p")


def pure_functions() -> list[Any]:
    """Torch's compiled functions that a trace records, or that only ask of its modes and switches."""
    spaces = _C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special
    found = [getattr(space, name) for space in spaces for name in dir(space) if name != "from_file"]
    found += [getattr(_C, name, None) for name in _SWITCHES.split()]
    found += _C._functorch.unwrap_if_dead, contextvars.copy_context
    return [function for function in found if isinstance(function, types.BuiltinFunctionType)]


def settings() -> tuple[list[Any], list[Any]]:
    """The switches under which a step runs, each with its getter, its setter if any, and its name.

    The first can change a result, and are guarded. The others pick among kernels, or come with the first.
    """
    cuda = torch.backends.cuda
    attention = ("flash", "mem_efficient", "math", "cudnn")
    return [
        (_C.is_grad_enabled, _C._set_grad_enabled, "the grad mode"),
        (_C.get_default_dtype, torch.set_default_dtype, "the default dtype"),
        (_C._len_torch_function_stack, None, "a TorchFunctionMode"),
        (is_autocasting, None, "autocast"),
        (torch.is_inference_mode_enabled, None, "inference mode"),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled, "anomaly detection"),
    ], [
        (function_modes, set_function_modes, "the modes"),
        (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled, "oneDNN"),
        (_C._get_cudnn_enabled, _C._set_cudnn_enabled, "cuDNN"),
        *((getattr(cuda, f"{n}_sdp_enabled"), getattr(cuda, f"enable_{n}_sdp"), n) for n in attention),
    ]


def function_modes() -> tuple[Any, ...]:
    return tuple(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: tuple[Any, ...]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not (tensor.is_complex() or tensor.is_neg() or tensor.is_nested)


def layout_bytes(tensor: Tensor) -> list[tuple[Any, int, int]]:
    """Stretches of torch's memory that change with a tensor's address, shape, strides, dtype, hooks and
    `requires_grad`. Each has its owner, its address and its size. None where that is not known to hold.
    """
    with unseen():
        is_simple = tensor.ndim <= 5 and gradient_hooks(tensor) is None
        return _layout_bytes(tensor, flag) if is_simple and (flag := _gradient_flag()) else []


def _layout_bytes(tensor: Any, flag: int) -> list[tuple[Any, int, int]]:
    """They are compared in this order, so the AutogradMeta is known to be there when it is read."""
    storage, meta = tensor.untyped_storage(), _autograd_meta(tensor)
    return [
        (tensor, tensor._cdata + 16, 160),  # The TensorImpl, from its storage to just past its dtype.
        (storage, storage._cdata + 16, 8),  # The data pointer.
        (tensor, id(tensor) + 16, _C.TensorBase.__basicsize__ - 16),  # The hooks.
        (tensor, meta + flag if meta else id(tensor) + 16, 1),
    ]


def _autograd_meta(tensor: Any) -> int:
    return ctypes.c_size_t.from_address(tensor._cdata + 24).value


@functools.cache
def _gradient_flag() -> int | None:
    """Where in the AutogradMeta `requires_grad` is. None unless each change of a layout shows."""

    def shows(change: Any) -> bool:
        tensor = torch.zeros(4, 1, 1, 2, 2, device="cpu")[:2].detach().requires_grad_(change not in changes)
        spans = _layout_bytes(tensor, flag)
        before = [ctypes.string_at(*span[1:]) for span in spans]
        change(tensor)
        return any(old != ctypes.string_at(*span[1:]) for old, span in zip(before, spans, strict=True))

    with torch.inference_mode(False):
        probe = torch.zeros(1, device="cpu")
        if _autograd_meta(probe) or not (meta := _autograd_meta(probe.requires_grad_())):
            return None
        on, off = (
            ctypes.string_at(meta, 160) for trains in (True, False) if probe.requires_grad_(trains) is probe
        )
        flag = next((place for place in range(160) if on[place] != off[place]), 0)
        views = Tensor.clone, lambda t: t.view(torch.int32), lambda t: t[..., :1], lambda t: t.transpose(3, 4)
        changes: list[Any] = [lambda t, view=view: setattr(t, "data", view(t)) for view in views]
        changes += (
            lambda t: t.as_strided_(t.shape, t.stride(), 1),
            lambda t: t.untyped_storage().resize_(2**20),
        )
        changes.append(Tensor.requires_grad_)
        trained = lambda t: t.requires_grad_(False), lambda t: t.register_hook(abs)
        return flag if all(map(shows, (*changes, *trained))) else None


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


@contextlib.contextmanager
def strict_vmap() -> Iterator[None]:
    """A context in which `vmap` raises for an operation without a rule, where it would warn and loop."""
    before = _C._functorch._is_vmap_fallback_enabled()
    _C._functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _C._functorch._set_vmap_fallback_enabled(before)
