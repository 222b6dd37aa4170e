"""Functions that the user has attached to the agent or the buffer. A checkpoint holds only their names."""

import functools
import sys
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rl.system.authorship import is_shipped

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def hooks(agent: nn.Module, buffer: object) -> list[str]:
    """Describes each torch hook, and each function in an attribute, such as a replaced method."""
    owners = {path or "agent": vars(module) for path, module in agent.named_modules()}
    owners["buffer"] = getattr(buffer, "__dict__", {})
    found = [
        f"the function {_name(value)} as {path}.{name}"
        for path, attributes in owners.items()
        for name, value in attributes.items()
        if isinstance(value, _FUNCTIONS) and not _is_shipped(value)
    ]
    for path, attributes in (*owners.items(), *_other_holders(agent, owners)):
        for name, value in attributes.items():
            if (
                name[:1] == "_"
                and name.endswith("_hooks")
                and "state_dict" not in name
                and isinstance(value, dict)
            ):
                found += [f"the hook {_name(hook)} on {path}" for hook in value.values()]
    return found


def differing_hooks(saved: list[str], now: list[str]) -> list[str]:
    """The differences between two results of `hooks`, worded as reasons why a resume is not exact."""
    gone, new = Counter(saved) - Counter(now), Counter(now) - Counter(saved)
    reasons = [f"{hook} was added in mid-run, and is gone (add it in on_start)" for hook in gone]
    return reasons + [f"{hook} was not there when the run stopped" for hook in new]


def _other_holders(agent: nn.Module, owners: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "every module", vars(nn.modules.module)
    yield "every optimiser", vars(sys.modules[torch.optim.Optimizer.__module__])
    for path, parameter in agent.named_parameters():
        yield path, {name: getattr(parameter, name) for name in _TENSOR_HOOKS}
    for path, attributes in owners.items():
        for name, value in attributes.items():
            if isinstance(value, torch.optim.Optimizer):
                yield f"{path}.{name}", vars(value)


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _is_shipped(function: Any) -> bool:
    return is_shipped(getattr(getattr(function, "func", function), "__module__", None))
