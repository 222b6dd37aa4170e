"""Finding what an agent's constructor does with a key, by building the agent with other values of it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from rl.agents.on_policy import Advantages
from rl.config.agents import build_agent
from rl.config.nodes import Config, agent_node, recipe
from rl.core.agent import Agent, Needs
from rl.core.changes import add_places
from rl.core.errors import ConfigError
from rl.core.spec import EnvSpec
from rl.nets.target import Target
from rl.state.leaves import Leaf, leaves, same
from rl.state.random_streams import global_streams_kept

_MOST_TRIALS = 3
_ODD_SHARE = 0.9371  # No part has this value by chance.


@global_streams_kept()
def trial_agent(config: Config, spec: EnvSpec, seed: int = 0, /, **keys: Any) -> Agent:
    """The config's agent with these keys changed, on the CPU. It leaves the random streams alone."""
    config = config | {"agent": config["agent"] | keys}
    return build_agent(recipe(agent_node(config), "agent"), config, spec, torch.device("cpu"), seed)


def differing(one: dict[str, Leaf], other: dict[str, Leaf]) -> list[str]:
    """The paths that only one of two agents has, or at which their values differ."""
    return [
        path
        for path, leaf in (one | other).items()
        if not _is_bookkeeping(leaf)
        and not (path in one and path in other and same(one[path].value, leaf.value))
    ]


def _is_bookkeeping(leaf: Leaf) -> bool:
    return isinstance(leaf.owner, Target) or (
        isinstance(leaf.owner, Needs) and leaf.key == "updates_per_step"
    )


def copies_of_key(config: Config, spec: EnvSpec, name: str, values: Sequence[float]) -> list[str]:
    """The paths at which the constructor keeps `agent.NAME`, other than those that assigning it reaches.

    Raises if an agent whose key is changed to one of `values` would differ from one that is built with it.
    """
    agent, paths, trials = trial_agent(config, spec), None, 0
    as_built, is_declared = leaves(agent), agent.can_change(name)
    unseeded = set(differing(as_built, leaves(trial_agent(config, spec))))
    for value in values:
        wanted = None
        with contextlib.suppress(ConfigError):  # A key may take values, such as 0, that it cannot start at.
            wanted = leaves(trial_agent(config, spec, **{name: value})) if trials < _MOST_TRIALS else None
        if wanted is None:
            continue
        trials += 1
        if is_declared:
            agent.set_key(name, value, forced=True)
        now = {path: leaf for path, leaf in leaves(agent).items() if path in as_built}
        if paths is None:
            changed = (path for path in differing(now, wanted) if path in now and path in wanted)
            paths = [path for path in changed if _is_copy(now[path], wanted[path], value)]
        for path in paths:
            now[path].set(value)
        now = {path: leaf for path, leaf in leaves(agent).items() if path in as_built}
        for path in (path for path in differing(now, wanted) if path not in unseeded):
            raise ConfigError(
                f"agent.{name} cannot change: the agent's constructor makes {path} from it, which would not "
                f"follow. If it is a number, compute it from self.{name} where it is used."
            )
    if values and not paths and not is_declared:
        raise ConfigError(
            f"agent.{name} cannot change, as the agent does not keep it. Store it as self.{name}, and read "
            "it there."
        )
    return paths or []


def link_advantages(agent: Agent, config: Config, spec: EnvSpec) -> None:
    """Makes `gamma` and `gae_lambda` reach each further `Advantages` that a subclass builds with them."""
    learners = {path: module for path, module in agent.named_modules() if isinstance(module, Agent)}
    usual = [getattr(learner, "advantages", None) for learner in learners.values()]
    further = [
        (learner, part, f"{prefix}.{name}".lstrip("."))
        for prefix, learner in learners.items()
        for name, part in learner.named_modules()
        if isinstance(part, Advantages) and not any(part is own for own in usual)
    ]
    for name in ("gamma", "gae_lambda") if further else ():
        with contextlib.suppress(ConfigError):  # The subclass may not take the key.
            trial = trial_agent(config, spec, **{name: _ODD_SHARE})
            for learner, part, path in further:
                twin: Any = trial.get_submodule(path)
                if getattr(*twin.changeable_keys()[name].places[0]) == _ODD_SHARE:
                    add_places(learner, name, part.changeable_keys()[name].places)


def _is_copy(leaf: Leaf, built: Leaf, value: float) -> bool:
    """The collector and the buffer have copied the `Needs`, so a change there would not reach them."""
    if isinstance(leaf.owner, Needs) or not (leaf.takes_a_number and built.takes_a_number):
        return False
    if isinstance(built.value, torch.Tensor):
        return bool(built.value == torch.tensor(value, dtype=built.value.dtype)) and torch.is_tensor(
            leaf.value
        )
    return not isinstance(built.value, bool) and built.value == value
