"""Turning overrides as people type them into Hydra's override grammar."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rl.config.limits import MOST_DEPTH
from rl.config.nodes import CHOICES, GROUPS, OPEN_SECTIONS, PRESET_GROUPS, SAVED_RUN
from rl.core.errors import ConfigError

_OVERRIDE = re.compile(r"([+~]*)([\w.@/]+)=(.*)", re.DOTALL)
_NOT_TEXT = re.compile(r"null|true|false|[+-]?(inf|nan|\.?\d[\d_.]*(e[+-]?\d+)?)", re.IGNORECASE)
_FLAGS = (
    *("--help", "--hydra-help", "--version", "--cfg", "--resolve", "--package", "--run", "--multirun"),
    *("--shell-completion", "--config-", "--experimental-rerun", "--info"),
)
_TAKE_A_VALUE = ("--cfg", "-c", "--package", "-p", "--experimental-rerun", "-cp", "-cn", "-cd")
_TAKE_A_VALUE_TOO = ("--config-path", "--config-name", "--config-dir")
_PATH_KEYS = (*SAVED_RUN, "init_from", "dataset", "hydra.run.dir", "hydra.sweep.dir")

# Maps each override that `as_meant` forced with ++ for a sweep to its typed form, which the sweeper restores.
AS_TYPED: dict[str, str] = {}


def separated(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments into the overrides, and the flags with their values."""
    overrides: list[str] = []
    flags: list[str] = []
    for before, word in itertools.pairwise(["", *arguments]):
        name = word.partition("=")[0]
        if re.fullmatch(r"--[a-z][\w.-]*", name) and not name.startswith(_FLAGS):
            raise ConfigError(
                f"There is no option {name}. Write a setting as {name[2:].replace('-', '_')}=VALUE."
            )
        is_value = before in (*_TAKE_A_VALUE, *_TAKE_A_VALUE_TOO) or (
            before in ("--info", "-i") and word.replace("-", "").isalpha()
        )
        (flags if word.startswith("-") or is_value else overrides).append(word)
    return overrides, flags


def own_folders(flags: Sequence[str]) -> list[Path]:
    """The user's `--config-dir` folders."""
    words = [part for word in flags for part in re.split(r"(?<=^--config-dir)=", word)]
    given = [value for flag, value in itertools.pairwise([*words, ""]) if flag in ("--config-dir", "-cd")]
    for value in (value for value in given if not value or not Path(value).is_dir()):
        raise ConfigError(f"--config-dir needs a folder that exists, not {value!r}.")
    return list(dict.fromkeys(Path(value).resolve() for value in given))


def as_meant(overrides: Sequence[str], multirun: bool) -> list[str]:
    """Quotes text that Hydra's grammar would reject, and adds pluses where a user could not know to."""
    saved_run = any(override.partition("=")[0] in SAVED_RUN for override in overrides)
    sweep = multirun or any(override.startswith(("sweep=", "hydra.mode=MULTIRUN")) for override in overrides)
    AS_TYPED.clear()
    meant = []
    for override in overrides:
        if match := _OVERRIDE.fullmatch(override):
            prefix, key, value = match.groups()
            _refuse_deep(key, value)
            _refuse_nameless_choice(key, value)
            is_path = key in _PATH_KEYS or (key == "agent.teacher" and "/" in value)
            is_text = (is_path and value != "null") or not value.isascii()
            is_text |= key == "label" and not value.isidentifier()
            if is_text and value[:1] not in "'\"[{" and not (multirun and "," in value):
                value = quoted(value)
            section, dot, _ = key.partition(".")
            if prefix != "~" and (
                (saved_run and key not in (*CHOICES, "hydra.searchpath") and not key.startswith("hydra/"))
                or (dot and section in (*OPEN_SECTIONS, "schedules") and not prefix)
            ):
                prefix = "++"
            elif sweep and prefix in ("", "+") and ((dot and section in GROUPS) or key.startswith("_")):
                # Hydra first composes without the swept groups, and would not find their keys.
                AS_TYPED[f"++{key}={value}"], prefix = f"{prefix}{key}={value}", "++"
            override = f"{prefix}{key}={value}"
        meant.append(override)
    return meant


def refuse_other_modes_keys(overrides: Sequence[str], multirun: bool) -> None:
    """Hydra silently ignores a sweep's keys in a single run, and `hydra.run.dir` in a sweep."""
    for override in overrides:
        key = override.lstrip("+~").partition("=")[0].replace("/", ".")
        if multirun and key == "hydra.run.dir":
            raise ConfigError("hydra.run.dir is the folder of one run. A sweep's is hydra.sweep.dir.")
        if not multirun and key.startswith(("hydra.sweep", "hydra.launcher")):
            fix = "Add -m, or " + ("write hydra.run.dir" if key == "hydra.sweep.dir" else "leave it out")
            raise ConfigError(f"{override.partition('=')[0]} is for a sweep, and this is one run. {fix}.")


def _refuse_deep(key: str, value: str) -> None:
    brackets = re.sub(r"'[^']*'|\"[^\"]*\"", "", value)
    depths = itertools.accumulate((sign in "[{(") - (sign in "]})") for sign in brackets)
    if key.count(".") + max(depths, default=0) >= MOST_DEPTH:
        raise ConfigError(
            f"The override {key[:60]} is nested deeper than the limit of {MOST_DEPTH} levels. Flatten it."
        )


def _refuse_nameless_choice(key: str, value: str) -> None:
    """Hydra fails with a bare ValueError if a group's choice reads as null, a flag or a number."""
    if key not in (*CHOICES, *PRESET_GROUPS) and not key.startswith("hydra/"):
        return
    for choice in filter(_NOT_TEXT.fullmatch, value.strip("[]").split(",")):
        off = f"write {key}=none to turn it off" if key in (*PRESET_GROUPS, "logger") else "leave it out"
        raise ConfigError(f"{key} takes the name of a file, not {choice}. Give one, or {off}.")


def quoted(text: str) -> str:
    """`text` as a quoted value in Hydra's override grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + "\\'" * len(m[2]), text) + "'"


def unescaped(override: str) -> str:
    """Removes the backslashes that Hydra's sweepers put into `${seed}` and `module:ID`."""
    override = override if "'" in override or '"' in override else override.replace("\\:", ":")
    return re.sub(r"\$\\\{.*\\\}", lambda match: re.sub(r"\\([{}:,])", r"\1", match[0]), override)


def env_changes(overrides: Sequence[str]) -> dict[str, Any]:
    """Parses `env.KEY=VALUE` overrides, with or without a plus, into a node to merge over `env`."""
    changes: dict[str, Any] = {}
    for text in as_meant(overrides, multirun=False):
        try:
            override = OverridesParser.create().parse_override(text)
        except HydraException:
            raise ConfigError(f"Cannot read the override {text}. Write env.KEY=VALUE.") from None
        section, *path = override.key_or_group.split(".")
        if section != "env" or not path or override.is_delete() or override.is_sweep_override():
            raise ConfigError(
                f"Only a key of env can be changed, to one value, as in env.kwargs.g=12; not {text}."
            )
        node = functools.reduce(lambda outer, name: outer.setdefault(name, {}), path[:-1], changes)
        node[path[-1]] = override.value()
    return changes
