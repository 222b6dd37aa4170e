"""The `env` group as the vector env that `vec=external`, `vec=envpool` or `vec=mujoco` steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from rl.config.nodes import keys_of, parameters
from rl.core.errors import ConfigError
from rl.envs.gym import make_gym
from rl.envs.wrapped import Wrapped
from rl.system.recipe import Recipe
from rl.vec.external import autoreset_mode_of
from rl.vec.infos import detached

# env=atari's keys by EnvPool's names, and its settings that make the same protocol.
_ATARI = {
    "sticky_actions": ("repeat_action_probability",),
    "noop_max": ("noop_max",),
    "frame_skip": ("frame_skip",),
    "screen_size": ("img_height", "img_width"),
    "frame_stack": ("stack_num",),
}
_PROTOCOL = {"episodic_life": False, "reward_clip": False, "use_fire_reset": False}


def for_external(env: Recipe, autoreset_mode: Any) -> Callable[..., Any]:
    if env.target is make_gym:
        with keys_of("vec"):
            return partial(_gymnasiums_own, env, autoreset_mode_of(autoreset_mode or "next_step"))
    if (known := parameters(env.target)) is not None and "num_envs" not in known:
        raise ConfigError(
            "vec=external needs an env._target_ that takes num_envs and returns a Gymnasium VectorEnv. "
            "For a single env, use vec=sync or vec=subproc."
        )
    if "num_envs" in env.arguments:
        raise ConfigError("With vec=external, env.num_envs is given by vec.num_envs. Set that instead.")
    return env


def _gymnasiums_own(env: Recipe, mode: AutoresetMode, num_envs: int) -> SyncVectorEnv:
    def make() -> Any:
        """It would keep an array that the env writes again at its reset as `final_obs`."""
        single = Wrapped(env)()
        return TransformObservation(single, detached, None) if mode is AutoresetMode.SAME_STEP else single

    return SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


def for_mujoco(env: Recipe) -> Callable[..., Any]:
    from rl.vec.mujoco import locomotion

    return locomotion(dict(env.arguments) if env.target is make_gym else {})


def for_envpool(env: Recipe) -> Callable[..., Any]:
    from rl.vec.envpool import make_pool

    keys, kwargs = env.arguments, dict(env.arguments.get("kwargs") or {})
    if env.target.__module__ == "rl.envs.atari":
        own = {theirs: keys[ours] for ours in _ATARI.keys() & keys for theirs in _ATARI[ours]}
        return partial(make_pool, f"{keys['game']}-v5", _PROTOCOL | own | kwargs)
    if env.target is not make_gym:
        raise ConfigError(
            "vec=envpool needs an env with an id, or env=atari. For any other, use vec=subproc."
        )
    if keys.get("frame_stack", 1) != 1 or keys.get("action_mask"):
        raise ConfigError("vec=envpool has neither env.frame_stack nor env.action_mask. Use vec=subproc.")
    return partial(make_pool, str(keys["id"]), kwargs)
