"""An env's layers, from its outermost wrapper inwards, and what is known about the common ones."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.envs.wrappers import Bookkeeping, Copies, FlatActions, Hidden, WithActionMask

ONLY_ITSELF = "_saves_only_itself"  # Marks a wrapper from the config.
# These keep nothing that a later step depends on, but for a time limit's clock.
STATELESS = {
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.FlattenObservation, wrappers.ClipReward),
    *(wrappers.RecordEpisodeStatistics, WithActionMask, Hidden, FlatActions),
}
_EPISODIC = {*STATELESS, wrappers.FrameStackObservation, wrappers.AtariPreprocessing}
_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_cycles")  # Gymnasium's and PettingZoo's.
_NO_LIMIT = 10**8  # A limit this high stands for none.
_GYMNASIUM = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "mujoco", "box2d"))
_SUITES = (
    *("shimmy.dm_control_compatibility.", "gymnasium_robotics.envs.maze.point_maze."),
    *("rl.envs.minatar.", "rl.envs.lbf."),
)
_QUIET = (*_GYMNASIUM, *_SUITES, "ale_py.", "rl.envs.atari.")
_SIMULATORS = (
    *("gymnasium.envs.box2d.", "ale_py.", "gymnasium.wrappers.atari_preprocessing."),
    *("vizdoom.", "rl.envs.vizdoom.", "highway_env.", "rl.envs.highway.", "mpe2."),
    *_SUITES,
)
_KNOWN = (*_QUIET, *_SIMULATORS, "rl.envs.teams.", "pettingzoo.utils.")


def layers(env: Any) -> Iterator[Any]:
    """Through Gymnasium's wrappers, a `TeamEnv`, and PettingZoo's wrappers."""
    while env is not None:
        if not isinstance(env, Copies):
            yield env
        if isinstance(env, gymnasium.Wrapper):
            env = env.env
        elif _is_from(env, ("rl.envs.teams.",)):
            env = env.parallel_env
        elif any(kind.__module__.startswith("pettingzoo.utils.") for kind in type(env).__mro__):
            inner = vars(env).get("env", vars(env).get("aec_env"))
            env = inner if hasattr(inner, "possible_agents") else None
        else:
            env = None


def time_limit(env: Any) -> int | None:
    """The longest limit that an env, a vector env or any of their layers states, in steps."""
    holders = [own for layer in layers(env) for own in (layer, vars(layer).get("spec"))]
    stated = (getattr(own, "__dict__", {}).get(name) for own in holders for name in _LIMITS)
    by_class = (getattr(type(own), name, None) for own in holders for name in _LIMITS)
    limits = [limit for limit in (*stated, *by_class) if isinstance(limit, Real)]
    return max((int(float(limit)) for limit in limits if 0 < float(limit) < _NO_LIMIT), default=None)


def _is_from(layer: Any, packages: tuple[str, ...]) -> bool:
    return f"{type(layer).__module__}.".startswith(packages)


def _all_from(env: Any, packages: tuple[str, ...]) -> bool:
    """A subclass is someone else's code, and so is a method that was replaced."""
    return all(
        (
            type(layer) in _EPISODIC
            or isinstance(layer, Bookkeeping)
            or _is_from(getattr(layer, "_rules", layer), packages)
        )
        and all(getattr(getattr(layer, name), "__self__", None) is layer for name in ("reset", "step"))
        for layer in layers(env)
    )


def is_quiet(env: Any) -> bool:
    """Whether it is known never to touch a global random stream."""
    return _all_from(env, _QUIET)


def is_episodic(env: Any) -> bool:
    """Whether it is known to keep nothing from one episode to the next but `np_random`."""
    return _all_from(env, (*_KNOWN, "rl.envs.dilemmas."))


def is_simulator(layer: Any) -> bool:
    """Whether its inner state cannot be read, but is known to start anew with each episode."""
    return _is_from(layer, _SIMULATORS)


def is_known(layer: Any) -> bool:
    """Whether it is a wrapper of Gymnasium's, PettingZoo's or ours that runs no function of the user's."""
    theirs = _is_from(layer, ("gymnasium.", *_KNOWN)) and not type(layer).__name__.startswith("Transform")
    return theirs or type(layer) in _EPISODIC or isinstance(layer, Bookkeeping)


def is_library(layer: Any, method: str) -> bool:
    """Whether this method of it is Gymnasium's, a known simulator's, or ours."""
    module = getattr(getattr(layer, method, None), "__module__", "")
    return f"{module}.".startswith(("gymnasium.", "rl.", *_KNOWN))


def saves_itself(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def saves_all_inside(layer: Any) -> bool:
    """Whether its `state_dict` answers for the layers inside it too."""
    return saves_itself(layer) and not vars(layer).get(ONLY_ITSELF)
