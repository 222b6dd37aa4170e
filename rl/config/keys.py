"""Which config keys decide a run's results, and so tell two runs apart."""

from typing import Any

from rl.config.nodes import LATER_DQN_KEYS, NAMED_SECTIONS, Config
from rl.core.settings import ENDLESS_STEPS

# A resume may change these, since training's results do not depend on them.
_FREE = (
    *("logger", "log", "checkpoint", "eval.every", "eval.process", "eval.video", "check_env"),
    *("worker_timeout", "rank_timeout", "save_diff"),
    *("vec.num_processes", "vec.timeout", "vec.max_restarts"),
)
# And these, which change the rounding but not the experiment. The run says so.
NUMERICS = ("device", "threads", "compile", "buffer.storage")
# Keys that earlier releases lack, with the values at which their runs behaved.
_ADDED: dict[str, Any] = {
    **dict.fromkeys(("clip_rewards", "env.action_mask", "agent.action_masks"), False),
    **dict.fromkeys(("agent.normalize_values", "agent.center_images"), False),
    "env.frame_stack": 1,
    "init_from": None,
    "precision": "fp32",
    **dict.fromkeys(("env.odometer", "env.mission", "env.notifications"), False),
    "team_reward": 0.0,
    "eval.stochastic": False,
    **{f"agent.{key}": value for key, value in LATER_DQN_KEYS.items()},  # PPO has two of them too.
}


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def is_free(key_or_override: str) -> bool:
    """Whether a setting changes no result."""
    return f"{key_of(key_or_override)}.".startswith(tuple(f"{key}." for key in _FREE))


def essentials(config: Config, prefix: str = "") -> dict[str, Any]:
    """The values that decide a run's results, by their dotted keys."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict):
            found |= essentials(value, f"{prefix}{name}.")
            if not prefix and name in NAMED_SECTIONS and len(value) > 1:
                found[name] = list(value)  # Their order matters.
        elif not is_free(key := f"{prefix}{name}") and key not in ("preset", "resume", "repeat"):
            found[key] = value
    return found


def completed(values: dict[str, Any]) -> dict[str, Any]:
    """`essentials`, with the keys that the run's release lacked."""
    return _ADDED | values


def differing_keys(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    one, other = completed(one), completed(other)
    for values in (one, other):  # It was the default, and cuts off the same where the env has no time limit.
        if values.get("eval.max_steps") == ENDLESS_STEPS:
            values["eval.max_steps"] = None
    return [key for key in one | other if key not in one or key not in other or one[key] != other[key]]
