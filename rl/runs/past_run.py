"""Reading a run folder's config back: to resume, repeat or fork the run, or score its policy."""

import copy
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rl.config import files
from rl.config.keys import MOVABLE, NUMERICS, essentials, is_free, key_of
from rl.config.nodes import (
    CHOICES,
    NAMED_SECTIONS,
    OPEN_SECTIONS,
    SAVED_RUN,
    Config,
    add_import_paths,
    unknown_key,
)
from rl.config.overrides import unescaped
from rl.config.secrets import scrubbed_config
from rl.core.errors import ConfigError
from rl.runs.migrations import differing_keys, migrate_config, migrate_provenance

_ABSENT = object()
_GROWING = (*OPEN_SECTIONS, *NAMED_SECTIONS, "schedules")  # The sections that take new keys.
# Matches interpolations that give another value at each start.
_BY_START = re.compile(r"\$\{\s*(now:|hydra:(job|runtime\.output_dir|run\.|sweep\.))")


class PastRun:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        try:
            self.record: dict[str, Any] = json.loads((self.path / "provenance.json").read_bytes())
            self._config: Any = files.load(self.path / "config.yaml")[0]
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{path} is not a run folder: {error}. Give the folder that holds a run's "
                "config.yaml and provenance.json."
            ) from None
        migrate_provenance(self.record)
        migrate_config(self._config, self.record)

    def enter(self, config_dirs: Sequence[str] = ()) -> None:
        """Make relative paths and the user's modules mean what they meant when the run began.

        This command's `config_dirs` are searched first, since the run's code may have moved there.
        """
        known = self.record["import_paths"]
        known[:0] = [folder for folder in config_dirs if folder not in known]
        if Path(self.record["working_directory"]).is_dir():
            os.chdir(self.record["working_directory"])
        add_import_paths(self.record["import_paths"])

    def config(self) -> Config:
        return resolved(self._config)

    def saved(self) -> Config:
        """The config with its interpolations unresolved, so that a credential is only a reference."""
        return dict(OmegaConf.to_container(self._config))  # type: ignore[arg-type]

    def templates(self) -> dict[str, str]:
        """The unresolved text of values that are meant to differ between runs, such as `${seed}`."""
        return dict(self.record["templates"])

    def overrides(self) -> list[str]:
        """Each key's last override, over all the run's starts and those of a run that it repeats."""
        given = [
            *self.record.get("inherited", []),
            *(o for start in self.record["starts"] for o in start["overrides"]),
        ]
        last: dict[str, str] = {}
        for override in map(unescaped, given):
            key = key_of(override)
            before = last.get(
                key, override
            )  # Keep the first start's prefix: a resume writes `++` for any key.
            last[key] = before[: before.index(key)] + override.lstrip("+~")
        return [override for key, override in last.items() if key not in SAVED_RUN]

    def differences(self, config: Config) -> list[str]:
        """The keys in which `config` describes another experiment."""
        keys = differing_keys(essentials(self.saved()), essentials(scrubbed_config(config)))
        return [key for key in keys if not _BY_START.search(str(self.templates().get(key)))]

    def may_change(self, override: str) -> bool:
        """Whether the override changes no result, or gives a credential that was not saved."""
        return is_free(override) or _saved(self._config, key_of(override)) == "???"

    def overridden(
        self, composed: DictConfig, overrides: list[str], resuming: bool, forking: bool = False
    ) -> Config:
        """The saved config with the command line's values, which are read from `composed`."""
        anew = not (resuming or forking)
        growing = ("env.kwargs", "eval.envs", *_GROWING, *(("env", "agent", "buffer") if forking else ()))
        # A general key that is missing from the file takes its default.
        general = {k: v for k, v in composed.items_ex(resolve=False) if k not in (*CHOICES, *NAMED_SECTIONS)}
        general |= {section: {} for section in _GROWING}
        general["eval"] = OmegaConf.masked_copy(
            composed.eval, [key for key in composed.eval if key != "envs"]
        )
        config: Any = OmegaConf.merge(general, self._config)
        for key, template in self.templates().items():
            if anew or (forking and key in hydra_keys(self.record)):  # A fork must not write to this folder.
                OmegaConf.update(config, key, template, merge=False)
        for override in overrides:
            key, text = key_of(override), override.partition("=")[2]
            if key in SAVED_RUN:
                continue
            if key in CHOICES and key != "logger":
                self._refuse_change(key, self.record["choices"].get(key), text)
                continue
            if override.startswith("~"):
                raise ConfigError(f"{override} cannot remove a key from a saved run. Leave it out.")
            value, saved = OmegaConf.select(composed, key), _saved(config, key)
            if saved is _ABSENT and not key.startswith(tuple(f"{section}." for section in growing)):
                raise ConfigError(unknown_key(key, OmegaConf.to_container(config)))  # type: ignore[arg-type]
            if resuming and key == "total_steps":
                if isinstance(value, (int, float)) and value < saved:
                    raise ConfigError(
                        f"total_steps={value:.0f} is below the saved run's {saved:.0f}. It can only grow."
                    )
            elif resuming and saved != "???" and not is_free(key) and key not in NUMERICS + MOVABLE:
                self._refuse_change(key, None if saved is _ABSENT else saved, value)
            OmegaConf.update(config, key, value, merge=False)
        if anew:
            self.record["templates"] = templates(config)
        return resolved(config) | dict.fromkeys(SAVED_RUN)

    def _refuse_change(self, key: str, saved: Any, value: Any) -> None:
        if saved != value:
            raise ConfigError(
                f"{key}={value} contradicts the run in {self.path}, which has {key}={saved}. "
                "Leave it out, or start a new run."
            )


def _saved(config: DictConfig, key: str) -> Any:
    node: Any = OmegaConf.to_container(config)
    for name in key.split("."):
        node = node.get(name, _ABSENT) if isinstance(node, dict) else _ABSENT
    return node


def resolved(config: Any) -> Config:
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise ConfigError(f"{missing[0]} needs a value. Add {missing[0]}=VALUE to the command.")
    plain: Any = OmegaConf.to_container(config, resolve=True)
    return dict(plain)


def templates(config: Any) -> dict[str, str]:
    """The interpolations that depend on the seed, or on a start's time, job or folder, by their keys."""
    written = essentials(dict(OmegaConf.to_container(config)))  # type: ignore[arg-type]
    written = {
        key: text for key, text in written.items() if "${" in str(text) and isinstance(text, (str, list))
    }
    if not written or not isinstance(config.seed, int):
        return {}
    other = copy.deepcopy(config)
    other.seed += 1
    one, two = essentials(resolved(config)), essentials(resolved(other))
    return {k: text for k, text in written.items() if one.get(k) != two.get(k) or _BY_START.search(str(text))}


def hydra_keys(record: dict[str, Any]) -> list[str]:
    """The keys whose values came from `${hydra:...}`, such as paths in the run's folder."""
    return [key for key, template in record["templates"].items() if "${hydra:" in str(template)]
