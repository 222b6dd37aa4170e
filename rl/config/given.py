"""The objects that `rl.fit` is given, and the names that stand for them in a config."""

import functools
import sys
from typing import Any

from rl.config.nodes import Config
from rl.core.errors import ConfigError

Given = dict[str, Any]  # By their nodes' keys, such as "net" and "callbacks.Curriculum".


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
