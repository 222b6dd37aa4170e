"""Translating the `env` group for `vec=external`, `vec=envpool` and `vec=mujoco`.

EnvPool and MuJoCo are optional, so only the functions that need them import them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl.config.nodes import Config, keys_of, parameters
from rl.core import checks
from rl.core.errors import ConfigError
from rl.envs.config_wrappers import Wrapped
from rl.envs.gym import make_gym
from rl.system.recipe import Recipe
from rl.vec.external import autoreset_mode_of

# EnvPool's names for the keys of env=atari.
_ATARI = {
    "noop_max": ("noop_max",),
    "frame_skip": ("frame_skip",),
    "screen_size": ("img_height", "img_width"),
    "frame_stack": ("stack_num",),
}
_ATARI_FRAMES = 108_000  # A game's time limit.
_SHAPING = ("episodic_life", "reward_clip")  # These keys of EnvPool apply only in training.


def for_external(env: Recipe, autoreset_mode: Any) -> Callable[..., Any]:
    if env.target is make_gym:
        with keys_of("vec"):
            return partial(_sync_vector_env, env, autoreset_mode_of(autoreset_mode or "next_step"))
    if (known := parameters(env.target)) is not None and "num_envs" not in known:
        raise ConfigError(
            "vec=external needs an env._target_ that takes num_envs and returns a Gymnasium VectorEnv. "
            "For a single env, use vec=sync or vec=subproc."
        )
    if "num_envs" in env.arguments:
        raise ConfigError("With vec=external, env.num_envs is given by vec.num_envs. Set that instead.")
    return env


def _sync_vector_env(env: Recipe, mode: AutoresetMode, num_envs: int) -> SyncVectorEnv:
    return SyncVectorEnv([Wrapped(env)] * num_envs, autoreset_mode=mode)


def for_mujoco(env: Recipe) -> Callable[..., Any]:
    from rl.vec.mujoco import locomotion

    return locomotion(dict(env.arguments) if env.target is make_gym else {})


def for_envpool(env: Recipe, training: bool = True, stored: bool = False) -> Any:
    """EnvPool's task. Evaluation plays whole games with unclipped rewards. `stored`: see `EnvRecipes`."""
    from rl.vec.envpool.tasks import pool_task

    keys, kwargs = env.arguments, dict(env.arguments.get("kwargs") or {})
    if env.target.__module__ == "rl.envs.atari":
        id, kwargs = f"{keys['game']}-v5", _atari_keys(keys) | kwargs
    elif env.target is not make_gym:
        raise ConfigError(
            "vec=envpool needs an env with an id, or env=atari. For any other, use vec=subproc."
        )
    elif keys.get("frame_stack", 1) != 1 or keys.get("action_mask"):
        raise ConfigError("vec=envpool has neither env.frame_stack nor env.action_mask. Use vec=subproc.")
    else:
        id = str(keys["id"])
    unshaped = {} if training else {key: False for key in _SHAPING if key in kwargs}
    return pool_task(id, kwargs | unshaped, stored)


def _atari_keys(keys: Config) -> dict[str, Any]:
    with keys_of("env"):
        sizes = {
            key: checks.whole(key, keys[key], least=int(key != "noop_max")) for key in _ATARI if key in keys
        }
        sticky = checks.number("sticky_actions", keys.get("sticky_actions", 0.25), 0, 1)
    steps = math.ceil(_ATARI_FRAMES / sizes.get("frame_skip", 4))
    renamed = {theirs: size for ours, size in sizes.items() for theirs in _ATARI[ours]}
    return renamed | {
        "repeat_action_probability": sticky,
        "max_episode_steps": steps,
        "use_fire_reset": False,
    }


def is_shaped(config: Config) -> bool:
    """Whether training sees other rewards or episodes than evaluation does."""
    pooled = config["vec"].get("_target_") == "rl.vec.envpool.EnvPoolEnvs"
    kwargs = (config["env"].get("kwargs") or {}) if pooled else {}
    return bool(config["train_wrappers"]) or any(map(kwargs.get, _SHAPING))
