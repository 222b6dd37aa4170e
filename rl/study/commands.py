"""The overrides with which `python train.py -m` repeats a row of the report."""

import re
import shlex
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

import rl.train
from rl.config.composing import initialized, missing_presets, search_path
from rl.config.keys import essentials, is_free, is_under, key_of
from rl.config.nodes import NAMED_SECTIONS, leaves
from rl.config.overrides import as_meant, quoted
from rl.core.errors import ConfigError
from rl.runs.migrations import with_added_keys
from rl.runs.past_run import resolved
from rl.study.groups import Group, Run

_CONFIG_DIR = Path(rl.train.__file__).with_name("conf")
_MEASURING = (
    "log",
    "eval.every",
    "label",
)  # These keys change no result, but they decide what a report shows.


def command(group: Group) -> str:
    if group.example and group.example.forks:  # No overrides give a fork's past.
        paths = (str(run.path) for run in group.runs or group.members)
        plain = (path if re.fullmatch(r"[\w/.-]+", path, re.ASCII) else quoted(path) for path in paths)
        return shlex.quote(f"repeat={','.join(plain)}")
    seeds = ",".join(map(str, sorted({run.seed for run in group.runs} or group.left_out)))
    words = group.overrides if group.example is None else _overrides(group.example)
    looks_like_a_formula = words and words[0][0] in "+-"  # The CSV would escape a leading + or -.
    return shlex.join([f"seed={seeds}", *words] if looks_like_a_formula else [*words, f"seed={seeds}"])


def _overrides(run: Run) -> list[str]:
    """The run's overrides, plus one for each key that today's config files would set differently."""
    typed = [o for o in run.past.overrides() if not is_free(o) or is_under(key_of(o), _MEASURING)]
    typed = [override for override in typed if key_of(override) not in ("seed", "sweep")]
    folders = run.past.record["import_paths"][:-1]
    flags = [word for folder in folders for word in ("--config-dir", folder)]
    with initialized(_CONFIG_DIR):
        gone = missing_presets([*typed, *search_path(list(map(Path, folders)))])
    typed = [override for override in typed if override not in gone]  # The preset's values are pinned below.
    try:
        keys = [] if run.has_objects else _differences_today(run, typed, folders)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ConfigError) as error:
        if gone or (isinstance(error, MissingConfigException) and not folders):
            return [f"repeat={run.path}"]  # A shipped file that the run named has been deleted since.
        return [*flags, *typed]  # The user's files or environment variables are not on this machine.
    if not keys:
        return [*flags, *typed]
    stored = with_added_keys(essentials(run.config)) | _measuring(run.config) | run.past.templates()
    pinned = [override for override in typed if key_of(override) not in keys]
    pinned += [f"++{key}={_as_override(stored[key])}" if key in stored else f"~{key}" for key in keys]
    try:
        removes_a_node = any(is_under(key, NAMED_SECTIONS) and key not in stored for key in keys)
        if not removes_a_node and not _differences_today(run, pinned, folders):
            return [*flags, *pinned]
    except (HydraException, OmegaConfBaseException, ConfigError):
        pass
    return [f"repeat={run.path}"]


def _differences_today(run: Run, overrides: list[str], folders: list[str]) -> list[str]:
    """The keys in which the config that these overrides give today differs from the run's."""
    words = [*as_meant(overrides, multirun=False), f"seed={run.seed}", *search_path(list(map(Path, folders)))]
    with initialized(_CONFIG_DIR):
        config = resolved(hydra.compose("config", words))
    now, then = _measuring(config), _measuring(run.config)
    return run.past.differences(config) + [key for key in then if now.get(key) != then[key]]


def _measuring(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in leaves(config).items() if is_under(key, _MEASURING)}


def _as_override(value: Any) -> str:
    """`value` in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    return quoted(value) if isinstance(value, str) else "null" if value is None else str(value)
