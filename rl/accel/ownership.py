"""The check that every trainable parameter of an agent belongs to an optimiser."""

from torch import nn

from rl.accel.members import learnable, members
from rl.accel.optimizer import Optimizer, given_parameters, optimizers
from rl.core.errors import ConfigError


def refuse_unowned(agent: nn.Module) -> None:
    """Binds the agent's optimisers, and raises for a parameter that would silently never train."""
    for name, parameter in agent.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"The agent's {name} is lazy. Call its module once in the agent's constructor.")
    owned: set[int] = set()
    for optimizer in optimizers(agent):
        trained = optimizer.trained() if isinstance(optimizer, Optimizer) else given_parameters(optimizer)
        owned.update(map(id, trained))
    seen = owned.union(map(id, agent.parameters()))
    for name, module in members(agent, nn.Module).items():
        if any(p.requires_grad and id(p) not in seen for p in module.parameters()):
            raise ConfigError(
                f"The agent's {name} is in a plain list or dict, so it would never train. Use nn.ModuleList "
                "or nn.ModuleDict, or freeze it with requires_grad_(False)."
            )
    for name, parameter in learnable(agent).items():
        if parameter.requires_grad and id(parameter) not in owned:
            raise ConfigError(
                f"No optimiser owns the agent's parameter {name}, so it would never train. Make it in the "
                "agent's constructor, or freeze it with requires_grad_(False). Reset a layer in place."
            )
