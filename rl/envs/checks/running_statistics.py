"""Refuses wrappers that keep running statistics, which evaluation and the saved policy would lack."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.core.errors import ConfigError, warn_once
from rl.envs.checks.statistics_trial import running_in
from rl.envs.wrapper_stack import layers

_INSTEAD = {"observation": "agent.normalize_observations=true", "reward": "agent.normalize_rewards=true"}
_one_trial_at_a_time = threading.RLock()


def statistics_message(wrapper: str, what: str) -> str:
    return (
        f"The wrapper {wrapper} keeps running statistics, which evaluation and the saved policy would lack, "
        f"so they would act wrongly. Remove it, and use {_INSTEAD[what]}."
    )


def refuse_running_statistics(stack: Iterable[Any], strict: bool) -> None:
    """Refuses Gymnasium's `NormalizeObservation` and `NormalizeReward` among these layers."""
    for layer in stack:
        if what := normalized_by(layer):
            _refuse(layer, what, strict)


def _refuse(layer: Any, what: str, strict: bool) -> None:
    message = statistics_message(type(layer).__name__, what)
    if strict:
        raise ConfigError(message)
    warn_once(message)


def normalized_by(layer: Any) -> str | None:
    """Returns "observation" or "reward" for a Gymnasium normaliser that still updates its statistics."""
    if isinstance(layer, (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)):
        return "observation" if layer.update_running_mean else None
    if isinstance(layer, (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)):
        return "reward" if layer.update_running_mean else None
    return None


class StatisticsCheck:
    """Refuses running statistics in wrappers that are not Gymnasium's. It tries one env in each process."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._tried = strict, False

    def refuse(self, env: Any, evaluated: Any) -> None:
        """The layers outside `evaluated` serve training only, so they may normalise rewards."""
        with _one_trial_at_a_time:
            for layer in () if self._tried else _all_layers(env):
                is_evaluated = any(layer is other for other in _all_layers(evaluated))
                if what := running_in(layer, rewards=is_evaluated):
                    _refuse(layer, what, self._strict)
            self._tried = True

    def checked(self, make: Callable[..., Any], **keys: Any) -> Any:
        """Makes an external vector env, and refuses it if a wrapper keeps running statistics."""
        envs = make(**keys)
        try:
            self.refuse(envs, envs)
        except ConfigError:
            envs.close()
            raise
        return envs


def _all_layers(env: Any) -> Iterator[Any]:
    """Like `layers`, but also through a vector env's wrappers and its first sub-env in this process."""
    while isinstance(env, gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, gymnasium.vector.VectorEnv):
        env = next(iter(getattr(env, "envs", ())), None)
    yield from layers(env)
