"""Applies the config's `wrappers` and `train_wrappers` to an env."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.core.errors import ConfigError
from rl.core.layout import difference, encloses
from rl.core.outcomes import UNSHAPED_RETURN
from rl.envs.checks.api import one_flag, one_number, watch_first_calls
from rl.envs.checks.running_statistics import StatisticsCheck, normalized_by, refuse_running_statistics
from rl.envs.wrapper_stack import ONLY_ITSELF, is_library, layers
from rl.envs.wrappers import Bookkeeping
from rl.state.introspection import saves_itself
from rl.system.recipe import Recipe


class UnshapedReturn(Bookkeeping):
    """Sits inside the training wrappers, and sums the rewards that evaluation would see."""

    total, ended, was_reset = 0.0, True, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.total, self.ended, self.was_reset = 0.0, False, True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += one_number("reward", result[1])
        self.ended = one_flag("terminated", result[2]) or one_flag("truncated", result[3])
        return result


class WithUnshapedReturn(Bookkeeping):
    """Sits outside the training wrappers, and puts the unshaped return into an episode's last info.

    A training wrapper may end an episode early. It then either resets the env, as a time limit does, or lets
    the env go on, as after a lost life. An early end reports a return only once the wrappers are known to
    reset.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], inner: UnshapedReturn, known_to_reset: bool) -> None:
        super().__init__(env)
        self._inner, self._ended_early = inner, False
        self._resets, self._goes_on = known_to_reset, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._inner.was_reset = False
        result = self.env.reset(seed=seed, options=options)
        if self._ended_early:
            self._resets |= self._inner.was_reset
            self._goes_on |= not self._inner.was_reset
        self._ended_early = False
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        if not (one_flag("terminated", terminated) or one_flag("truncated", truncated)):
            return result
        self._ended_early = not self._inner.ended
        if self._ended_early and (self._goes_on or not self._resets):
            return result
        return observation, reward, terminated, truncated, (info or {}) | {UNSHAPED_RETURN: self._inner.total}


@dataclass(frozen=True)
class Wrapped:
    """Makes the wrapped env. `strict` is false for a stored run, where running statistics only warn."""

    make: Callable[..., Any]
    wrappers: tuple[Recipe, ...] = ()
    train_wrappers: tuple[Recipe, ...] = ()
    strict: bool = True
    statistics_check: StatisticsCheck | None = None

    def __call__(self, **keys: Any) -> Any:
        env = self.make(**keys)
        if (self.wrappers or self.train_wrappers) and isinstance(env, gymnasium.Env):
            watch_first_calls(env)
        env = evaluated = functools.reduce(_applied, self.wrappers, env)
        refuse_running_statistics(layers(env), self.strict)
        env = self._for_training(env) if self.train_wrappers else env
        if self.statistics_check is not None:
            self.statistics_check.refuse(env, evaluated)
        return env

    def _for_training(self, evaluated: Any) -> Any:
        env = evaluated
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(
                f"{self.train_wrappers[0].key} cannot apply to a team, whose unshaped returns could not be "
                "logged. Put a PettingZoo wrapper under wrappers, or shape the rewards in the agent."
            )
        env = inner = UnshapedReturn(env)
        for wrapper in self.train_wrappers:
            env = _applied(env, wrapper)
            _refuse_other_spaces(env, evaluated, wrapper.key)
        outer = list(itertools.takewhile(lambda layer: layer is not inner, layers(env)))
        refuse_running_statistics((layer for layer in outer if normalized_by(layer) != "reward"), self.strict)
        return WithUnshapedReturn(
            env, inner, all(is_library(layer, "reset") and is_library(layer, "step") for layer in outer)
        )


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
    # A general wrapper's `state_dict` cannot cover the env inside.
    if wrapped is not env and saves_itself(wrapped):
        vars(wrapped)[ONLY_ITSELF] = True
    return wrapped


def _refuse_other_spaces(env: Any, evaluated: Any, key: str) -> None:
    """Only wider observation bounds are allowed, as from added noise: the policy ignores them."""
    for name in ("observation_space", "action_space"):
        trained_on, evaluated_on = getattr(env, name), getattr(evaluated, name)
        widened = name == "observation_space" and not isinstance(env, wrappers.RescaleObservation)
        widened = widened and encloses(trained_on, evaluated_on)
        if not widened and (found := difference(trained_on, evaluated_on)):
            raise ConfigError(
                f"{key} changes the {name} ({found}), so the policy would not fit the env that it is "
                "evaluated on. Put it under wrappers."
            )
