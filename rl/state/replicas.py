"""Copying a policy, and explaining why a copy acts differently."""

import copy
import types
from typing import Any, TypeVar

import torch
from torch import nn

from rl.core.errors import ConfigError
from rl.state.module_trees import attributes

Module = TypeVar("Module", bound=nn.Module)

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class CopyError(ConfigError):
    """A copy of the policy does not act as the original does."""


def hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _HOOKS]


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def replica(policy: Module) -> Module:
    """A deep copy on the CPU. Its hooks and replaced methods refer to the copy's layers."""
    values = (value for module in policy.modules() for value in attributes(module).values())
    # Pruning and weight normalisation keep computed tensors, which deepcopy refuses.
    memo: dict[int, Any] = {id(v): v.detach().clone() for v in values if torch.is_tensor(v) and not v.is_leaf}
    made = copy.deepcopy(policy, memo)
    holders: list[Any] = [each for module in made.modules() for each in (vars(module), *hooks(module))]
    for holder in holders:
        for key, value in holder.items():
            holder[key] = _rebound(value, memo)
    return made.cpu()


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` shares functions. This copies one, so that its closure and defaults refer to the copies."""
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebound(value.__func__, memo), memo.get(id(value.__self__), value.__self__))
    if not isinstance(value, types.FunctionType):
        return memo.get(id(value), value)
    if id(value) in memo or not (value.__closure__ or value.__defaults__):
        return memo.get(id(value), value)
    old, cells = value.__closure__ or (), tuple(types.CellType() for _ in value.__closure__ or ())
    made = memo[id(value)] = types.FunctionType(value.__code__, value.__globals__, None, None, cells or None)
    for new, cell in zip(cells, old, strict=True):
        if cell != types.CellType():
            new.cell_contents = _rebound(cell.cell_contents, memo)
    made.__defaults__ = tuple(_rebound(each, memo) for each in value.__defaults__ or ()) or None
    made.__kwdefaults__, made.__qualname__ = value.__kwdefaults__, value.__qualname__
    made.__dict__ = vars(value)
    return made


def structure(policy: nn.Module) -> dict[tuple[str, str], Any]:
    """The traits that loading weights cannot give a copy, by a module's path and a message template."""
    found: dict[tuple[str, str], Any] = {}
    for path, module in policy.named_modules():
        found[path, "another kind of layer at {}"] = type(module).__qualname__
        found[path, "a parametrization or a new tensor in {}"] = [*module._parameters, *module._buffers]
        found[path, "a hook on {}"] = list(map(len, hooks(module)))
        found[path, "the training mode of {}"] = module.training
        for name, value in vars(module).items():
            if callable(value):
                code = getattr(value, "__code__", True)
                found[path, f"the replaced method or function {name} of {{}}"] = code
    return found


def differences(one: dict[tuple[str, str], Any], other: dict[tuple[str, str], Any]) -> list[str]:
    """Describes how two results of `structure` differ. Nothing inside a replaced layer is listed."""
    keys = [key for key in one | other if one.get(key) != other.get(key)]
    replaced = [path for path, words in keys if words.startswith("another")]
    return [
        words.format(f"the policy's {path}" if path else "the policy")
        for path, words in keys
        if not any(path.startswith(f"{outer}.") for outer in replaced)
        and (path not in replaced or words.startswith("another"))
    ] + ["a global module hook"] * any(global_hooks())


def unlike(what: str, causes: list[str]) -> ConfigError:
    """The error for a copy that acts differently. `what` is the message's first clause."""
    lacks = "; ".join(causes[:4]) or "something outside its weights and attributes, or a draw with no seed"
    return CopyError(
        f"{what}, so it is not the policy that trained. It lacks a change made after the constructor: "
        f"{lacks}. Make that in the constructor of the network or policy, with what changes in a buffer or a "
        "plain attribute. The training so far is in a checkpoint."
    )
