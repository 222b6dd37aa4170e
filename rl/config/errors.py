"""Turning bad input into one error message, in place of a traceback."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.composing import initialized, search_path
from rl.config.files import endless_includes
from rl.config.keys import key_of
from rl.config.nodes import CHOICES, GROUPS, lacks_package, unknown_key
from rl.core.errors import ConfigError, ManyfoldError, missing_extra, suggestion
from rl.system.messages import outlive_the_readers, show_messages


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps a command, which then exits with the message of any error that Manyfold has explained."""
    outlive_the_readers()
    show_messages()
    with _failure_noted():
        try:
            yield
        except ManyfoldError as error:
            sys.exit(f"Error: {error}")
        except OmegaConfBaseException as error:
            sys.exit(f"Error: {_one_line(error)}")
        except KeyboardInterrupt:
            sys.exit(130)


@contextlib.contextmanager
def _failure_noted() -> Iterator[None]:
    """Isaac Sim ends the process in an exit handler, with status 0 unless `sys.last_exc` is set."""
    try:
        yield
    except SystemExit as stop:
        if stop.code:
            vars(sys)["last_exc"] = SystemExit(stop.code)
        raise


def _one_line(error: OmegaConfBaseException) -> str:
    key = f"{error.full_key}: " if error.full_key else ""
    return f"{key}{str(error).splitlines()[0]}"


@contextlib.contextmanager
def explaining(overrides: Sequence[str], config_dir: Path, own_folders: list[Path]) -> Iterator[None]:
    """Wraps composing a config, and turns Hydra's errors into a `ConfigError` that names the fix."""
    try:
        yield
    except HydraException as error:
        with initialized(config_dir):
            raise ConfigError(explained(error, [*overrides, *search_path(own_folders)])) from None
    except OmegaConfBaseException as error:
        raise ConfigError(_one_line(error)) from None
    except RecursionError as error:
        raise endless_includes() or error from None


def explained(error: HydraException, overrides: Sequence[str]) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if (inner := group.rpartition("/")[2]) != group and inner in GROUPS:
            return f"{text.splitlines()[0]}. In its defaults, write `- override /{inner}: {name}`."
        if group == "hydra/launcher" and name.startswith(("joblib", "submitit")):
            return str(missing_extra(f"{group}={name}", "sweep"))
        near = f"{suggestion(name, error.options)} " if error.options else ""
        own = f"A file of your own must be FOLDER/{group}/{name}.yaml, with --config-dir FOLDER."
        other = " For any Gymnasium id, use env=gym env.id=ID." if group == "env" else ""
        return f"There is no {group}={name}. {near}{own}{other}"
    if match := re.match(r"In '((\w+)/[^']+)': Could not override '[\w/]+@\2\.", text):
        return lacks_package(f"{match[1]}.yaml")
    if match := re.match(r"Could not override '([^']+)'", text):
        with contextlib.suppress(HydraException):
            return unknown_key(match[1], _composed_groups(overrides))
    lines = text.partition("\nSee https")[0].partition("\nConfig search path")[0].strip()
    override = getattr(error, "override", None)
    if override and override.count("[") > override.count("]"):
        return (
            f"The list in {override} is not closed. Write it with no spaces, or put the override in quotes."
        )
    return f"Cannot read the override {override}: {lines}" if override else lines


def _composed_groups(overrides: Sequence[str]) -> dict[str, Any]:
    """The config that the group choices give, without the other overrides."""
    chosen = [o.partition(",")[0] for o in overrides if key_of(o) in (*CHOICES, "hydra.searchpath")]
    config: Any = OmegaConf.to_container(hydra.compose("config", chosen))
    return dict(config)
