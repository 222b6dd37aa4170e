"""Walks an env's layers (its wrappers, and the env inside), and says what is known about common ones."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.envs.wrappers import Bookkeeping, Copies, FlatActions, Hidden, WithActionMask
from rl.state.introspection import saves_itself
from rl.system.authorship import is_shipped

ONLY_ITSELF = "_saves_only_itself"  # Marks a config's wrapper, whose `state_dict` omits the layers inside.
# These wrappers keep nothing that a later step depends on, apart from `TimeLimit`'s clock.
STATELESS = {
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.FlattenObservation, wrappers.ClipReward),
    *(wrappers.RecordEpisodeStatistics, WithActionMask, Hidden, FlatActions),
}
# These keep nothing from one episode to the next.
_EPISODIC = {*STATELESS, wrappers.FrameStackObservation, wrappers.AtariPreprocessing}
_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_cycles")  # Gymnasium's and PettingZoo's.
_NO_LIMIT = 10**8  # A limit this high means that there is no limit.
_GYMNASIUM = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "mujoco", "box2d"))
_SUITES = (
    *("shimmy.dm_control_compatibility.", "gymnasium_robotics.envs.maze.point_maze."),
    *("rl.envs.minatar.", "rl.envs.lbf."),
)
# These never draw from a global random stream.
_QUIET = (*_GYMNASIUM, *_SUITES, "ale_py.", "rl.envs.atari.")
# These hold state that Python cannot read.
_SIMULATORS = (
    *("gymnasium.envs.box2d.", "ale_py.", "gymnasium.wrappers.atari_preprocessing."),
    *("vizdoom.", "rl.envs.vizdoom.", "highway_env.", "rl.envs.highway.", "mpe2."),
    *_SUITES,
)
_KNOWN = (*_QUIET, *_SIMULATORS, "rl.envs.teams.", "pettingzoo.utils.")


def layers(env: Any) -> Iterator[Any]:
    """The layers from the outermost inwards, through Gymnasium's and PettingZoo's wrappers and `TeamEnv`."""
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
    holders = [holder for layer in layers(env) for holder in (layer, vars(layer).get("spec"))]
    stated = (getattr(holder, "__dict__", {}).get(name) for holder in holders for name in _LIMITS)
    by_class = (getattr(type(holder), name, None) for holder in holders for name in _LIMITS)
    limits = [limit for limit in (*stated, *by_class) if isinstance(limit, Real)]
    return max((int(float(limit)) for limit in limits if 0 < float(limit) < _NO_LIMIT), default=None)


def _is_from(layer: Any, packages: tuple[str, ...]) -> bool:
    return f"{type(layer).__module__}.".startswith(packages)


def _all_from(env: Any, packages: tuple[str, ...]) -> bool:
    """Whether every layer is known code. A subclass or a replaced `reset` or `step` counts as unknown."""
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
    """Whether the env is known never to use a global random stream."""
    return _all_from(env, _QUIET)


def is_episodic(env: Any) -> bool:
    """Whether the env is known to keep only `np_random` from one episode to the next."""
    return _all_from(env, (*_KNOWN, "rl.envs.dilemmas."))


def is_simulator(layer: Any) -> bool:
    """Whether the layer's state cannot be read, but is known to start anew with each episode."""
    return _is_from(layer, _SIMULATORS)


def is_known(layer: Any) -> bool:
    """Whether the layer comes from Gymnasium, PettingZoo or Manyfold, and calls no function of the user's."""
    shipped = _is_from(layer, ("gymnasium.", *_KNOWN)) and not type(layer).__name__.startswith("Transform")
    return shipped or type(layer) in _EPISODIC or isinstance(layer, Bookkeeping)


def is_library(layer: Any, method: str) -> bool:
    """Whether the layer's method comes from Gymnasium, a known simulator or Manyfold."""
    module = getattr(getattr(layer, method, None), "__module__", "")
    return is_shipped(module) or f"{module}.".startswith(("gymnasium.", *_KNOWN))


def saves_all_inside(layer: Any) -> bool:
    """Whether the layer's `state_dict` also covers the layers inside it."""
    return saves_itself(layer) and not vars(layer).get(ONLY_ITSELF)
