"""Finding the parameters and objects that an agent holds."""

from typing import Any

from torch import nn


def learnable(agent: nn.Module) -> dict[str, nn.Parameter]:
    """The agent's parameters by name. Frozen ones are included, and those of target networks are not."""
    targets = (module for module in agent.modules() if getattr(module, "is_target", False))
    followers = {id(parameter) for target in targets for parameter in target.parameters()}
    return {name: parameter for name, parameter in agent.named_parameters() if id(parameter) not in followers}


def members(agent: nn.Module, kinds: Any) -> dict[str, Any]:
    """The instances of `kinds` in the attributes of an agent and its modules, also in a list or dict."""
    found = {}
    for path, module in agent.named_modules():
        for name, value in vars(module).items():
            inner = enumerate(value) if isinstance(value, (list, tuple)) else [("", value)]
            for key, item in value.items() if isinstance(value, dict) else inner:
                if isinstance(item, kinds):
                    found[f"{path}.{name}.{key}".replace("._modules.", ".").strip(".")] = item
    return found
