"""Building the agent and the buffer that a config describes."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl.agents.separate import SeparateAgents
from rl.config.nodes import Config, parameters, recipe
from rl.core import checks
from rl.core.agent import Agent, Buffer
from rl.core.errors import ConfigError
from rl.core.seeding import Role, derived_seed
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.nets.preprocessor import Image, Preprocessor
from rl.system import ranks
from rl.system.recipe import Recipe

_CPU = torch.device("cpu")


def make_agent(config: Config, spec: EnvSpec, device: torch.device, seed: int) -> Agent:
    """Seeds torch's global streams, from which the agent draws from then on."""
    node = dict(config["agent"])
    kind: Any = recipe({k: v for k, v in node.items() if k == "_target_"}, "agent").target
    known = parameters(kind) or ()
    shared = "share_parameters" in known or checks.flag(
        "agent.share_parameters", node.pop("share_parameters", True)
    )
    if spec.team:
        _check_team(spec.team, kind, shared)
    make: Callable[..., Any] = recipe(node, "agent")
    if "net" in known and "net" not in node:
        make = partial(
            make, net=partial(_net, recipe(config["net"], "net"), Preprocessor(spec, False).images)
        )
    torch.manual_seed(derived_seed(seed, Role.LEARNER))
    with contextlib.nullcontext() if device == _CPU else device:
        agent = make(spec=spec) if shared or not spec.team else SeparateAgents(make, spec)
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"agent._target_ must name a subclass of rl.core.agent.Agent, not {type(agent).__name__}."
        )
    return agent


def _check_team(team: Team, kind: Any, shared: bool) -> None:
    if not getattr(kind, "trains_teams", True):
        raise ConfigError(
            f"The env has a team of {len(team.agents)}, and {kind.__name__} cannot train teams: its updates "
            "take no account of agents that leave or join. Use agent=ippo or agent=mappo."
        )
    if team.mixed and shared:
        kinds = ", ".join(dict.fromkeys(map(str, team.action_spaces)))
        raise ConfigError(
            f"Shared parameters cannot serve the team's mixed kinds of action ({kinds}). "
            "Use agent=ippo or agent=mappo with agent.share_parameters=false."
        )


def _net(make: Recipe, observed: list[Image], *sizes: int, **options: Any) -> Any:
    """A network that asks for it is told where the observation's images lie among its inputs."""
    images = options.pop("images", observed)
    if "images" in (parameters(make.target) or ()):
        options["images"] = images
    return make(*sizes, **options)


def make_buffer(config: Config, spec: EnvSpec, agent: Agent, device: torch.device, seed: int) -> Buffer:
    own_seed = derived_seed(seed, Role.BUFFER, ranks.rank())
    return recipe(config["buffer"], "buffer")(spec=spec, needs=agent.needs, device=device, seed=own_seed)
