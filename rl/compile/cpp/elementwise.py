"""Operations on single elements, as C++ expressions over the names of their arguments in torch."""

import functools
import string
from typing import Any

import torch

from rl.compile.cpp.kernels import TYPES, Builder, Unsupported, cast, literal
from rl.compile.recorder import View

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "erf", "floor", "ceil", "abs")
_FILLS = {"0": ("zero", "zeros", "zeros_like", "new_zeros"), "1": ("ones", "ones_like", "new_ones")}
_FILLS["{fill_value}"] = ("full", "full_like", "new_full")

# These operations compute in their arguments' dtype. The others compute in their result's.
_TESTS = {
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    "isnan": "{self} != {self}",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
}
EXPRESSIONS = {
    **_TESTS,
    **{name: f"maths::{name}({{self}})" for name in _FUNCTIONS},
    **{name: value for value, names in _FILLS.items() for name in names},
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    "copy": "{src}",
    "fill": "{value}",
    "scalar_tensor": "{s}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "remainder": "modulo({self}, {other})",
    "floor_divide": "quotient({self}, {other})",
    "pow": "maths::pow({self}, {exponent})",
    "neg": "-{self}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / maths::sqrt({self})",
    "round": "maths::nearbyint({self})",
    **dict.fromkeys(("sign", "sgn"), "({self} > 0) - ({self} < 0)"),
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "between({self}, {end}, {weight})",
    "maximum": "larger({self}, {other})",
    "minimum": "smaller({self}, {other})",
    "clamp": "smaller(larger({self}, {min}), {max})",
    "clamp_min": "larger({self}, {min})",
    "clamp_max": "smaller({self}, {max})",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "~{self}",
    "relu": "{self} < 0 ? 0 : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "elu": "{scale} * pick({self} > 0, {self}, {alpha} * maths::expm1({self} * {input_scale}))",
    "elu_backward": "{grad_output} * {scale} * pick({self_or_result} > 0, 1, {input_scale} * pick("
    "{is_result} != 0, {self_or_result} / {scale} + {alpha}, "
    "{alpha} * maths::exp({self_or_result} * {input_scale})))",
    "tanh": "hyperbolic_tangent({self})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid": "logistic({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "silu": "{self} * logistic({self})",
    "silu_backward": "{grad_output} * logistic({self}) * (1 + {self} * (1 - logistic({self})))",
    "softplus": "pick({self} * {beta} > {threshold}, {self}, "
    "maths::log1p(maths::exp({self} * {beta})) / {beta})",
    "softplus_backward": "{grad_output} * pick({self} * {beta} > {threshold}, 1, logistic({self} * {beta}))",
    "mse_loss": "({self} - {target}) * ({self} - {target})",
    "mse_loss_backward": "2 * ({self} - {target}) * {grad_output}",
    "smooth_l1_loss": "huber({self} - {target}, {beta})",
    "smooth_l1_loss_backward": "huber_slope({self} - {target}, {beta}) * {grad_output}",
}
_POWERS = {
    0: "1",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "maths::sqrt({self})",
}
# Arguments that are ignored, since the result's view reflects them.
_SETTLED = {"self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_SETTLED |= {"self_is_result"}
_MASKS = ("condition", "mask")


@functools.cache
def _names(expression: str) -> list[str]:
    return list(dict.fromkeys(name for _, name, _, _ in string.Formatter().parse(expression) if name))


def lower(builder: Builder, name: str, in_place: bool, given: dict[str, Any], out: View) -> None:
    expression = _special_case(name, given, out) or EXPRESSIONS[name]
    names = _names(expression)
    if any(given.get(key) is None for key in names) or any(
        value is not None and key not in (*names, *_SETTLED) for key, value in given.items()
    ):
        raise Unsupported
    values = [given[key] for key in names if key not in _MASKS]
    dtype = out.dtype
    if name in _TESTS or (in_place and name not in ("copy", "fill", "zero", "masked_fill")):
        dtype = _promoted(values)
    views = [given[key] for key in names if isinstance(given[key], View)]
    if torch.bfloat16 in (dtype, *(view.dtype for view in views)) and expression not in ("{self}", "{src}"):
        raise Unsupported
    if dtype not in TYPES or (name in ("pow", "floor", "ceil", "round") and not dtype.is_floating_point):
        raise Unsupported
    if name == "floor_divide" and dtype.is_floating_point:
        raise Unsupported
    if dtype in (torch.float32, torch.float64):
        floats = (key for key in names if type(given[key]) is float and key != "exponent")
        given = given | {key: builder.constant(given[key], dtype) for key in floats}
        views = [given[key] for key in names if isinstance(given[key], View)]
    texts, places = {}, iter(range(len(views)))
    for key in names:
        if isinstance(given[key], View):
            texts[key] = cast(f"{{{next(places)}}}", torch.bool if key in _MASKS else dtype)
        else:
            texts[key] = literal(given[key], dtype)
    divides_integers = name in ("remainder", "floor_divide") and not dtype.is_floating_point  # It can fault.
    text = cast(expression.format(**texts), out.dtype)
    builder.assign(out, f"{{out}} = {text}" if divides_integers else text, *views, serial=divides_integers)


def _special_case(name: str, given: dict[str, Any], out: View) -> str | None:
    """The C++ expression. Arguments that only select its form are removed from `given`."""
    if name == "pow" and not isinstance(given["exponent"], View) and given["exponent"] in _POWERS:
        return _POWERS[given.pop("exponent")]
    if name == "clamp" and None in (given["min"], given["max"]):
        return EXPRESSIONS["clamp_max" if given["min"] is None else "clamp_min"]
    if name == "bitwise_not" and out.dtype == torch.bool:
        return "{self} ^ 1"
    if given.get("reduction") == 0:  # reduction='none'.
        del given["reduction"]
    return None


def _promoted(values: list[Any]) -> torch.dtype:
    """Torch's type promotion: tensors with axes decide first, then 0-d tensors, then numbers."""
    kinds = []
    for shape in ((1,), ()):
        own = [v.dtype for v in values if isinstance(v, View) and bool(v.shape) == bool(shape)]
        kinds += [torch.empty(shape, dtype=functools.reduce(torch.promote_types, own))] if own else []
    result = kinds[0].to(torch.result_type(kinds[0], kinds[-1]))
    for number in (value for value in values if not isinstance(value, View)):
        result = result.to(torch.result_type(result, number))
    return result.dtype
