"""An env in the config's `wrappers` and `train_wrappers`."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.spaces import Box

from rl.core.errors import ConfigError, warn_once
from rl.core.layout import Layout, difference
from rl.core.outcomes import UNSHAPED_RETURN
from rl.envs.contract import one_flag, one_number, watch_first_calls
from rl.envs.layers import ONLY_ITSELF, is_library, layers, saves_itself
from rl.envs.statistics import running_in
from rl.envs.wrappers import Bookkeeping
from rl.system.recipe import Recipe

_INSTEAD = {"observation": "agent.normalize_observations=true", "reward": "agent.normalize_rewards=true"}
_one_trial_at_a_time = threading.RLock()


class UnshapedReturn(Bookkeeping):
    """Inside the training wrappers: sums the rewards that evaluation would see."""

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
    """Outside them: puts that sum into an episode's last info.

    A training wrapper may end an episode early and then reset the env, as a time limit does, or let it go
    on, as after a lost life. Such an end has a sum only once the wrappers have shown which they do.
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
    """Makes the env. `strict` is false for a stored run, which must go on whatever its wrappers."""

    make: Callable[..., Any]
    wrappers: tuple[Recipe, ...] = ()
    train_wrappers: tuple[Recipe, ...] = ()
    strict: bool = True
    own_statistics: "OwnStatistics | None" = None

    def __call__(self, **keys: Any) -> Any:
        env = self.make(**keys)
        if (self.wrappers or self.train_wrappers) and isinstance(env, gymnasium.Env):
            watch_first_calls(env)
        env = evaluated = functools.reduce(_applied, self.wrappers, env)
        refuse_running_statistics(layers(env), self.strict)
        env = self._for_training(env) if self.train_wrappers else env
        if self.own_statistics is not None:
            self.own_statistics.refuse(env, evaluated)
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
        refuse_running_statistics((layer for layer in outer if _normalized(layer) != "reward"), self.strict)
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
    if wrapped is not env and saves_itself(wrapped):  # It was not written for this env.
        vars(wrapped)[ONLY_ITSELF] = True
    return wrapped


def _refuse_other_spaces(env: Any, evaluated: Any, key: str) -> None:
    """Noise may widen an observation's bounds, which no policy reads."""
    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(env, name), getattr(evaluated, name)
        widened = name == "observation_space" and not isinstance(env, wrappers.RescaleObservation)
        widened = widened and not difference(ours, theirs, box_bounds=False) and _holds(ours, theirs)
        if not widened and (found := difference(ours, theirs)):
            raise ConfigError(
                f"{key} changes the {name} ({found}), so the policy would not fit the env that it is "
                "evaluated on. Put it under wrappers."
            )


def _holds(wide: Any, narrow: Any) -> bool:
    pairs = zip(Layout(wide).leaves, Layout(narrow).leaves, strict=True)
    boxes = [(a.space, b.space) for a, b in pairs if isinstance(a.space, Box) and isinstance(b.space, Box)]
    return all((a.low <= b.low).all() and (a.high >= b.high).all() for a, b in boxes)


def running_statistics(wrapper: str, what: str) -> str:
    return (
        f"The wrapper {wrapper} keeps running statistics, which evaluation and the saved policy would lack, "
        f"so they would act wrongly. Remove it, and use {_INSTEAD[what]}."
    )


def refuse_running_statistics(every: Iterable[Any], strict: bool) -> None:
    """Of Gymnasium's normalisers. Evaluation's envs would start with none, and a saved policy have none."""
    for layer in every:
        if what := _normalized(layer):
            _refuse(layer, what, strict)


def _refuse(layer: Any, what: str, strict: bool) -> None:
    message = running_statistics(type(layer).__name__, what)
    if strict:
        raise ConfigError(message)
    warn_once(message)


def _normalized(layer: Any) -> str | None:
    if isinstance(layer, (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)):
        return "observation" if layer.update_running_mean else None
    if isinstance(layer, (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)):
        return "reward" if layer.update_running_mean else None
    return None


class OwnStatistics:
    """Refuses running statistics in anyone else's wrappers. It tries one env in each process."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._tried = strict, False

    def refuse(self, env: Any, evaluated: Any) -> None:
        """The layers outside `evaluated` are for training, and may do to rewards what they like."""
        with _one_trial_at_a_time:
            for layer in () if self._tried else _all_layers(env):
                is_evaluated = any(layer is own for own in _all_layers(evaluated))
                if what := running_in(layer, rewards=is_evaluated):
                    _refuse(layer, what, self._strict)
            self._tried = True

    def checked(self, make: Callable[..., Any], **keys: Any) -> Any:
        """A vector env from outside."""
        envs = make(**keys)
        try:
            self.refuse(envs, envs)
        except ConfigError:
            envs.close()
            raise
        return envs


def _all_layers(env: Any) -> Iterator[Any]:
    """Of a vector env too, with its first sub-env's if that is in this process."""
    while isinstance(env, gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, gymnasium.vector.VectorEnv):
        env = next(iter(getattr(env, "envs", ())), None)
    yield from layers(env)
