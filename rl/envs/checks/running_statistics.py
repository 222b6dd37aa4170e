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


def refuse_running_statistics(every: Iterable[Any], strict: bool) -> None:
    """Of Gymnasium's normalisers. Evaluation's envs would start with none, and a saved policy have none."""
    for layer in every:
        if what := normalized_by(layer):
            _refuse(layer, what, strict)


def _refuse(layer: Any, what: str, strict: bool) -> None:
    message = statistics_message(type(layer).__name__, what)
    if strict:
        raise ConfigError(message)
    warn_once(message)


def normalized_by(layer: Any) -> str | None:
    if isinstance(layer, (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)):
        return "observation" if layer.update_running_mean else None
    if isinstance(layer, (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)):
        return "reward" if layer.update_running_mean else None
    return None


class StatisticsCheck:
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
