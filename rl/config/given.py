"""The objects that `rl.fit` is given: their names in a config, and their fingerprints in a run's record."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl.config.keys import essentials
from rl.config.nodes import Config, leaves, unwrapped
from rl.core.errors import ConfigError
from rl.system.authorship import is_users

Given = dict[str, Any]  # The objects by their config keys, such as "net" and "callbacks.Curriculum".
Fingerprints = dict[str, str]  # A short text for each path, such as "env/gravity".

CODE_SETTINGS = "code/"  # The prefix of the paths that `_code_settings` returns.
_PLAIN_VALUE = re.compile(r"None|True|False|-?(inf|\d[\d.e+-]*)|'.*'")

# The fingerprints before and after this process's last start: for each run folder, and for the user's code.
_last_start: dict[Path | str, tuple[Fingerprints, Fingerprints]] = {}


def name_of(value: Any) -> str:
    """The object's import path, or a description in angle brackets if it cannot be imported."""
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
    """A copy of the config in which each given object is its node's `_target_`."""
    config = config | {"callbacks": dict(config.get("callbacks", {}))}
    for key, value in given.items():
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        if (saved := holder.get(name, {}).get("_target_")) != name_of(value):
            raise ConfigError(
                f"The run has {saved or 'nothing'} as its {key}, not {name_of(value)}. Give the same."
            )
        holder[name] = holder[name] | {"_target_": (lambda target=value: target) if section else value}
    return config


@contextlib.contextmanager
def fingerprinted(
    given: Given | None, config: Config, folder: Path, continued: Path | None
) -> Iterator[Fingerprints]:
    """Wraps one start of a run, and yields what the run depends on besides its config and source files.

    `given` is None for a command. Only a script that calls `rl.fit` can change a module after importing it.
    `continued` is the folder of the run that this start resumes or forks.
    """

    def of_objects() -> Fingerprints:
        return _fingerprints(_defined_in_main(config) | (given or {}), config, folder)

    def of_code() -> Fingerprints:
        return {} if given is None else _code_settings(config, given, folder)

    objects = _without_side_effects(of_objects(), continued) if continued else of_objects()
    code = _without_side_effects(of_code(), CODE_SETTINGS) if given is not None else {}
    try:
        yield objects | code | ({} if continued else _source_weights(config))
    finally:
        if given:
            _last_start[folder] = objects, of_objects()
        (before, after), now = _last_start.get(CODE_SETTINGS, ({}, {})), of_code()
        _last_start[CODE_SETTINGS] = {p: t for p, t in before.items() if p not in now} | code, after | now


def _without_side_effects(found: Fingerprints, key: Path | str) -> Fingerprints:
    """Undoes the changes that the last start itself made, such as to a callback's counter."""
    before, after = _last_start.get(key, ({}, {}))
    merged = {
        path: (before if found.get(path) == after.get(path) else found).get(path) for path in before | found
    }
    return {path: text for path, text in merged.items() if text is not None}


def _fingerprints(objects: Given, config: Config, folder: Path) -> Fingerprints:
    if not objects:
        return {}
    from rl.config.fingerprints import fingerprint  # Only here, since NumPy is slow to import.

    each = (fingerprint(key, value, config["seed"], folder) for key, value in objects.items())
    return {path: text for paths in each for path, text in paths.items()}


def _defined_in_main(config: Config) -> Given:
    """The objects that the config names in the running script or notebook, which no module hash covers."""
    named = {}
    for key, text in essentials(config).items():
        name, node = str(text).strip("<>"), key.removesuffix("._target_")
        if name.startswith("__main__.") and hasattr(sys.modules["__main__"], name[9:]):
            named[node] = getattr(sys.modules["__main__"], name[9:])
    spec = _registration(config)
    if spec and getattr(spec.entry_point, "__module__", str(spec.entry_point)).startswith("__main__"):
        named["env.id"] = spec.id
    return named


def _registration(config: Config) -> Any:
    env_id = str(config["env"].get("id")).rpartition(":")[2]
    return getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id)


def _code_settings(config: Config, given: Given, folder: Path) -> Fingerprints:
    """The plain values that the user's imported modules read, for the classes and the env id in the config.

    A script can set a module's global or register an id again, and neither changes the module's hash.
    Other kinds of value are left out, since a cache or a random stream may differ between equal runs.
    """

    def imported(name: str) -> Any:
        module, _, member = name.replace(":", ".").rpartition(".")
        is_covered = module == "__main__" or module not in sys.modules or not is_users(module)
        return None if is_covered else getattr(sys.modules[module], member, None)

    not_given = {key: node for key, node in config.items() if key not in given}
    targets = (str(name) for key, name in leaves(not_given).items() if key.endswith("._target_"))
    named = {name: value for name in targets if (value := imported(name)) is not None}
    if spec := _registration(config):
        entry = imported(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        if entry is not None and is_users(getattr(unwrapped(entry), "__module__", None)):
            named[spec.id] = {"entry": entry, "kwargs": spec.kwargs, "steps": spec.max_episode_steps}
    found = _fingerprints(named, config, folder)
    return {CODE_SETTINGS + path: text for path, text in found.items() if _PLAIN_VALUE.fullmatch(text)}


def _source_weights(config: Config) -> Fingerprints:
    """Identifies `init_from`'s and a teacher's weights, since their folders may hold others later."""
    folders = {"init_from": config.get("init_from"), "agent.teacher": config["agent"].get("teacher")}
    found = {key: _weights_in(Path(str(folder)).expanduser()) for key, folder in folders.items() if folder}
    return {f"{key}/weights": weights for key, weights in found.items() if weights}


def _weights_in(folder: Path) -> str:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        summary = {}
    if weights := summary.get("weights_sha256"):
        return f"#{weights[:10]}"
    return max((path.stem for path in folder.glob("checkpoints/step-*")), default="")


def changed_objects(starts: Iterable[dict[str, Any]]) -> str:
    """The paths whose fingerprints differ among these entries of provenance.json, as text.

    An object counts only for the starts that were given the object: a command may resume what `rl.fit` began.
    """
    records, changed = [start.get("given", {}) for start in starts], []
    for path in sorted({path for record in records for path in record}):
        root = path.partition("/")[0] + "/"
        if len({record.get(path) for record in records if root in record}) > 1:
            changed.append(path.rstrip("/"))
    return ", ".join(changed[:5]) + (f" and {len(changed) - 5} more" if len(changed) > 5 else "")
