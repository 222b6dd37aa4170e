"""Bad input ends in one message, and not in a traceback."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.nodes import GROUPS, unknown_key
from rl.core.errors import ManyfoldError, missing_extra, suggestion
from rl.system.messages import show_messages


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    show_messages()
    try:
        yield
    except ManyfoldError as error:
        sys.exit(f"Error: {error}")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{mark.name}, line {mark.line + 1}," if mark else "A config file"
        sys.exit(f"Error: {where} is not valid YAML: {getattr(error, 'problem', error)}.")
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        sys.exit(f"Error: {key}{str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit(130)


def explained(error: HydraException, config_dir: Path, own_folders: list[Path]) -> str:
    """Hydra's error, with the fix."""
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
    if match := re.match(r"Could not override '([^']+)'", text):
        with contextlib.suppress(HydraException):
            return unknown_key(match[1], _composed_groups(config_dir, own_folders))
    lines = text.partition("\nSee https")[0].partition("\nConfig search path")[0].strip()
    override = getattr(error, "override", None)
    return f"Cannot read the override {override}: {lines}" if override else lines


def _composed_groups(config_dir: Path, own_folders: list[Path]) -> dict[str, Any]:
    """The config that the command line's group choices give, without its other overrides."""
    overrides = [w.partition(",")[0] for w in sys.argv[1:] if w.partition("=")[0] in (*GROUPS, "experiment")]
    overrides += [f"hydra.searchpath=['file://{folder}']" for folder in own_folders[-1:]]
    with hydra.initialize_config_dir(str(config_dir), version_base="1.3"):
        config: Any = OmegaConf.to_container(hydra.compose("config", overrides))
    return dict(config)
