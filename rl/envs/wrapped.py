"""An env in the config's `wrappers` and `train_wrappers`."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.core.errors import ConfigError
from rl.core.layout import difference
from rl.core.outcomes import UNSHAPED_RETURN
from rl.envs.contract import one_flag, one_number, watch_first_calls
from rl.envs.layers import is_library, layers
from rl.envs.wrappers import Bookkeeping
from rl.system.recipe import Recipe

log = logging.getLogger(__name__)

_INSTEAD = {"observation": "agent.normalize_observations=true", "reward": "agent.normalize_rewards=true"}


class UnshapedReturn(Bookkeeping):
    """Inside the training wrappers: sums the rewards that evaluation would see."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += one_number("reward", result[1])
        return result


class WithUnshapedReturn(Bookkeeping):
    """Outside them: puts that sum into an episode's last info."""

    def __init__(self, env: gymnasium.Env[Any, Any], inner: UnshapedReturn) -> None:
        super().__init__(env)
        self._inner = inner

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._inner.total = 0.0
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        if not (one_flag("terminated", terminated) or one_flag("truncated", truncated)):
            return result
        return observation, reward, terminated, truncated, (info or {}) | {UNSHAPED_RETURN: self._inner.total}


@dataclass(frozen=True)
class Wrapped:
    """Makes the env. `strict` is false for a stored run, which must go on whatever its wrappers."""

    make: Callable[..., Any]
    wrappers: tuple[Recipe, ...] = ()
    train_wrappers: tuple[Recipe, ...] = ()
    strict: bool = True

    def __call__(self, **keys: Any) -> Any:
        env = self.make(**keys)
        if (self.wrappers or self.train_wrappers) and isinstance(env, gymnasium.Env):
            watch_first_calls(env)
        env = evaluated = functools.reduce(_applied, self.wrappers, env)
        refuse_running_statistics(layers(env), self.strict)
        if not self.train_wrappers:
            return env
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(
                f"{self.train_wrappers[0].key} cannot apply to a team, whose unshaped returns could not be "
                "logged. Put a PettingZoo wrapper under wrappers, or shape the rewards in the agent."
            )
        env = inner = UnshapedReturn(env)
        for wrapper in self.train_wrappers:
            env = _applied(env, wrapper)
            _refuse_other_spaces(env, evaluated, wrapper.key)
        own = (layer for layer in layers(env) if isinstance(layer, gymnasium.ObservationWrapper))
        refuse_running_statistics(own, self.strict)
        return WithUnshapedReturn(env, inner)


def _applied(env: Any, wrapper: Recipe) -> Any:
    kind: Any = wrapper.target
    if isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper) and not isinstance(env, gymnasium.Env):
        raise ConfigError(
            f"{wrapper.key} is a Gymnasium wrapper, and {type(env).__name__} is no Gymnasium env. For a "
            "team, use a wrapper of PettingZoo's parallel envs."
        )
    try:
        wrapped = wrapper(env)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise ConfigError(f"The keys of {wrapper.key} do not suit its class: {error}.") from None
    if not hasattr(wrapped, "step"):
        raise ConfigError(f"{wrapper.key} must return an env, not {type(wrapped).__name__}.")
    return wrapped


def _refuse_other_spaces(env: Any, evaluated: Any, key: str) -> None:
    """Noise may widen an observation's bounds, which no policy reads."""
    for name in ("observation_space", "action_space"):
        loose = name == "observation_space"
        if found := difference(getattr(env, name), getattr(evaluated, name), box_bounds=not loose):
            raise ConfigError(
                f"{key} changes the {name} ({found}), so the policy would not fit the env that it is "
                "evaluated on. Put it under wrappers."
            )


def refuse_running_statistics(every: Iterator[Any], strict: bool) -> None:
    """Evaluation's envs would start with no statistics, and a saved policy would have none."""
    for layer in every:
        if what := _normalized(layer):
            message = (
                f"The wrapper {type(layer).__name__} keeps running statistics, which evaluation and the "
                f"saved policy would lack, so they would act wrongly. Remove it, and use {_INSTEAD[what]}."
            )
            if strict and _surely_running(layer):
                raise ConfigError(message)
            _warn(message if _surely_running(layer) else message.replace(" keeps ", " seems to keep "))


@functools.cache
def _warn(message: str) -> None:
    log.warning("%s", message)


def _normalized(layer: Any) -> str | None:
    """What a wrapper with running statistics changes by them."""
    if not hasattr(layer, "env") or not getattr(layer, "update_running_mean", True):
        return None
    if not _surely_running(layer):
        if is_library(layer, "step") and is_library(layer, "observation"):
            return None
        holders = (layer, *vars(layer).values())
        if not any(
            _names_moments(getattr(holder, "__dict__", ())) for holder in holders if holder is not layer.env
        ):
            return None
    return "reward" if "reward" in type(layer).__name__.lower() else "observation"


def _surely_running(layer: Any) -> bool:
    kinds = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
    vector = (wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward)
    return isinstance(layer, (*kinds, *vector))


def _names_moments(names: Any) -> bool:
    words = {word for name in names for word in name.lower().split("_")}
    return bool(
        {"mean", "mu"} & words and {"var", "variance", "std", "m2"} & words and {"count", "n"} & words
    )
