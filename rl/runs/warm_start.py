"""`init_from`: a new run that starts from another's networks and normalisers."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rl.accel.optimizer import Optimizer
from rl.config.agents import agents_spec
from rl.config.nodes import Config
from rl.core.agent import Agent
from rl.core.errors import ConfigError
from rl.core.roles import seen_fields
from rl.core.spec import ROLES, EnvSpec, compare_spaces
from rl.runs.checkpoints import Checkpoints
from rl.runs.warm_start_keys import set_by_this_command
from rl.state.attributes import apply
from rl.system.authorship import is_shipped

log = logging.getLogger(__name__)


def warm_start(agent: Agent, spec: EnvSpec, config: Config) -> None:
    """Copies the stored run's weights and normalisers into `agent`.

    Optimisers, counters and exploration start fresh. So do values that a changed key or another env sets.
    """
    folder = Path(str(config["init_from"])).expanduser()
    saved = Checkpoints(folder).load("final", ("blueprint", "agent", "run"))
    _refuse_other_roles(spec, config, saved["blueprint"])
    fresh = tuple(_fresh(agent))

    def inherited(state: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {n: v for n, v in state.items() if torch.is_tensor(v) and not f"{n}.".startswith(fresh)}

    # `keep_vars` gives the parameters themselves, whose data an optimiser moves when it binds them.
    ours, theirs = inherited(agent.state_dict(keep_vars=True)), inherited(saved["agent"])
    for name in ours | theirs:
        here, there = (list(each[name].shape) if name in each else "missing" for each in (ours, theirs))
        if here != there:
            raise ConfigError(
                f"init_from={folder} does not fit: the tensor {name} is {there} there and {here} here. "
                "Use that run's agent and net, as its config.yaml has them, on an env with the same spaces."
            )
    compare_spaces(EnvSpec.from_json(saved["blueprint"]["spec"]), spec, f"With init_from={folder}, the env")
    kept = set_by_this_command(config, spec, saved["blueprint"])
    with torch.no_grad():
        for name in ours.keys() - kept:
            ours[name].copy_(theirs[name])
    # A user's network may compute with its plain attributes. An agent's attributes are settings, and stay.
    modules = dict(agent.named_modules())
    networks = {path for path, module in modules.items() if path and not is_shipped(type(module).__module__)}
    networks -= {path for path, module in modules.items() if isinstance(module, Agent)}
    attributes = {
        path: {name: state for name, state in states.items() if f"{path}.{name}" not in kept}
        for path, states in saved["run"]["attributes"].items()
        if path in networks
    }
    for name in apply(agent, attributes):
        raise ConfigError(f"init_from={folder} does not fit: this agent cannot take its {name}.")
    for optimizer in (module for module in modules.values() if isinstance(module, Optimizer)):
        optimizer.unbind()  # A callback's `on_start` may still replace a layer.
    log.info("Starting from the networks of %s at its env step %d.", folder, saved["blueprint"]["env_steps"])


def _refuse_other_roles(spec: EnvSpec, config: Config, blueprint: dict[str, Any]) -> None:
    """Other entries of the same size would fit the weights, and mean something else."""
    keys = {role: blueprint["agent"][role] for role in ROLES if role in blueprint["agent"]}
    others = {key: value for key, value in config["agent"].items() if key not in ROLES}
    then = agents_spec(EnvSpec.from_json(blueprint["spec"]), config | {"agent": others | keys})
    now = agents_spec(spec, config)
    if then.observation_fields.keys() != now.observation_fields.keys():
        return  # `compare_spaces` says what differs.
    for role in ROLES:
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
