"""`init_from`: a new run that starts from another's networks and normalisers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from rl.accel.optimizer import Optimizer
from rl.config.agents import agents_spec, constructor_keys
from rl.config.keys import key_of
from rl.config.nodes import Config, located, unwrapped
from rl.core.agent import Agent
from rl.core.errors import ConfigError
from rl.core.roles import seen_fields
from rl.core.spec import ROLES, EnvSpec, compare_spaces
from rl.runs.checkpoints import Checkpoints
from rl.runs.warm_start_keys import set_by_this_command
from rl.state.attributes import Attributes, Changes, apply
from rl.system.authorship import is_shipped

log = logging.getLogger(__name__)


def warm_start(agent: Agent, spec: EnvSpec, config: Config, overrides: Sequence[str] = ()) -> Changes:
    """Copies the stored run's weights and normalisers into `agent`. Returns the attributes that it has set.

    Optimisers, counters and exploration start fresh. So do values that a changed key or another env sets.
    From another kind of agent it copies the policy alone, and then calls the agent's `start_from_policy`.
    """
    folder = Path(str(config["init_from"])).expanduser()
    saved = Checkpoints(folder).load("final", ("blueprint", "agent", "run"))
    for name in saved["agent"]:  # A cloned policy's means pass through tanh, and must go on doing so.
        if name.endswith(".squashed") and (head := dict(agent.named_modules()).get(name.rpartition(".")[0])):
            head.squash()
    fresh, as_built = tuple(_fresh(agent)), Attributes(agent)

    def inherited(state: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {n: v for n, v in state.items() if torch.is_tensor(v) and not f"{n}.".startswith(fresh)}

    # `keep_vars` gives the parameters themselves, whose data an optimiser moves when it binds them.
    ours, theirs = inherited(agent.state_dict(keep_vars=True)), inherited(saved["agent"])
    if policy_only := _takes_only_the_policy(agent, ours, theirs):
        ours, theirs = ({n: v for n, v in each.items() if _is_policys(n)} for each in (ours, theirs))
        saved["blueprint"] = _as_this_agent(saved["blueprint"], config, overrides)
    _refuse_other_roles(spec, config, saved["blueprint"], ROLES[:1] if policy_only else ROLES)
    for name in ours | theirs:
        here, there = (list(each[name].shape) if name in each else "missing" for each in (ours, theirs))
        if here != there:
            same = "agent and net" + (", or for a student its net, memory_net and agent.memory" * policy_only)
            raise ConfigError(
                f"init_from={folder} does not fit: the tensor {name} is {there} there and {here} here. "
                f"Use that run's {same}, as its config.yaml has them, on an env with the same spaces."
            )
    compare_spaces(EnvSpec.from_json(saved["blueprint"]["spec"]), spec, f"With init_from={folder}, the env")
    kept = set_by_this_command(config, spec, saved["blueprint"])
    with torch.no_grad():
        for name in ours.keys() - kept:
            ours[name].copy_(theirs[name])
        if (saved["blueprint"]["dataset"] or {}).get("offline") and hasattr(agent.policy, "warming_up"):
            agent.policy.get_buffer("warming_up").fill_(False)  # Its critics never valued random actions.
    # A user's network may compute with its plain attributes. An agent's attributes are settings, and stay.
    modules = dict(agent.named_modules())
    networks = {path for path, module in modules.items() if path and not is_shipped(type(module).__module__)}
    networks -= {path for path, module in modules.items() if isinstance(module, Agent)}
    attributes = {
        path: {name: state for name, state in states.items() if f"{path}.{name}" not in kept}
        for path, states in saved["run"]["attributes"].items()
        if path in networks and (_is_policys(path) or not policy_only)
    }
    for name in apply(agent, attributes):
        raise ConfigError(f"init_from={folder} does not fit: this agent cannot take its {name}.")
    for optimizer in (module for module in modules.values() if isinstance(module, Optimizer)):
        optimizer.unbind()  # A callback's `on_start` may still replace a layer.
    if policy_only and hasattr(agent, "start_from_policy"):
        agent.start_from_policy()  # type: ignore[operator]
    taken = "policy" if policy_only else "networks"
    log.info("Starting from the %s of %s at its env step %d.", taken, folder, saved["blueprint"]["env_steps"])
    return as_built.changes()


def _is_policys(path: str) -> bool:
    return path.partition(".")[0] == "policy"


def _takes_only_the_policy(agent: Agent, ours: Iterable[str], theirs: Iterable[str]) -> bool:
    """Whether the agents share no other part, and this one has no other or can train its own from scratch."""
    own, other = ({name.partition(".")[0] for name in each} - {"policy"} for each in (ours, theirs))
    return own != other and own.isdisjoint(other) and (not own or hasattr(agent, "start_from_policy"))


def _as_this_agent(blueprint: Config, config: Config, overrides: Sequence[str]) -> Config:
    """Drops another agent's keys, except those that this command sets: differing defaults are no change."""
    usual = constructor_keys(unwrapped(located(config["agent"]["_target_"], "agent")))[0]
    typed = {key_of(override).removeprefix("agent.") for override in overrides}
    chosen = {key for key, value in config["agent"].items() if key in typed or value != usual.get(key)}
    keys = {key: value for key, value in blueprint["agent"].items() if key in {*chosen, *ROLES}}
    return blueprint | {"agent": keys, "critic_net": config["critic_net"]}


def _refuse_other_roles(spec: EnvSpec, config: Config, blueprint: Config, roles: Sequence[str]) -> None:
    """Other entries of the same size would fit the weights, and mean something else."""
    keys = {role: blueprint["agent"][role] for role in roles if role in blueprint["agent"]}
    others = {key: value for key, value in config["agent"].items() if key not in ROLES}
    then = agents_spec(EnvSpec.from_json(blueprint["spec"]), config | {"agent": others | keys})
    now = agents_spec(spec, config)
    if then.observation_fields.keys() != now.observation_fields.keys():
        return  # `compare_spaces` says what differs.
    for role in roles:
        before, after = (list(seen_fields(each, getattr(each, role))) for each in (then, now))
        if before != after:
            raise ConfigError(
                f"init_from={config['init_from']} does not fit: its {role.removesuffix('_keys')} saw "
                f"{', '.join(before)}, and this one would see {', '.join(after)}. "
                f"Give that run's agent.{role}."
            )


def _fresh(agent: Agent) -> Iterator[str]:
    """The paths that a warm start leaves alone, each with a dot at its end."""
    for path, module in agent.named_modules(remove_duplicate=False):
        if isinstance(module, Optimizer):
            yield f"{path}."
        yield from (f"{path}.{name}.".lstrip(".") for name in getattr(module, "fresh_on_warm_start", ()))
