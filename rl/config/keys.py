"""Which config keys decide a run's results, and so tell two runs apart."""

from collections.abc import Iterable
from typing import Any

from rl.config.nodes import NAMED_SECTIONS, SAVED_RUN, Config

# A resume may change these, since training's results do not depend on them.
_FREE = (
    *("logger", "log", "checkpoint", "eval.every", "eval.process", "eval.video", "check_env"),
    *("worker_timeout", "rank_timeout", "save_diff", "label"),
    *("vec.num_processes", "vec.timeout", "vec.max_restarts"),
)
# A resume may also change these. They change only the rounding, and the run is then marked as not exact.
NUMERICS = ("device", "threads", "compile", "buffer.storage")
# And these, which name files whose content the run checks.
MOVABLE = ("dataset",)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def is_under(key: str, names: Iterable[str]) -> bool:
    """Whether `key` is one of `names`, or lies inside one."""
    return any(key == name or key.startswith((f"{name}.", name.rstrip("/") + "/")) for name in names)


def is_free(key_or_override: str) -> bool:
    """Whether the key has no effect on training's results."""
    return f"{key_of(key_or_override)}.".startswith(tuple(f"{key}." for key in _FREE))


def essentials(config: Config, prefix: str = "") -> dict[str, Any]:
    """The values that decide a run's results, by their dotted keys."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            found |= essentials(value, f"{prefix}{name}.")
            if not prefix and name in NAMED_SECTIONS and len(value) > 1:
                found[name] = list(value)  # The order of callbacks and wrappers matters.
        elif not is_free(key := f"{prefix}{name}") and key not in ("preset", *SAVED_RUN):
            found[key] = value
    return found
