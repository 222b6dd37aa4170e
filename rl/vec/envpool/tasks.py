"""The settings that make EnvPool play the same episodes as `vec=sync`.

EnvPool has one flag for any end, and reports every end on the last allowed step as a time-out, even a fall.
So unless an info tells the two apart, EnvPool is allowed one more step, and Manyfold applies the time limit.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rl.core import checks
from rl.core.errors import ConfigError, needs_extra, suggestion

with needs_extra("vec=envpool", "envpool"):
    import envpool
    from envpool.registration import registry

NO_LIMIT = 2**31 - 1
_LIMIT = "max_episode_steps"
_SIZES = (_LIMIT, "frame_skip", "frame_stack", "stack_num", "img_height", "img_width", "noop_max")
# These games end after a fixed number of steps. EnvPool reports that as a time-out only under its default
# limit.
_FIXED_LENGTH = ("procgen", "gfootball", "LevelBasedForaging")


class PoolTask(NamedTuple):
    id: str
    family: str  # Such as atari or mujoco.gym.
    kwargs: dict[str, Any]  # As EnvPool is given them.
    limit: int = NO_LIMIT  # The step at which we cut an episode off.
    horizon: int = 0  # MiniGrid's step limit, by which it scales the reward for a success.


def make_pool(id: str, kwargs: Mapping[str, Any], **settings: Any) -> Any:
    return envpool.make_gymnasium(id, **kwargs, **settings)


def pool_task(id: str, kwargs: Mapping[str, Any], stored: bool = False) -> PoolTask:
    """`stored` is true for a run that has begun. Such a run may keep the keys that a new run refuses."""
    if id not in (known := envpool.list_all_envs()):
        raise ConfigError(f"EnvPool has no {id}. {suggestion(id, known, most=0)} Or use vec=subproc.")
    spec, family = envpool.make_spec(id), registry.specs[id][0].removeprefix("envpool.")
    defaults = spec.config._asdict()
    kwargs = _checked(id, kwargs, defaults)
    if not stored:
        _refuse_unscored(id, family, kwargs)
    keys, default_limit = defaults | kwargs, defaults[_LIMIT]
    if "info:terminated" in spec.state_array_spec:
        return PoolTask(id, family, kwargs)
    if family == "highway":
        limit = min(keys["duration"] * keys["policy_frequency"], kwargs.get(_LIMIT, NO_LIMIT))
        return PoolTask(id, family, kwargs | {"duration": keys["duration"] + 1, _LIMIT: NO_LIMIT}, limit)
    # A default of 0 is BabyAI's, whose levels each set a limit.
    if default_limit == 0 or any(name in f"{family}.{id}" for name in _FIXED_LENGTH):
        return PoolTask(id, family, kwargs | {_LIMIT: default_limit}, kwargs.get(_LIMIT, NO_LIMIT))
    limit = keys[_LIMIT]
    if family == "minigrid":  # As with Gymnasium's TimeLimit, a shorter limit must not change the rewards.
        return PoolTask(
            id, family, kwargs | {_LIMIT: max(default_limit, limit) + 1}, limit, max(default_limit, limit)
        )
    return PoolTask(id, family, kwargs | {_LIMIT: min(limit + 1, NO_LIMIT)}, limit)


def _checked(id: str, kwargs: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """EnvPool checks no value, and a size of 0 crashes it."""
    for taken in kwargs.keys() & {"batch_size", "num_envs", "num_threads", "seed", "env_seed"}:
        raise ConfigError(
            f"env.kwargs.{taken} is for vec=envpool to set, from seed and the keys of vec. Remove it."
        )
    for unknown in kwargs.keys() - defaults.keys():
        raise ConfigError(f"EnvPool's {id} has no env.kwargs.{unknown}. {suggestion(unknown, defaults)}")
    if kwargs.get("max_num_players", defaults["max_num_players"]) != 1:
        raise ConfigError(f"EnvPool's {id} has several players, and vec=envpool has no teams.")
    if kwargs.get("noop_max") == 0:
        raise ConfigError(
            "noop_max cannot be 0 under vec=envpool, which begins each game with at least one no-op frame. "
            "Use env.noop_max=1, which gives the same fixed start on every backend, or vec=subproc."
        )
    sizes = {key: checks.whole(f"env.kwargs.{key}", kwargs[key]) for key in _SIZES if key in kwargs}
    return {**kwargs, **sizes}


def _refuse_unscored(id: str, family: str, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("zero_discount_on_life_loss"):
        raise ConfigError(
            "env.kwargs.zero_discount_on_life_loss would have no effect, as no agent reads EnvPool's "
            "discount. Use +env.kwargs.episodic_life=true."
        )
    if kwargs.get("episodic_life") and family != "atari":
        raise ConfigError(
            f"With env.kwargs.episodic_life, EnvPool's {id} does not say when a whole game ends, so it "
            "could not be scored. Remove that key."
        )
