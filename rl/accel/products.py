"""Rewrites that send a traced step's large matrix products to oneDNN, in place of MKL."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LEAST_WORK = 2**21  # Multiplications. In smaller products, the cost of the call eats the gain.


def _linear(left: Tensor, right: Tensor) -> Tensor:
    weight = right.t() if right.is_contiguous() else right.t().contiguous()  # By rows or by columns.
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return result


# An operator of our own, since Inductor takes oneDNN's only with constant weights.
torch.library.define("manyfold::product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("manyfold::product", "cpu", _linear)
torch.library.register_fake(
    "manyfold::product", lambda left, right: left.new_empty(len(left), right.shape[1])
)


def _product(left: Tensor, right: Tensor) -> Any:
    work = left.shape[-2] * right.shape[-2] * right.shape[-1]
    if not left.is_cpu or left.dtype != torch.float32 or work < _LEAST_WORK:
        return NotImplemented
    if left.ndim == 2:
        return torch.ops.manyfold.product(left.contiguous(), right)
    return torch.stack([_product(*pair) for pair in zip(left, right, strict=True)])


def _biased_product(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _product(left, right)
    return product if product is NotImplemented else product + bias


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _biased_product,
    torch.ops.aten.baddbmm.default: _biased_product,
}
