"""Building the agent that a config describes, with its networks and optimisers."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from rl.accel.optimizer import Optimizer
from rl.accel.ownership import refuse_drift, refuse_unowned
from rl.agents.off_policy import ReplayAgent
from rl.agents.resets import resettable
from rl.agents.separate import separate_agents
from rl.buffers.mixed import MixedBuffer
from rl.buffers.prioritized import LossAdjustedBuffer
from rl.config.allocations import Allocations
from rl.config.nodes import Config, agent_node, inherited_parameters, keys_of, recipe
from rl.core import checks
from rl.core.agent import Agent, Buffer, close_to_others
from rl.core.changes import note_buffer
from rl.core.errors import ConfigError
from rl.core.layout import Layout
from rl.core.roles import with_agents_roles
from rl.core.seeding import Role, derived_seed
from rl.core.spec import ROLES, EnvSpec
from rl.core.team import Team
from rl.nets.factory import NetFactory
from rl.nets.layers import batch_norms
from rl.nets.preprocessor import Image, NoImages, Preprocessor
from rl.nets.target import refuse_stale_targets
from rl.state.random_streams import seed_global_streams
from rl.system.authorship import is_shipped

_NO_KEYS = ("self", "spec", "net", "critic_net", "memory_net")
_FOR_OTHER_IMAGES = "Its critic sees other images than its actor, so give it that parameter, and pass it up."


def build_agent(
    make: Callable[..., Any], config: Config, spec: EnvSpec, device: torch.device, seed: int
) -> Agent:
    """Seeds the global random streams and builds the agent. `make` is its class with its keys bound."""
    node = agent_node(config)
    kind: Any = recipe(node, "agent").target
    bound, kind = getattr(kind, "keywords", {}), getattr(kind, "func", kind)  # Of a partial.
    shared = "share_parameters" in node or checks.flag(
        "agent.share_parameters", config["agent"].get("share_parameters", True)
    )
    if spec.team:
        _check_team(spec.team, kind, shared)
    spec = agents_spec(spec, config)
    make = partial(resettable, make, **(nets := networks(config, kind, spec)), **_memory_net(config, kind))
    seed_global_streams(derived_seed(seed, Role.LEARNER))
    with (
        keys_of("agent"),
        Allocations(config, device),
        contextlib.nullcontext() if device.type == "cpu" else device,
    ):
        agent = make(spec=spec) if shared or not spec.team else separate_agents(make, spec)
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"agent._target_ must name a subclass of rl.core.agent.Agent, not {type(agent).__name__}."
        )
    for name, tensor in (*agent.named_parameters(), *agent.named_buffers()):
        if tensor.dtype == torch.bfloat16:
            raise ConfigError(
                f"The agent's {name} is bfloat16, which no checkpoint holds. "
                "Keep it float32, and use torch.autocast."
            )
    if getattr(agent, "needs", None) and agent.needs.window and batch_norms(agent):
        raise ConfigError(
            f"{kind.__name__} learns from windows of rows here, whose masked rows would enter the statistics "
            "of the network's batch normalisation. Use layer normalisation."
        )
    _refuse_misplaced_images(agent, spec, nets)
    refuse_stale_targets(agent)
    usual, own = constructor_keys(kind)
    # The collector and the buffer copy these keys, so a subclass's attribute cannot replace them.
    replays = hasattr(agent, "needs") and not agent.needs.on_policy
    own -= {"rollout_steps", *(("batch_size", "n_step", "gamma") if replays else ())}
    agent.declare_keys(usual | bound | {k: v for k, v in config["agent"].items() if k[0] != "_"}, own)
    if config.get("optimizer"):
        _choose_optimizer(agent, config["optimizer"])
    return agent


def agents_spec(spec: EnvSpec, config: Config) -> EnvSpec:
    """The env's spec, with the roles that the config gives its agent."""
    kind: Any = recipe(node := agent_node(config), "agent").target
    keys = constructor_keys(getattr(kind, "func", kind))[0] | getattr(kind, "keywords", {}) | node
    return with_agents_roles(spec, *map(keys.get, ROLES))


def constructor_keys(kind: Any) -> tuple[dict[str, Any], set[str]]:
    """The keys of an agent's class with their defaults, and the names of the keys that users' classes add."""
    usual: dict[str, Any] = {}
    shipped: set[str] = set()
    for base in getattr(kind, "__mro__", [kind]):
        function = vars(base).get("__init__") if isinstance(base, type) else base
        if function is None or base in (Agent, ReplayAgent, nn.Module, object):
            continue
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in _NO_KEYS and parameter.kind not in (
                parameter.VAR_KEYWORD,
                parameter.VAR_POSITIONAL,
            ):
                usual.setdefault(name, parameter.default)
                if (
                    isinstance(base, type)
                    and is_shipped(base.__module__)
                    and parameter.default is parameter.empty
                ):
                    del usual[name]  # Not a key: a subclass supplies it, as Rainbow does `head`.
                elif isinstance(base, type) and is_shipped(base.__module__):
                    shipped.add(name)
    return usual, usual.keys() - shipped


