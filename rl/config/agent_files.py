"""Finding the agent file with the settings for a class: the class's own file, or its nearest parent's."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from omegaconf import OmegaConf

from rl.config import files
from rl.config.keys import key_of
from rl.config.nodes import located, unwrapped
from rl.core.errors import ConfigError

Files = dict[type, list[str]]  # Classes, each with the files whose `_target_` names it.


def parents_choice(kind: Any, overrides: Sequence[str]) -> str | None:
    """The agent file for this class: the one that the overrides or their experiment choose, or its parent's.

    None if no file names the class or any of its bases.
    """
    if typed := [o.partition("=")[2] for o in overrides if key_of(o) == "agent"]:
        return typed[-1]
    usual = _composed(overrides).hydra.runtime
    if not (parents := _nearest(kind, usual.config_sources)):
        return None
    if {"experiment", "sweep"} & {*map(key_of, overrides)}:
        chosen = _composed(overrides, "experiment", "sweep").hydra.runtime.choices.agent
        if chosen != usual.choices.agent:
            return str(chosen)
    if len(names := [name for own in parents.values() for name in own]) > 1:
        raise ConfigError(
            f"{unwrapped(kind).__name__} could take its settings from {_choices(parents)}. Add one of these."
        )
    return names[0]


def refuse_others_settings(target: Any, runtime: Any, overrides: Sequence[str]) -> None:
    """A variant of one shipped agent must not train with the file of another. `runtime` is Hydra's."""
    layered = runtime.choices.get("experiment") or runtime.choices.get("sweep")
    if target is None or not (layered or "agent._target_" in map(key_of, overrides)):
        return
    kind = located(target, "agent")
    shipped, choice = [s for s in runtime.config_sources if s.provider == "main"], runtime.choices.agent
    parents = _nearest(kind, shipped)
    if not parents or any(choice in names for names in parents.values()):
        return
    if any(Path(source.path, "agent", f"{choice}.yaml").exists() for source in shipped):
        theirs: Any = located(_composed([*overrides, f"agent={choice}"], "agent").agent["_target_"], "agent")
        if not issubclass(theirs, tuple(parents)):  # A copy of vdn.py is a DQN, and takes agent=vdn.
            raise ConfigError(
                f"{unwrapped(kind).__name__} is a kind of {next(iter(parents)).__name__}, but agent={choice} "
                f"has the settings and presets of {theirs.__name__}. Choose {_choices(parents)}."
            )


def _choices(parents: Files) -> str:
    return " or ".join(f"agent={name}" for names in parents.values() for name in names)


def _composed(overrides: Sequence[str], *groups: str) -> Any:
    """The config composed with only these groups' choices. Of a sweep's values, the first is used."""
    chosen = {key_of(o): o.partition(",")[0] for o in overrides if key_of(o) in groups}
    paths = [override for override in overrides if key_of(override) == "hydra.searchpath"]
    return hydra.compose("config", [*paths, *chosen.values()], return_hydra_config=True)


def _nearest(kind: Any, sources: Sequence[Any]) -> Files:
    """The most derived classes, among `kind` and its bases, that an agent file names."""
    kind, found = unwrapped(kind), Files()
    for source in (source for source in sources if source.schema == "file"):
        own = Files()
        for path in sorted(Path(source.path, "agent").glob("*.yaml")):
            plain: Any = OmegaConf.to_container(files.load_choice(path)[0])
            module, _, name = str((plain.get("agent") or plain).get("_target_")).rpartition(".")
            named: Any = getattr(sys.modules.get(module), name, None)
            # A variant that is named, and not chosen by its own file, keeps its parent's presets.
            if named in getattr(kind, "__mro__", ()) and not (named is kind and found):
                own.setdefault(named, []).append(path.stem)
        found = own | found
    return {
        base: names
        for base, names in found.items()
        if not any(other is not base and issubclass(other, base) for other in found)
    }
