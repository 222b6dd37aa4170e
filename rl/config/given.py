"""The objects that `rl.fit` is given, and the names that stand for them in a config."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl.config.keys import essentials
from rl.config.nodes import Config
from rl.core.errors import ConfigError

Given = dict[str, Any]  # By their nodes' keys, such as "net" and "callbacks.Curriculum".
Fingerprints = dict[str, str]  # By path, such as "env/gravity".

_last_start: dict[Path, tuple[Fingerprints, Fingerprints]] = {}  # By run folder: before it, and after.


def name_of(value: Any) -> str:
    """A name that imports it if there is one, and otherwise a description in angle brackets."""
    if isinstance(value, functools.partial):
        arguments = [*map(_shown, value.args), *(f"{key}={_shown(v)}" for key, v in value.keywords.items())]
        return f"<{name_of(value.func).strip('<>')}({', '.join(arguments)})>"
    if not hasattr(value, "__qualname__"):
        return f"<an instance of {name_of(type(value)).strip('<>')}>"
    name = f"{value.__module__}.{value.__qualname__}"
    importable = (
        value.__module__ != "__main__"
        and getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
    )
    return name if importable else f"<{name}>"


def _shown(value: Any) -> str:
    plain = isinstance(value, (type(None), int, float, str, list, tuple, dict)) and " at 0x" not in repr(
        value
    )
    return repr(value) if plain else name_of(value)


def with_objects(config: Config, given: Given) -> Config:
    """A copy in which each given object is its node's `_target_`."""
    config = config | {"callbacks": dict(config.get("callbacks", {}))}
    for key, value in given.items():
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        if (saved := holder.get(name, {}).get("_target_")) != name_of(value):
            raise ConfigError(
                f"The run has {saved or 'nothing'} as its {key}, not {name_of(value)}. Give the same."
            )
        holder[name] = holder[name] | {"_target_": (lambda own=value: own) if section else value}
    return config


@contextlib.contextmanager
def fingerprinted(given: Given, config: Config, folder: Path, resuming: bool) -> Iterator[Fingerprints]:
    """Around a start of a run: what it rests on that neither its config nor its modules' hashes show."""
    found = _fingerprints(given, config, folder)
    if resuming and folder in _last_start:
        # What the run itself did to an object, such as a callback's count, is no change by the user.
        before, after = _last_start[folder]
        merged = {k: (before if found.get(k) == after.get(k) else found).get(k) for k in before | found}
        found = {key: text for key, text in merged.items() if text is not None}
    try:
        yield found if resuming else found | _source(config)
    finally:
        if given:
            _last_start[folder] = found, _fingerprints(given, config, folder)


def _fingerprints(given: Given, config: Config, folder: Path) -> Fingerprints:
    named = {}  # By the config, in the script or notebook.
    for key, text in essentials(config).items():
        name, node = str(text).strip("<>"), key.removesuffix("._target_")
        if name.startswith("__main__.") and hasattr(sys.modules["__main__"], name[9:]):
            named[node] = getattr(sys.modules["__main__"], name[9:])
    spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(str(config["env"].get("id")))
    if spec and getattr(spec.entry_point, "__module__", str(spec.entry_point)).startswith("__main__"):
        named["env.id"] = spec.id
    if not named | given:
        return {}
    from rl.config.fingerprints import fingerprint  # It imports NumPy.

    each = (fingerprint(key, own, config["seed"], folder) for key, own in (named | given).items())
    return {path: text for own in each for path, text in own.items()}


def _source(config: Config) -> Fingerprints:
    """`init_from`'s weights: its folder may hold others by the time of the next run."""
    if not config.get("init_from"):
        return {}
    try:
        summary = json.loads(Path(str(config["init_from"]), "summary.json").expanduser().read_bytes())
    except (OSError, ValueError):
        summary = {}
    if weights := summary.get("weights_sha256"):
        return {"init_from/weights": f"#{weights[:10]}"}
    saved = Path(str(config["init_from"]), "checkpoints").expanduser().glob("step-*")
    return {"init_from/weights": max((path.stem for path in saved), default="")}


def changed_objects(starts: Iterable[dict[str, Any]]) -> str:
    """The paths that differ among these entries of provenance.json, as text; empty if none do.

    An object counts only for the starts that were given it: a command may resume what `rl.fit` began.
    """
    records, changed = [start.get("given", {}) for start in starts], []
    for path in sorted({path for record in records for path in record}):
        root = path.partition("/")[0] + "/"
        if len({record.get(path) for record in records if root in record}) > 1:
            changed.append(path.rstrip("/"))
    return ", ".join(changed[:5]) + (f" and {len(changed) - 5} more" if len(changed) > 5 else "")
