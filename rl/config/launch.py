"""From the command line to Hydra."""

import functools
import gc
import itertools
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource

from rl.config.errors import explained, plain_errors
from rl.config.nodes import GROUPS
from rl.core.errors import ConfigError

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
            raise ConfigError(explained(error, config_dir, _own_folders())) from None
        except UnicodeDecodeError as error:
            for frame, _ in traceback.walk_tb(error.__traceback__):  # Only Hydra's frame names the file.
                if frame.f_code.co_name == "load_config" and (path := frame.f_locals.get("full_path")):
                    raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            raise


@functools.cache
def freeze_imports() -> None:
    """Hides what exists now from the garbage collector, which would spend 0.4 s on torch at the exit.

    Only once, or a sweep would keep its earlier jobs' garbage.
    """
    gc.freeze()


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
        flag = argument.partition("=")[0]
        if re.fullmatch(r"--[a-z][\w.-]*", flag) and not flag.startswith(_FLAGS):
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
