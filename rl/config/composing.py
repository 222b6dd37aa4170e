"""Composing a config outside `hydra.main`, and keeping a preset's network values from other networks."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf, open_dict

from rl.config.files import read_with_care
from rl.config.keys import key_of
from rl.config.nodes import CHOICES, PRESET_GROUPS, located, unwrapped
from rl.config.overrides import quoted
from rl.core.errors import ConfigError, suggestion

log = logging.getLogger(__name__)

_SHIPPED_NET_KEYS = {"_target_", "hidden", "activation", "convolutions"}

read_with_care()  # On import, so that it also holds in the processes that a launcher starts.


@contextlib.contextmanager
def initialized(config_dir: Path) -> Iterator[None]:
    """Hydra on Manyfold's configs, even inside another Hydra application."""
    before = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(config_dir), job_name="train", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = before


def search_path(folders: Sequence[Path]) -> list[str]:
    """The override that does what `--config-dir` does."""
    paths = ",".join(quoted(f"file://{folder}") for folder in folders)
    return [f"hydra.searchpath=[{paths}]"] if folders else []


def missing_presets(overrides: Sequence[str]) -> list[str]:
    """The overrides that name a preset which has no file. Presets are optional, so Hydra skips those."""
    loader = GlobalHydra.instance().config_loader()
    paths = [override for override in overrides if key_of(override) == "hydra.searchpath"][:1]
    missing = []
    for override in (o for o in overrides if key_of(o) in PRESET_GROUPS and not o.startswith("~")):
        group, name = key_of(override), override.partition("=")[2].strip("'\"")
        if name not in ("none", "null"):
            folder, _, file = f"{group}/{name}".removesuffix(".yaml").rpartition("/")
            if file not in loader.get_group_options(folder, config_name="config", overrides=paths):
                missing.append(override)
    return missing


def settle_networks(config: Any, choices: Any, overrides: Sequence[str], given: Any = None) -> None:
    """Give `config.net` only what is meant for the network that was chosen. `given` is `rl.fit`'s network.

    A preset is tuned for the network that its env and agent get by default.
    """
    if (name := choices.get("critic_net", "same")) != "same" and "_target_" not in config.critic_net:
        options = GlobalHydra.instance().config_loader().get_group_options("net")
        raise ConfigError(
            f"There is no critic_net={name}. It chooses among net's files. {suggestion(name, options)}"
        )
    keys = [key_of(override) for override in overrides]
    choosing = {"net", "net._target_", "critic_net", "critic_net._target_", "experiment", "sweep"}
    if not choosing & {*keys} or {"resume", "repeat"} & {*keys}:
        return
    hydras = config.hydra.overrides.hydra if "hydra" in config else ()
    paths = [override for override in (*overrides, *hydras) if key_of(override) == "hydra.searchpath"][:1]
    usual: Any = hydra.compose(
        "config", [*paths, *(f"{g}={choices[g]}" for g in ("env", "agent", "vec"))], True
    )
    same = (usual.hydra.runtime.choices.net, usual.net.get("_target_")) == (
        choices["net"],
        config.net.get("_target_"),
    )
    if not same or "_target_" in config.critic_net:
        _settle_critic(
            config.critic_net, usual.critic_net, {} if name == "same" else _file(name, paths), keys
        )
    if same or usual.net.keys() - _SHIPPED_NET_KEYS - _file_keys(usual.hydra.runtime.choices.net, paths):
        return  # The second is a user's preset for a network that each command chooses.

    chosen = [override for override in overrides if key_of(override) in CHOICES]
    bare: Any = OmegaConf.to_container(
        hydra.compose("config", [*paths, *chosen, "tuned=none", "tuned_vec=none"]).net
    )
    now: Any = OmegaConf.to_container(config.net)
    typed = {key.split(".")[1] for key in keys if key.startswith("net.")}
    net = {key: now[key] if key in typed else bare[key] for key in now if key in typed or key in bare}
    if net != now:
        log.info(
            "The preset's net values are left out, as they were tuned for net=%s.",
            usual.hydra.runtime.choices.net,
        )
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
    """A partial's keywords go before the files' values. Only an override changes them."""
    typed = {".".join(key_of(override).split(".")[:2]) for override in overrides}
    bound = target.keywords if isinstance(target, functools.partial) else {}
    with open_dict(node):
        for key in (key for key in bound if key in node and f"{group}.{key}" not in typed):
            if bound[key] is None or type(bound[key]) in (bool, int, float):
                node[key] = bound[key]
            else:
                del node[key]


def _settle_critic(node: Any, suggested: Any, file: dict[str, Any], typed: list[str]) -> None:
    """What an agent's file or a preset sets of the critic is meant for the usual network."""
    with open_dict(node):
        for key in suggested if "_target_" not in suggested else ():
            if f"critic_net.{key}" not in typed and node.get(key) == suggested[key]:
                node.update({key: file[key]}) if key in file else node.pop(key)


def _file(name: str, paths: list[str]) -> dict[str, Any]:
    config = hydra.compose("config", [*paths, f"net={name}", "tuned=none", "tuned_vec=none"])
    return dict(OmegaConf.to_container(config.net))  # type: ignore[arg-type]


def _file_keys(name: str, paths: list[str]) -> set[str]:
    return set() if name in ("mlp", "mlp_wide", "cnn", "cnn_small") else set(_file(name, paths))


def _wanted(target: Any, keys: set[str]) -> set[str]:
    """Which keys of another network's file a network gets: those it needs, or all if it is of their kind."""
    parameters = inspect.signature(target).parameters
    if (
        any(base.__module__.startswith("rl.nets") for base in getattr(unwrapped(target), "__mro__", ()))
        or "output_gain" in parameters
    ):
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return keys if takes_any else keys & parameters.keys()
    return {key for key in keys & parameters.keys() if parameters[key].default is inspect.Parameter.empty}
