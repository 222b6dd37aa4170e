"""The command line of train.py: its help, and the arguments that Hydra gets."""

import os
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from omegaconf import OmegaConf

from rl.config.agent_files import parents_choice
from rl.config.composing import initialized, search_path
from rl.config.defaults import settle_networks
from rl.config.errors import explaining, plain_errors
from rl.config.keys import key_of
from rl.config.nodes import CHOICES, SAVED_RUN, add_import_paths, located
from rl.config.overrides import as_meant, own_folders, refuse_other_modes_keys, separated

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
    """Runs a `hydra.main` function on the corrected command line."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and `explaining` rewords them.
    with plain_errors():
        overrides, flags = separated(sys.argv[1:])
        folders = own_folders(flags)
        overrides = as_meant(overrides, multirun=bool({"-m", "--multirun"} & {*flags}))
        if {"-h", "--help"} & {*flags}:  # Hydra's help takes seconds to list the groups.
            print(_help(config_dir, folders))
            flags = [*(flag for flag in flags if flag not in ("-h", "--help")), "--cfg", "job"]
        if {"-m", "--multirun"} & {*flags}:
            refuse_other_modes_keys(overrides, multirun=True)
        with explaining(overrides, config_dir, folders):
            overrides = [*_parents_file(overrides, config_dir, folders), *overrides]
            if {"--cfg", "-c", "--cfg=job", "--cfg=all"} & {*flags} and not {"-m", "--multirun"} & {*flags}:
                overrides += _settled(overrides, config_dir, folders)
            # Hydra reads only the last --config-dir, so the other folders go on its search path.
            sys.argv[1:] = [*overrides, *search_path(folders[:-1]), *flags]
            main()


def _parents_file(overrides: list[str], config_dir: Path, folders: list[Path]) -> list[str]:
    """The `agent=` override that gives the class in `agent._target_` its parent's settings, if needed."""
    values = {key_of(override): override.partition("=")[2] for override in overrides}
    target = values.get("agent._target_", "").strip("'\"")
    if not re.fullmatch(r"[\w.]+", target) or {"agent", *SAVED_RUN} & values.keys():
        return []
    add_import_paths(map(str, [*folders, Path.cwd()]))
    with initialized(config_dir):
        choice = parents_choice(located(target, "agent"), [*overrides, *search_path(folders)])
    return [] if choice in (None, "ppo") else [f"agent={choice}"]


def _settled(overrides: list[str], config_dir: Path, folders: list[Path]) -> list[str]:
    """The extra overrides that make `--cfg` print the `net` that a run would have."""
    if not any(
        override.lstrip("+").startswith(("net", "experiment", "critic_net")) for override in overrides
    ):
        return []
    with initialized(config_dir):
        given = [*overrides, *search_path(folders)]
        config: Any = hydra.compose("config", given, return_hydra_config=True)
        before: Any = OmegaConf.to_container(config.net)
        settle_networks(config, config.hydra.runtime.choices, given)
    after: Any = OmegaConf.to_container(config.net)
    changed = [key for key in before if after.get(key, before) != before[key]]
    return [f"net.{key}={after[key]}" if key in after else f"~net.{key}" for key in changed]


def _help(config_dir: Path, folders: list[Path]) -> str:
    lines = []
    for group in CHOICES:
        source = "net" if group == "critic_net" else group
        files = (path for folder in (config_dir, *folders) for path in (folder / source).rglob("*.yaml"))
        names = sorted({path.as_posix().rpartition(f"/{source}/")[2].removesuffix(".yaml") for path in files})
        lines.append(textwrap.fill(f"{group}: {', '.join(names)}", 100, subsequent_indent="  "))
    return _HELP.format(groups="\n".join(lines))
