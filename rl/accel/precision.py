"""`precision`: the rounding of the learner's matrix products. Weights and results stay float32."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl.compile import torch_internals

log = logging.getLogger(__name__)

# A narrower layer gains nothing, so most networks' first and last ones keep all their digits.
_NARROWEST = 64
_PRODUCTS = frozenset(
    {torch.mm, torch.bmm, torch.matmul, Tensor.mm, Tensor.bmm, Tensor.matmul, Tensor.__matmul__}
)
_PROCESSOR = torch_internals.processor()
_CPU_HAS_BFLOAT16 = not _PROCESSOR or any(has for name, has in _PROCESSOR.items() if "bf16" in name)


class _Bfloat16Products(TorchFunctionMode):
    """Multiplies in bfloat16 and returns float32. Autocast's bfloat16 results would round TD errors away."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if function in _PRODUCTS and _is_wide(*args):
                return _product(*args)
            if function in (torch.addmm, torch.baddbmm) and _is_wide(*args[1:]):
                return _product(*args[1:]) + args[0]
            if function is functional.linear and _is_wide(*args[:2]):
                product = _product(args[0], args[1].T)
                return product if len(args) < 3 or args[2] is None else product + args[2]
        return function(*args, **(kwargs or {}))


def _is_wide(left: Any, right: Any) -> bool:
    floats = all(isinstance(factor, Tensor) and factor.dtype == torch.float32 for factor in (left, right))
    return floats and right.ndim > 1 and min(right.shape[-2:]) >= _NARROWEST


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu and not _CPU_HAS_BFLOAT16:  # The same rounding. Torch's emulation is 4 times as slow.
        return (left.bfloat16().float() @ right.bfloat16().float()).bfloat16().float()
    return (left.bfloat16() @ right.bfloat16()).float()


def while_learning(precision: str) -> contextlib.AbstractContextManager[Any]:
    return _Bfloat16Products() if precision == "bf16" else contextlib.nullcontext()


@contextlib.contextmanager
def for_the_run(precision: str, device: torch.device) -> Iterator[None]:
    """Sets the GPU's precision. By default cuDNN is not deterministic, and convolves in TF32."""
    if device.type == "cpu":
        if precision == "tf32":
            log.warning("precision=tf32 needs a GPU. On a CPU it is the same as fp32.")
        elif precision == "bf16" and not _CPU_HAS_BFLOAT16:
            log.warning("This processor has no bfloat16 instructions, so precision=bf16 is slower than fp32.")
        yield
        return
    rounds, before = precision != "fp32", torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if rounds else "highest")
    try:
        with torch.backends.cudnn.flags(True, benchmark=False, deterministic=True, allow_tf32=rounds):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
