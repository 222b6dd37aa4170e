"""A step's arguments and results, taken apart into tensors and numbers and put together again."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rl.compile.tracing import Untraceable


def flatten(
    value: Any, tensors: list[Tensor], numbers: list[Any], signature: list[Any], objects: bool = False
) -> None:
    """Collects the tensors and numbers in a dict, tuple or list. `signature` gets its structure and shapes.

    With `objects`, any other object is allowed, and the signature has its id.
    """
    signature += type(value), len(value)
    if isinstance(value, dict):
        if type(value) is not dict:
            raise Untraceable(f"it takes or returns a {type(value).__name__}, and not a plain dict")
        signature += value
        value = value.values()
    for item in value:
        if isinstance(item, Tensor):
            if item.requires_grad:
                raise Untraceable(
                    "a tensor that it takes or returns carries a gradient; detach it if none is needed"
                )
            tensors.append(item)
            signature += item.shape, item.dtype
        elif isinstance(item, (dict, tuple, list)):
            flatten(item, tensors, numbers, signature, objects)
        elif item is None or isinstance(item, (bool, str)):
            signature.append(item)
        elif isinstance(item, (int, float)):
            numbers.append(item)
            signature.append(item.__class__)
        elif objects:
            signature.append(id(item))
        else:
            raise Untraceable(f"it takes or returns a {type(item).__name__}")


def rebuilt(template: Any, tensors: Iterator[Tensor], numbers: Iterator[Any]) -> Any:
    if isinstance(template, Tensor):
        return next(tensors)
    if isinstance(template, dict):
        return {
            key: next(tensors) if type(item) is Tensor else rebuilt(item, tensors, numbers)
            for key, item in template.items()
        }
    if isinstance(template, (tuple, list)):
        return getattr(type(template), "_make", type(template))(
            [rebuilt(i, tensors, numbers) for i in template]
        )
    return next(numbers) if isinstance(template, (int, float)) and type(template) is not bool else template
