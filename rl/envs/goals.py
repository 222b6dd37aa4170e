"""Gymnasium-Robotics' goal interface, for whole batches of goals."""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.core.errors import ConfigError
from rl.core.spaces import GOALS
from rl.envs.layers import layers

log = logging.getLogger(__name__)

ACHIEVED, DESIRED = GOALS
_METHODS = ("compute_reward", "compute_terminated")
Infos = Mapping[str, np.ndarray]


class GoalRules:
    """The reward and termination of an env that is kept for this alone. It is never stepped.

    A method that gives a batch the same results as its rows one by one is called with whole batches.
    """

    def __init__(self, env: Any, clips_rewards: bool = False) -> None:
        self._env, self._clips, space = env, clips_rewards, env.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        owners = {name: next((e for e in layers(env) if _has(e, name)), None) for name in _METHODS}
        lacking = [f"observation[{key!r}]" for key in GOALS if key not in parts]
        lacking += [f"{name}({ACHIEVED}, {DESIRED}, info)" for name, owner in owners.items() if not owner]
        if lacking:
            raise ConfigError(
                f"buffer=her needs Gymnasium-Robotics' goal interface, and the env lacks "
                f"{', '.join(lacking)}. Add that, or use buffer=uniform."
            )
        self._space = parts[DESIRED]
        if self._space.shape is None or parts[ACHIEVED].shape != self._space.shape:
            raise ConfigError(
                f"buffer=her puts achieved goals in the place of desired ones, so both must be one array of "
                f"the same shape. They are in {parts[ACHIEVED]} and {self._space}."
            )
        self._methods = {name: getattr(owner, name) for name, owner in owners.items()}
        self._batched: dict[str, bool] = {}
        env.reset(seed=0)

    def close(self) -> None:
        self._env.close()

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Infos
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations. Each argument has the batch as its first axis."""
        goals = achieved.astype(self._space.dtype), desired.astype(self._space.dtype)
        if not self._batched:
            self._batched = {name: self._takes_batches(name, goals[0][0], infos) for name in _METHODS}
        rewards, terminated = (
            np.reshape(method(*goals, infos), -1)
            if self._batched[name]
            else self._by_row(name, *goals, infos)
            for name, method in self._methods.items()
        )
        return (np.sign(rewards.astype(float)) if self._clips else rewards).astype(
            np.float32
        ), terminated.astype(bool)

    def _by_row(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        method: Callable[..., Any] = self._methods[name]
        each = [{key: values[row] for key, values in infos.items()} for row in range(len(achieved))]
        try:
            return np.array(list(map(method, achieved, desired, each)), float).reshape(len(achieved))
        except KeyError as error:
            raise ConfigError(
                f"The env's {name} reads info[{error}], which the buffer does not keep. Name it in "
                f"buffer.info_keys, as buffer.info_keys=[{error.args[0]}]."
            ) from None
        except (ValueError, TypeError, AttributeError, IndexError, NotImplementedError) as error:
            raise ConfigError(
                f"buffer=her needs one number from the env's {name} for each pair of goals, on an env that "
                f"has only been reset. That failed with {type(error).__name__}: {error}"
            ) from None

    def _takes_batches(self, name: str, real: np.ndarray, infos: Infos) -> bool:
        """By a trial in which some goals are met, at a size that no axis of a goal has."""
        count, space = max((6, *real.shape)) + 1, copy.deepcopy(self._space)
        space.seed(0)
        achieved, desired = (np.stack([real, *(space.sample() for _ in range(count - 1))]) for _ in range(2))
        desired[::2] = achieved[::2]
        infos = {key: values[np.arange(count) % len(values)] for key, values in infos.items()}
        wanted = self._by_row(name, achieved, desired, infos)
        try:
            found = np.array(self._methods[name](achieved, desired, infos), float).reshape(count)
        except Exception:
            found = None
        if not (same := found is not None and np.allclose(found, wanted, 1e-5, 1e-6, equal_nan=True)):
            log.info(
                "The env's %s takes one pair of goals at a time. One that takes a batch is faster.", name
            )
        return same


def _has(layer: Any, name: str) -> bool:
    method = getattr(layer, name, None)
    return callable(method) and not getattr(method, "__isabstractmethod__", False)
