"""Resetting parts of an agent in mid-run, with their optimiser state and their targets."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl.accel.members import members
from rl.accel.optimizer import Optimizer, given_parameters
from rl.core import checks
from rl.core.agent import Agent
from rl.core.errors import ConfigError
from rl.nets.layers import batch_norms
from rl.nets.target import Target
from rl.state.random_streams import global_streams_kept, seed_global_streams
from rl.system import distributed

# Kept apart from the agents, whose attributes checkpoints would save.
_constructors: weakref.WeakKeyDictionary[nn.Module, Callable[[], Agent]] = weakref.WeakKeyDictionary()


def resettable(make: Callable[..., Any], **arguments: Any) -> Any:
    """Builds an agent, and keeps the means to build it again."""
    if isinstance(agent := make(**arguments), Agent):
        _constructors[agent] = partial(make, **arguments)
    return agent


@torch.no_grad()
def reset(agent: Agent, *parts: nn.Module | nn.Parameter, keep: float = 0.0) -> None:
    """Gives the trainable parameters of `parts` new values, drawn as the agent's constructor draws them.

        parameter = keep parameter + (1 - keep) new

    Their optimisers forget them, their batch normalisation's statistics start again, and their targets
    become copies of them. Frozen parameters and the normalisers of observations and rewards stay. Under
    `torchrun`, every rank must make the call, and all get rank 0's values.
    """
    keep, chosen = checks.number("reset's keep", keep, 0, 1), _chosen(agent, parts)
    seed = int(torch.randint(2**31, (), device="cpu"))
    with global_streams_kept(), torch.enable_grad(), next(iter(chosen.values())).device:
        seed_global_streams(seed)
        twins = [(learner, _constructors[learner]()) for learner in _learners(agent, chosen)]
    new = {key: value for learner, twin in twins for key, value in _counterparts(learner, twin).items()}
    for name, tensor in _tensors(agent).items():
        twin = new.get(id(tensor))
        if (
            id(tensor) in chosen
            and keep < 1
            and (twin is None or twin is tensor or twin.shape != tensor.shape)
        ):
            raise ConfigError(f"reset cannot draw the agent's {name}, which its constructor does not make.")

    for key, tensor in chosen.items():
        if keep < 1:
            tensor.copy_(new[key].lerp(tensor, keep) if keep and tensor.is_floating_point() else new[key])
        tensor.copy_(distributed.broadcast(tensor))
    for pair in twins:
        _forget(*pair, chosen, new)
    _copy_to_targets(agent, chosen)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _counterparts(learner: nn.Module, twin: nn.Module) -> dict[int, Tensor]:
    """The twin's tensor for the id of each of the learner's."""
    theirs = _tensors(twin)
    return {id(tensor): theirs[name] for name, tensor in _tensors(learner).items() if name in theirs}


def _chosen(agent: nn.Module, parts: tuple[Any, ...]) -> dict[int, Tensor]:
    """The tensors to reset, by their ids."""
    if not isinstance(agent, Agent) or not parts:
        raise ConfigError("reset takes the agent, and then its parts: reset(agent, agent.critics).")
    own, found = set(map(id, agent.parameters())), []
    for part in parts:
        is_module, kind = isinstance(part, nn.Module), type(part).__name__
        parameters = list(part.parameters()) if is_module else [part]
        if not own.issuperset(map(id, parameters)):
            raise ConfigError(f"reset takes the agent's own modules and parameters, and this {kind} is none.")
        if not (trainable := [parameter for parameter in parameters if parameter.requires_grad]):
            raise ConfigError(
                f"reset was given a {kind} with no trainable parameter. For a target, reset its source."
            )
        found += trainable
        for layer in batch_norms(part) if is_module else ():
            if all(parameter.requires_grad for parameter in layer.parameters()):
                found += layer.buffers()
    return {id(tensor): tensor for tensor in found}


def _learners(agent: nn.Module, chosen: dict[int, Tensor]) -> list[nn.Module]:
    """The agent, or if each of a team has a learner, those that hold a chosen tensor."""
    if not (built := [module for module in agent.modules() if module in _constructors]):
        raise ConfigError("reset needs an agent that a run has built, and cannot serve in its constructor.")
    return [learner for learner in built if not chosen.keys().isdisjoint(map(id, learner.parameters()))]


def _forget(learner: nn.Module, twin: nn.Module, chosen: dict[int, Tensor], new: dict[int, Tensor]) -> None:
    for optimizer in members(learner, Optimizer).values():
        optimizer.forget(chosen.keys())
    unused = members(twin, torch.optim.Optimizer)
    for name, plain in members(learner, torch.optim.Optimizer).items():
        for parameter in (p for p in given_parameters(plain) if id(p) in chosen):
            plain.state[parameter] = unused[name].state[new.get(id(parameter))] if name in unused else {}


def _copy_to_targets(agent: nn.Module, changed: dict[int, Tensor]) -> None:
    """A target may follow another target, as in TD7."""
    targets = [module for module in agent.modules() if isinstance(module, Target) and module.follows_resets]
    pairs = [pair for target in targets for pair in target.pairs()]
    while changed:
        changed = {id(own): own.copy_(source) for own, source in pairs if id(source) in changed}