def connect(agent: Agent, buffer: Buffer, spec: EnvSpec) -> None:
    """Links the agent to its buffer, which from now on accepts only the run's rounds."""
    for learner in (module for module in agent.modules() if isinstance(module, Agent)):
        note_buffer(learner, buffer)
    close_to_others(buffer)
    if isinstance(buffer.data if isinstance(buffer, MixedBuffer) else buffer, LossAdjustedBuffer):
        if not isinstance(agent, ReplayAgent) or agent.needs.window or spec.team:
            raise ConfigError(
                "buffer=lap needs a ReplayAgent whose priorities are single transitions' TD errors, so it "
                "serves no team and no memory. Use buffer=per."
            )
        agent.use_lap()


class AgentCheck:
    """A callable that raises if the agent has a stale target, an unowned parameter, or ranks that differ."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def __call__(self) -> None:
        refuse_stale_targets(self._agent)
        refuse_unowned(self._agent)
        refuse_drift(self._agent)


def networks(config: Config, kind: Any, spec: EnvSpec) -> dict[str, NetFactory]:
    known, nets = inherited_parameters(kind), {}
    images, critics = _images(spec, "critic_keys" in constructor_keys(kind)[0])
    critic = config.get("critic_net") or {}
    if images != critics and "_target_" not in critic:  # One kind of network serves both.
        images, critics = images or NoImages(), critics or NoImages()
    if "net" in known and "net" not in config["agent"]:
        nets["net"] = NetFactory(recipe(config["net"], "net"), images)
    if critic or (images != critics and "net" in nets and nets["net"].takes_images):
        if "critic_net" not in known:
            fix = "Leave that out, and set its network with net." if critic else _FOR_OTHER_IMAGES
            raise ConfigError(f"{kind.__name__} takes no critic_net. {fix}")
        node = critic if "_target_" in critic else config["net"] | critic
        nets["critic_net"] = NetFactory(recipe(node, "critic_net"), critics, "critic_net")
    return nets


def _memory_net(config: Config, kind: Any) -> dict[str, Any]:
    """The agent's argument for the `memory_net` group. The default, a GRU, needs none."""
    if not (node := config.get("memory_net")):
        return {}
    if "_target_" not in node:
        raise ConfigError(
            f"A GRU has no memory_net.{next(iter(node))}. Add memory_net=transformer, or yours."
        )
    if "memory_net" not in inherited_parameters(kind):
        raise ConfigError(
            f"{kind.__name__} takes no memory_net. Leave that out, or give the class that parameter."
        )
    if "size" in node:
        raise ConfigError("memory_net.size is the agent's to give. The size is agent.memory.")
    return {"memory_net": recipe(node, "memory_net")}


def _images(spec: EnvSpec, has_roles: bool) -> tuple[Sequence[Image], Sequence[Image]]:
    """The actor's images and the critic's. Grids stand in only if neither sees an image."""
    actor, critic = Preprocessor(spec, False), Preprocessor(spec, False, critic=has_roles)
    return (actor.images, critic.images) if actor.images or critic.images else (actor.grids, critic.grids)


def _refuse_misplaced_images(agent: Agent, spec: EnvSpec, nets: dict[str, NetFactory]) -> None:
    """The networks were told where their images lie before the constructor could choose other roles."""
    seen = {module.entries for module in agent.modules() if isinstance(module, Preprocessor)}
    if seen - {spec.actor_keys, spec.critic_keys, None} and any(net.takes_images for net in nets.values()):
        raise ConfigError(
            f"{type(agent).__name__} chooses its roles inside its constructor, too late for a network that "
            "reads images. Make them the defaults of its parameters actor_keys and critic_keys."
        )


def _choose_optimizer(agent: Agent, node: Config) -> None:
    if given := {"lr", "params"} & node.keys():
        raise ConfigError(f"optimizer.{given.pop()} is the agent's to give. The rate is agent.learning_rate.")
    kind: Any = None
    keys = node
    if "_target_" in node:
        call = recipe(node, "optimizer")
        kind, keys = call.target, call.arguments
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise ConfigError(
                f"optimizer._target_ must name a torch.optim.Optimizer, not {node['_target_']}."
            )
    optimizers = [module for module in agent.modules() if isinstance(module, Optimizer)]
    if not optimizers:
        raise ConfigError(
            f"{type(agent).__name__} builds no rl.accel.optimizer.Optimizer, so the optimizer group would "
            "change nothing. Leave it out."
        )
    for optimizer in optimizers:
        optimizer.choose(kind, {key: tuple(v) if isinstance(v, list) else v for key, v in keys.items()})


def _check_team(team: Team, kind: Any, shared: bool) -> None:
    if not getattr(kind, "trains_teams", True):
        raise ConfigError(
            f"The env has a team of {len(team.agents)}, and {kind.__name__} cannot train teams: its updates "
            "take no account of agents that leave or join. Use agent=mappo, dqn, qmix or maddpg."
        )
    if nested := [space for space in team.action_spaces if Layout(space).nested]:
        raise ConfigError(
            f"A team's agents cannot have Dict or Tuple actions, such as {nested[0]}. Flatten them."
        )
    if team.mixed and shared:
        kinds = ", ".join(dict.fromkeys(map(str, team.action_spaces)))
        raise ConfigError(
            f"Shared parameters or a common critic cannot serve the team's mixed kinds of action "
            f"({kinds}). Use agent=ippo or agent=mappo with agent.share_parameters=false."
        )
