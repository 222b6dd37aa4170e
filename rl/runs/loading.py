"""Opening a saved policy.

Manyfold's own agents read no file in their constructors, so their policies are built from the run's config.
A run with a user's code also has the policy's structure, which needs no constructor.
"""

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rl.config.agents import build_agent
from rl.config.given import Given
from rl.config.nodes import (
    Config,
    add_import_paths,
    agent_node,
    inherited_parameters,
    located,
    recipe,
    unwrapped,
)
from rl.core.agent import Policy
from rl.core.errors import ConfigError, ManyfoldError
from rl.core.spec import EnvSpec
from rl.runs.checkpoints import Checkpoints
from rl.runs.saved_policy import SavedPolicy
from rl.runs.structure import built
from rl.state.attributes import PROBE, load_weights
from rl.state.random_streams import global_streams_kept
from rl.system.authorship import is_installed, is_shipped
from rl.system.recipe import Recipe

_NODES = ("agent", "net", "critic_net", "memory_net")
_fitted: dict[Path, Given] = {}  # What `rl.fit` was given in this process, by run folder.


def remember(folder: Path, given: Given) -> None:
    """Lets this process load the run's policy later, even if its classes cannot be imported."""
    _fitted[folder.resolve()] = {key: given[key] for key in _NODES if key in given}


def open_policy(run_dir: str | os.PathLike[str], which: str | int, given: Given) -> SavedPolicy:
    folder = Path(run_dir).expanduser().resolve()
    saved = Checkpoints(folder).load(which, ("blueprint", "policy"))
    blueprint = saved["blueprint"]
    # Code that came with a downloaded run folder is never imported.
    paths = [Path(path) for path in blueprint["import_paths"]]
    add_import_paths(str(p) for p in paths if p.is_absolute() and not p.resolve().is_relative_to(folder))
    spec, weights = EnvSpec.from_json(blueprint["spec"]), saved["policy"]
    # A name in angle brackets, such as a lambda's, cannot be imported.
    fitted = _fitted.get(folder, {}).items()
    code = {key: each for key, each in fitted if blueprint[key]["_target_"][:1] == "<"} | given
    if "net" in given:
        _refuse_idle_net(blueprint, code)

    def from_structure() -> Any:
        return built(blueprint["structure"], map(unwrapped, code.values()))

    def from_config() -> Any:
        config, make = _constructor(blueprint, code)
        return build_agent(make, config, spec, torch.device("cpu"), blueprint["seed"]).policy

    ways = [from_structure, from_config] if blueprint["structure"] else [from_config]
    errors = {}
    # Only a probe can show that the policy needs nothing else of its constructor, such as a global variable.
    for way in ways if PROBE in weights else ways[::-1]:
        try:
            with global_streams_kept():
                policy = _with_weights(way(), weights)
            return SavedPolicy(
                policy, spec, blueprint["env_steps"], blueprint["wrappers"], weights.get(PROBE)
            )
        except Exception as error:  # The user's code may raise anything.
            errors[way] = error
    failure, first = errors[from_config], errors.get(from_structure)
    if first is None or str(first) == str(failure):
        raise failure
    cause = str(failure) if isinstance(failure, ManyfoldError) else f"The agent raised {failure!r}."
    raise ConfigError(f"{cause} Nor can the policy be built without its constructor: {first}") from failure


def _constructor(blueprint: Config, code: Given) -> tuple[Config, Recipe]:
    """The agent's config with `code` in place of its names, and the call that builds the agent."""
    config = {key: blueprint[key] for key in _NODES}
    for key, node in config.items():
        if target := code.get(key):
            config[key], node = (
                node | {"_target_": target},
                {k: v for k, v in node.items() if k != "_target_"},
            )
        _refuse_other_calls(node, key, is_net=key != "agent")
    return config, recipe(agent_node(config), "agent")


def _refuse_idle_net(blueprint: Config, code: Given) -> None:
    config, make = _constructor(blueprint, code)
    if "net" in config["agent"] or "net" not in inherited_parameters(unwrapped(make.target)):
        raise ConfigError("This run's agent builds its own networks, and takes no net. Leave that out.")


def _with_weights(policy: Policy, weights: dict[str, Any]) -> Policy:
    try:
        load_weights(policy.requires_grad_(False).eval(), weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"The saved weights do not fit the policy as its code is now. {cause}") from None
    return policy


def _refuse_other_calls(node: Any, key: str, is_net: bool = False) -> None:
    """A checkpoint may name torch modules, functions that make a network, and activations. Nothing else."""
    if isinstance(node, dict) and "_target_" in node:
        target = located(node["_target_"], f"The run's {key}")
        builds_a_net = is_net and "_args_" not in node and _is_a_nets_function(target)
        activation = node.get("_partial_") and getattr(nn.functional, target.__name__, None) is target
        if not (builds_a_net or activation or (isinstance(target, type) and issubclass(target, nn.Module))):
            raise ConfigError(
                f"The checkpoint names {node['_target_']}, which is no subclass of torch.nn.Module, nor a "
                "network's function. If you trust it, give it as rl.load_policy(run_dir, net=...)."
            )
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _refuse_other_calls(item, key)


def _is_a_nets_function(target: Any) -> bool:
    """Whether it is a user's function, or an installed one that takes `inputs` and `outputs` first."""
    if not inspect.isfunction(target) or is_shipped(target.__module__):
        return False
    file = target.__code__.co_filename
    is_users = os.path.isfile(file) and not is_installed(file)
    return is_users or list(inspect.signature(target).parameters)[:2] == ["inputs", "outputs"]
