"""`rl.fit`: a run in the caller's process. Logging, threads and random streams are restored after it."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import open_dict, read_write

import rl.train
from rl.config.agent_files import parents_choice
from rl.config.composing import initialized, search_path
from rl.config.errors import explaining
from rl.config.given import Given, name_of
from rl.config.keys import key_of
from rl.config.nodes import SAVED_RUN, add_import_paths, located
from rl.config.overrides import as_meant, own_folders, quoted, separated
from rl.core.callback import Callback
from rl.core.errors import ConfigError
from rl.runs.loading import open_policy, remember
from rl.runs.saved_policy import SavedPolicy
from rl.state.random_streams import global_streams_kept
from rl.system.signals import Interrupted
from rl.training.opening import open_run

_one_at_a_time = threading.RLock()  # Two runs at once would share the process's random streams.


class Result(NamedTuple):
    folder: Path
    summary: dict[str, Any]
    policy: SavedPolicy


def fitted(
    words: Sequence[str],
    objects: dict[str, Any],
    callbacks: Sequence[Callback],
    folder: str | os.PathLike[str] | None,
) -> Result:
    given = _checked(words, objects, callbacks)
    overrides, flags = separated(words)
    folders, config_dir = own_folders(flags), Path(rl.train.__file__).with_name("conf")
    _refuse_ignored(overrides, flags, given, folder)
    if folder is not None:
        overrides.append(f"hydra.run.dir={quoted(os.fspath(Path(folder).expanduser()))}")
    continued = any(key_of(override) in SAVED_RUN for override in overrides)
    overrides += search_path(folders)

    with _one_at_a_time, _process_kept(), explaining(overrides, config_dir, folders), initialized(config_dir):
        if not continued:
            add_import_paths(map(str, [*folders, Path.cwd()]))
            overrides[:] = _for_objects(overrides, given)
        elif "fork" in map(key_of, overrides):  # A fork may bring new callbacks.
            overrides += _names_of(given)
        overrides[:] = as_meant(overrides, multirun=False)
        composed: Any = hydra.compose("config", overrides, return_hydra_config=True)
        if str(composed.hydra.mode).endswith("MULTIRUN"):
            raise ConfigError("rl.fit makes one run, and this config is a sweep. Call it in a loop.")
        if not continued:
            _drop_default_keys(composed, overrides, given)
        _enter_job(composed)
        try:
            with open_run(composed, given) as run:
                summary = rl.train.train(run)
        except Interrupted as stop:
            raise (KeyboardInterrupt() if stop.code == 128 + signal.SIGINT else stop) from None
        remember(run.files.path, given)
        return Result(run.files.path, summary, open_policy(run.files.path, "final", {}))


def _enter_job(composed: Any) -> None:
    """Does what `hydra.main` does before it calls its function."""
    HydraConfig.instance().set_config(composed)  # The folder's name may interpolate Hydra's config.
    with read_write(composed.hydra.runtime):
        composed.hydra.runtime.output_dir = os.path.abspath(composed.hydra.run.dir)
    HydraConfig.instance().set_config(composed)
    with open_dict(composed):
        del composed["hydra"]


def _checked(words: Sequence[str], objects: dict[str, Any], callbacks: Sequence[Callback]) -> Given:
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise ConfigError(f'rl.fit takes each override as text, such as "seed=1", not {wrong[0]!r}.')
    given = {key: value for key, value in objects.items() if value is not None}
    for key, value in given.items():
        if not callable(value) or isinstance(value, torch.nn.Module):
            choice = (
                f'"env=gym", "env.id={value}"' if key == "env" and "-v" in str(value) else f'"{key}={value}"'
            )
            fix = f"Write it as {choice}." if isinstance(value, str) else "It is built more than once."
            raise ConfigError(
                f"rl.fit's {key} must be a class or function, not this {type(value).__name__}. {fix}"
            )
    for callback in [callbacks] if isinstance(callbacks, (Callback, type)) else callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"rl.fit's callbacks must be instances of rl.Callback, not {callback!r}.")
        key = f"callbacks.{type(callback).__name__}"
        given[f"{key}_{len(given)}" if key in given else key] = callback
    return given


def _refuse_ignored(overrides: list[str], flags: list[str], given: Given, folder: object) -> None:
    for flag in flags:
        if flag.startswith("-") and flag != "-cd" and flag.partition("=")[0] != "--config-dir":
            raise ConfigError(f"rl.fit makes one run, and takes no {flag}. For a sweep, call it in a loop.")
    twice = {f"{key}._target_": f"{key.partition('.')[0]}=" for key in given}
    twice |= {"hydra.run.dir": "folder="} if folder is not None else {}
    twice |= {"hydra.searchpath": "--config-dir"} if flags else {}
    for key in map(key_of, overrides):
        if key in twice:
            raise ConfigError(f"rl.fit was given both {key} and {twice[key]}. Leave one of them out.")
        if key.startswith(("hydra.", "hydra/")) and key not in ("hydra.run.dir", "hydra.searchpath"):
            raise ConfigError(
                f"rl.fit makes one run in this process, where {key} would do nothing. Leave it out; for a "
                "sweep, call it in a loop."
            )


def _for_objects(overrides: list[str], given: Given) -> list[str]:
    """Adds overrides that put the given objects' names in the config, and lets their keys be new ones."""
    keys, first = {key_of(override): override.partition("=")[2] for override in overrides}, []
    if "env" in given and "env" not in keys:  # A given env gets presets only if `env=NAME` is there too.
        first.append("env=gym")
    if "agent" not in keys and (target := given.get("agent") or keys.get("agent._target_", "").strip("'\"")):
        choice = parents_choice(located(target, "agent"), overrides)
        first += [f"agent={choice}"] if choice else []
    typed = [f"++{o}" if o.partition(".")[0] in given and "." in key_of(o) else o for o in overrides]
    return [*first, *typed, *_names_of(given)]


def _names_of(given: Given) -> list[str]:
    return [f"++{key}._target_={quoted(name_of(value))}" for key, value in given.items()]


def _drop_default_keys(composed: Any, overrides: list[str], given: Given) -> None:
    """Removes the default file's keys from a given env, and from a given agent that has no agent file.

    Only the keys that were typed, or that the experiment sets, remain.
    """
    keys = [key_of(override) for override in overrides]
    for group in (g for g in ("env", "agent") if g in given and (g == "env" or g not in keys)):
        asked = {key.split(".")[1] for key in keys if key.startswith(f"{group}.")}
        if "experiment" in keys:
            ConfigStore.instance().store("_empty", {}, group)
            chosen = [o for o in overrides if key_of(o) in ("experiment", "hydra.searchpath")]
            asked |= {*hydra.compose("config", [*chosen, f"{group}=_empty"])[group]}
        with open_dict(composed):
            for key in {*composed[group]} - asked:
                del composed[group][key]


@contextlib.contextmanager
def _process_kept() -> Iterator[None]:
    logger, threads, config = logging.getLogger("rl"), torch.get_num_threads(), HydraConfig.instance().cfg
    logging_before = logger.handlers, logger.propagate, logger.level
    try:
        with global_streams_kept(), torch.enable_grad():
            yield
    finally:
        logger.handlers, logger.propagate, level = logging_before
        logger.setLevel(level)
        torch.set_num_threads(threads)
        HydraConfig.instance().cfg = config
