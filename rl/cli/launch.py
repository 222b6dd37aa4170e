"""Starting a command, so that bad input ends in one message and not in a traceback."""

import contextlib
import itertools
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.cli.config import GROUPS, unknown_key
from rl.core.errors import ConfigError, ManyfoldError, missing_extra, suggestion
from rl.core.terminal import show_messages

_OVERRIDE = re.compile(r"([+~]*)([\w.@/]+)=(.*)", re.DOTALL)
_FLAGS = (
    *("--help", "--hydra-help", "--version", "--cfg", "--resolve", "--package", "--run", "--multirun"),
    *("--shell-completion", "--config-", "--experimental-rerun", "--info"),
)
_PATH_KEYS = ("resume", "repeat", "hydra.run.dir", "hydra.sweep.dir")
_HELP = """\
Manyfold trains a reinforcement-learning agent.

  python train.py env=cartpole agent=dqn buffer=per seed=1   one run
  python train.py -m agent=ppo,a2c seed=0,1,2                a sweep
  python train.py --hydra-help                               Hydra's own options

Choose from each group as GROUP=NAME:

{groups}

Override any key of the config as KEY=VALUE:
"""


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


def launch(main: Callable[[], object], config_dir: Path) -> None:
    """Run a `hydra.main` function."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Or Hydra prints the errors that are put better here.
    with plain_errors():
        sys.argv[1:] = _as_meant(sys.argv[1:])
        if {"-h", "--help"} & {*sys.argv}:  # Hydra's own takes seconds to list the groups.
            print(_help(config_dir))
            sys.argv[1:] = [*(word for word in sys.argv[1:] if word not in ("-h", "--help")), "--cfg", "job"]
        try:
            main()
        except HydraException as error:
            raise ConfigError(_explained(error, config_dir)) from None
        except UnicodeDecodeError as error:
            for frame, _ in traceback.walk_tb(error.__traceback__):  # Only Hydra's frame names the file.
                if frame.f_code.co_name == "load_config" and (path := frame.f_locals.get("full_path")):
                    raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            raise


def _help(config_dir: Path) -> str:
    lines = []
    for group in (*GROUPS, "experiment", "sweep"):
        files = (
            path for folder in (config_dir, *_own_folders()) for path in (folder / group).rglob("*.yaml")
        )
        names = sorted({path.as_posix().rpartition(f"/{group}/")[2].removesuffix(".yaml") for path in files})
        lines.append(textwrap.fill(f"{group}: {', '.join(names)}", 100, subsequent_indent="  "))
    return _HELP.format(groups="\n".join(lines))


def _own_folders() -> list[Path]:
    words = [part for word in sys.argv[1:] for part in re.split(r"(?<=^--config-dir)=", word)]
    return [
        Path(words[i + 1]).resolve() for i, word in enumerate(words[:-1]) if word in ("--config-dir", "-cd")
    ]


def _as_meant(arguments: list[str]) -> list[str]:
    """Quote text that Hydra's grammar would reject, and let overrides name a saved run's keys."""
    saved_run = any(argument.startswith(("resume=", "repeat=")) for argument in arguments)
    sweep = "-m" in arguments or "--multirun" in arguments
    meant = []
    for argument in arguments:
        if re.fullmatch(r"--[a-z][\w.-]*", flag := argument.partition("=")[0]) and not flag.startswith(
            _FLAGS
        ):
            raise ConfigError(
                f"There is no option {flag}. Write a setting as {flag[2:].replace('-', '_')}=VALUE."
            )
        if match := _OVERRIDE.fullmatch(argument):
            prefix, key, value = match.groups()
            is_text = (key in _PATH_KEYS and value != "null") or not value.isascii()
            if is_text and value[:1] not in "'\"[{" and not (sweep and "," in value):
                value = quoted(value)
            if saved_run and prefix != "~" and key not in (*GROUPS, "experiment"):
                prefix = "++"
            argument = f"{prefix}{key}={value}"
        meant.append(argument)
    return meant


def quoted(text: str) -> str:
    """As a value in Hydra's override grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + "\\'" * len(m[2]), text) + "'"


def _find_package_lines() -> None:
    """Hydra overlooks `# @package` behind a byte order mark, a `---` or another comment."""
    source: Any = ConfigSource
    header = source._get_header_dict

    def found(text: str) -> Any:
        lines = (line.strip() for line in text.removeprefix("\ufeff").splitlines())
        opening = itertools.takewhile(lambda line: line[:1] in "#" or line == "---", lines)
        return header("\n".join(line for line in opening if re.match(r"#\s*@package", line)))

    source._get_header_dict = staticmethod(found)


_find_package_lines()  # On import, so that it also holds in the processes that a launcher starts.


def _explained(error: HydraException, config_dir: Path) -> str:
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
            return unknown_key(match[1], _composed_groups(config_dir))
    lines = text.partition("\nSee https")[0].partition("\nConfig search path")[0].strip()
    override = getattr(error, "override", None)
    return f"Cannot read the override {override}: {lines}" if override else lines


def _composed_groups(config_dir: Path) -> dict[str, Any]:
    """The config that the command line's group choices give, without its other overrides."""
    overrides = [w.partition(",")[0] for w in sys.argv[1:] if w.partition("=")[0] in (*GROUPS, "experiment")]
    overrides += [f"hydra.searchpath=['file://{folder}']" for folder in _own_folders()[-1:]]
    with hydra.initialize_config_dir(str(config_dir), version_base="1.3"):
        config: Any = OmegaConf.to_container(hydra.compose("config", overrides))
    return dict(config)
