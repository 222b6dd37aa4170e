"""Dropping the values in config files that do not suit the chosen network, env or `rl.fit` argument."""

import functools
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf, open_dict

from rl.config.given import Given
from rl.config.keys import key_of
from rl.config.nodes import CHOICES, SAVED_RUN, Config, located, unwrapped
from rl.core.errors import ConfigError, suggestion

log = logging.getLogger(__name__)

_SHIPPED_NET_KEYS = {"_target_", "hidden", "activation", "convolutions", "output_gain"}


def settle_networks(config: Any, choices: Any, overrides: Sequence[str], given: Any = None) -> None:
    """Removes from `config.net` and `config.critic_net` the values that were meant for another network.

    A preset is tuned for the usual network: the one that its env and agent get by default. `given` is the
    network that `rl.fit` was given.
    """
    if (name := choices.get("critic_net", "same")) != "same" and "_target_" not in config.critic_net:
        options = GlobalHydra.instance().config_loader().get_group_options("net")
        raise ConfigError(
            f"There is no critic_net={name}. It chooses among net's files. {suggestion(name, options)}"
        )
    keys = [key_of(override) for override in overrides]
    choosing = {"net", "net._target_", "critic_net", "critic_net._target_", "experiment", "sweep"}
    if not choosing & {*keys} or {*SAVED_RUN} & {*keys}:
        return
    hydras = config.hydra.overrides.hydra if "hydra" in config else ()
    paths = [override for override in (*overrides, *hydras) if key_of(override) == "hydra.searchpath"][:1]
    groups = [*paths, *(f"{group}={choices[group]}" for group in ("env", "agent", "vec"))]
    usual: Any = hydra.compose("config", groups, True)
    usual_name = usual.hydra.runtime.choices.net
    same = usual_name == choices["net"] and usual.net.get("_target_") == config.net.get("_target_")
    if not same or "_target_" in config.critic_net:
        presets = [each for each in overrides if key_of(each) in ("tuned", "tuned_vec")]
        suggested = (hydra.compose("config", [*groups, *presets]) if presets else usual).critic_net
        _settle_critic(config.critic_net, suggested, {} if name == "same" else _file(name, paths), keys)
    if same:
        return
    if (extra := usual.net.keys() - _SHIPPED_NET_KEYS) and extra - _file(usual_name, paths).keys():
        return  # The preset sets keys that the usual network lacks, so it is meant for another network.

    # Take the presets' values out of `net`, and keep the typed ones.
    chosen = [override for override in overrides if key_of(override) in CHOICES]
    bare: Any = OmegaConf.to_container(
        hydra.compose("config", [*paths, *chosen, "tuned=none", "tuned_vec=none"]).net
    )
    now: Any = OmegaConf.to_container(config.net)
    typed = {key.split(".")[1] for key in keys if key.startswith("net.")}
    net = {key: now[key] if key in typed else bare[key] for key in now if key in typed or key in bare}
    if net != now:
        log.info("The preset's net values are left out, as they were tuned for net=%s.", usual_name)
    # If `net._target_` differs from the chosen file's, pass on only the keys that suit that class.
    if (file := _file(choices["net"], paths)).get("_target_") != net.get("_target_"):
        target = given or located(config.net.get("_target_"), "net")
        inherited = {
            key for key in file if key not in typed and key != "_target_" and net.get(key) == file[key]
        }
        net = {key: value for key, value in net.items() if key not in inherited - _wanted(target, inherited)}
        if "net" in keys and inherited and not inherited & net.keys():
            raise ConfigError(
                f"net={choices['net']} would change nothing, since the network is {net['_target_']}, which "
                "gets none of that file's keys. Leave one of them out."
            )
    with open_dict(config):
        config.net = net


def keep_bound_keys(node: Any, group: str, target: Any, overrides: Sequence[str]) -> None:
    """The keywords of a `functools.partial` replace the files' values. An override replaces both."""
    typed = {".".join(key_of(override).split(".")[:2]) for override in overrides}
    bound = target.keywords if isinstance(target, functools.partial) else {}
    with open_dict(node):
        for key in (key for key in bound if key in node and f"{group}.{key}" not in typed):
            if bound[key] is None or type(bound[key]) in (bool, int, float):
                node[key] = bound[key]
            else:
                del node[key]


def with_stagger_settled(config: Config, overrides: Sequence[str], given: Given) -> Config:
    """Turns `vec.stagger` off for a `TorchSimulator`, which counts its episodes' steps itself,
    unless it has a `stagger` method.

    An override that asks for staggering is refused.
    """
    if config["vec"].get("stagger") is not True:
        return config
    from rl.envs.batched import TorchSimulator, makes  # Only here, since torch is slow to import.

    node = config["env"].get("batched") or config["env"]
    if not isinstance(node, dict) or "_target_" not in node:
        return config
    target = located(given.get("env", node["_target_"]) if node is config["env"] else node["_target_"], "env")
    if not (simulator := makes(target, TorchSimulator)) or hasattr(simulator, "stagger"):
        return config
    if "vec.stagger" in map(key_of, overrides):
        raise ConfigError(
            f"vec.stagger cannot cut the episodes of {simulator.__name__}, since a TorchSimulator keeps its "
            "own clocks. Leave it out, or give the class a stagger() that starts those clocks at random."
        )
    return config | {"vec": config["vec"] | {"stagger": False}}


def _settle_critic(node: Any, suggested: Any, file: dict[str, Any], typed: list[str]) -> None:
    """Removes the critic's values that an agent's file or a preset chose for the usual network."""
    with open_dict(node):
        for key in suggested if "_target_" not in suggested else ():
            if f"critic_net.{key}" not in typed and node.get(key) == suggested[key]:
                node.update({key: file[key]}) if key in file else node.pop(key)


def _file(name: str, paths: list[str]) -> dict[str, Any]:
    """The `net` node that `net=NAME` gives without any preset."""
    config = hydra.compose("config", [*paths, f"net={name}", "tuned=none", "tuned_vec=none"])
    return dict(OmegaConf.to_container(config.net))  # type: ignore[arg-type]


def _wanted(target: Any, keys: set[str]) -> set[str]:
    """Which `keys` of another network's file `target` gets.

    A network that is built like the shipped ones gets every key that it accepts. Any other network gets only
    the keys that it has no default for.
    """
    parameters = inspect.signature(target).parameters
    if (
        any(base.__module__.startswith("rl.nets") for base in getattr(unwrapped(target), "__mro__", ()))
        or "output_gain" in parameters
    ):
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return keys if takes_any else keys & parameters.keys()
    return {key for key in keys & parameters.keys() if parameters[key].default is inspect.Parameter.empty}
