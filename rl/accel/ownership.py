"""Which optimiser trains which of an agent's parameters: the checks, and the note at a run's start."""

import logging
import re

import torch
from torch import nn

from rl.accel.members import learnable, members
from rl.accel.optimizer import Optimizer, given_parameters, optimizers
from rl.core.errors import ConfigError
from rl.system import distributed, ranks

log = logging.getLogger(__name__)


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
                "agent's constructor, or freeze it with requires_grad_(False). To reset a layer, call "
                "rl.agents.resets.reset."
            )


def adopted(agent: nn.Module) -> list[str]:
    """The largest modules and the lone parameters that an optimiser trains without being built with them."""
    late = {id(p) for optimizer in members(agent, Optimizer).values() for p in optimizer.newcomers()}
    found = []

    def visit(module: nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in late:
                late.remove(id(parameter))
                found.append(prefix + name)
        for name, child in module.named_children():
            trainable = {id(parameter) for parameter in child.parameters() if parameter.requires_grad}
            if trainable and trainable <= late:
                late.difference_update(trainable)
                found.append(prefix + name)
            else:
                visit(child, f"{prefix}{name}.")

    visit(agent, "")
    return found


def list_adopted(agent: nn.Module) -> None:
    """A module that is meant to stay fixed, such as a teacher, would otherwise be trained unnoticed."""
    if names := adopted(agent):
        first = re.sub(r"\.(\d+)", r"[\1]", names[0])
        log.info(
            "The agent's optimisers also train your %s, with each loss that reaches it. To freeze one, call "
            "self.%s.requires_grad_(False) in the constructor.",
            ", ".join(names),
            first,
        )


def refuse_drift(agent: nn.Module) -> None:
    """Raises on every rank if their weights differ, which the mean gradient would never mend."""
    owners = members(agent, Optimizer).values() if ranks.count() > 1 else ()
    trained = {id(parameter) for optimizer in owners for parameter in optimizer.trained()}
    named = {name: p.detach().double() for name, p in agent.named_parameters() if id(p) in trained}
    if not named:
        return
    sums = torch.stack([torch.stack([p.sum(), p.abs().sum()]) for p in named.values()])
    # The tolerance is for machines that round differently.
    differ = (sums - distributed.broadcast(sums)).abs().amax(1) > 1e-4 * sums[:, 1]
    if places := distributed.all_reduce_sum(differ.double()).nonzero().flatten().tolist():
        raise ConfigError(
            f"The agent's {list(named)[places[0]]} differs between the ranks, which draw different random "
            "numbers. Reset it with rl.agents.resets.reset, or call that with keep=1 after your own change."
        )
