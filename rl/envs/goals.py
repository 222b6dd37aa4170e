"""Gymnasium-Robotics' goal interface, for whole batches of goals, and the checks that an env keeps to it."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.core.errors import ConfigError
from rl.core.spaces import GOALS
from rl.envs.wrapper_stack import layers

log = logging.getLogger(__name__)

ACHIEVED, DESIRED = GOALS
_METHODS = _REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_RARE = 1e-5  # The share of steps that rounding to float32 may move across a goal's threshold.
Infos = Mapping[str, np.ndarray]


class GoalRules:
    """The reward and termination of an env that is kept for this alone. It is never stepped.

    Every argument has the batch as its first axis. A method gets whole batches if the results stay the same.
    """

    def __init__(self, env: Any, clips_rewards: bool = False) -> None:
        self._env, self._clips, parts = env, clips_rewards, _parts(env)
        if "team" in env.metadata:
            raise ConfigError("buffer=her is for one agent, and the env has a team. Use buffer=uniform.")
        owners = {name: next((e for e in layers(env) if _has(e, name)), None) for name in _METHODS}
        lacking = [f"observation[{key!r}]" for key in GOALS if key not in parts]
        lacking += [f"{name}({ACHIEVED}, {DESIRED}, info)" for name, owner in owners.items() if owner is None]
        if lacking:
            raise ConfigError(
                "buffer=her needs Gymnasium-Robotics' goal interface, and the env lacks "
                f"{', '.join(lacking)}. Add that, or use buffer=uniform."
            )
        self._space = parts[DESIRED]
        if self._space.shape is None or parts[ACHIEVED].shape != self._space.shape:
            raise ConfigError(
                "buffer=her puts achieved goals in the place of desired ones, so both must be one array of "
                f"the same shape. They are in {parts[ACHIEVED]} and {self._space}."
            )
        for name, owner in owners.items():
            if (own := _parts(owner).get(DESIRED, self._space).shape) != self._space.shape:
                raise ConfigError(
                    f"The env's {name} is for goals of shape {own}, and a wrapper, such as a frame stack, "
                    f"makes them {self._space.shape}. With buffer=her, leave the goals as they are."
                )
        self._methods = {name: getattr(owner, name) for name, owner in owners.items()}
        self._batched: dict[str, bool] = {}
        self._ignore_the_goal: set[str] = set()
        self._steps = self._misses = self._ends_at_goals = 0
        self._stays_at_goals, self._first_reward = False, np.nan
        env.reset(seed=0)

    def close(self) -> None:
        self._env.close()

    def __call__(
        self, achieved: np.ndarray, desired: np.ndarray, infos: Infos
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations."""
        for name in _METHODS:
            if name not in self._batched:
                self._try_out(name, achieved, desired, infos)
        rewards, terminated = (
            (self._at_once if self._batched[name] else self._by_row)(name, achieved, desired, infos)
            for name in _METHODS
        )
        return (np.sign(rewards) if self._clips else rewards).astype(np.float32), terminated.astype(bool)

    def _at_once(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        goals = (each.astype(self._space.dtype) for each in (achieved, desired))  # Copies, which it may edit.
        return np.array(self._methods[name](*goals, infos), float).reshape(len(achieved))

    def _by_row(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        goals = (each.astype(self._space.dtype) for each in (achieved, desired))
        each = [{key: values[row] for key, values in infos.items()} for row in range(len(achieved))]
        return np.array(list(map(self._methods[name], *goals, each)), float).reshape(len(achieved))

    def _try_out(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> None:
        """On a real pair of goals and random ones, at a batch size that no axis of a goal has."""
        count, space = max((15, *achieved.shape[1:])) + 1, copy.deepcopy(self._space)
        space.seed(0)
        achieved, desired = (
            np.stack([real[0], *(space.sample() for _ in range(count - 1))]) for real in (achieved, desired)
        )
        if isinstance(space, spaces.Box) and not space.is_bounded():  # Its samples all lie near 0.
            desired[1::2] = (desired[1::2] * 1000).clip(space.low, space.high)
        pairs = np.concatenate([achieved, achieved]), np.concatenate([achieved, desired])  # Met, and not.
        infos = {key: values[np.arange(2 * count) % count % len(values)] for key, values in infos.items()}
        results, errors = {}, []
        for call in (self._by_row, self._at_once):
            try:
                results[call] = call(name, *pairs, infos)
            except Exception as error:
                errors.append(error)
        if not results:
            raise _unusable(name, errors[0])
        wanted, *others = results.values()
        alike = all(np.allclose(other, wanted, 1e-5, 1e-6, equal_nan=True) for other in others)
        self._batched[name] = self._at_once in results and alike
        if not self._batched[name]:
            log.info(
                "The env's %s takes one pair of goals at a time. One that takes a batch is faster.", name
            )
        if np.array_equal(wanted[:count], wanted[count:]):
            self._ignore_the_goal.add(name)

    def check(
        self,
        achieved: np.ndarray,
        desired: np.ndarray,
        infos: Infos,
        rewards: np.ndarray,
        terminated: np.ndarray,
    ) -> np.ndarray:
        """Holds the methods against real steps. Returns which of those their goals have terminated."""
        if not self._steps:
            self._first_reward = rewards[0]
        computed, reached = self(achieved, desired, infos)
        wrong = np.flatnonzero(
            ~(abs(computed - rewards) <= 1e-4 + 1e-3 * abs(computed)) | (reached & ~terminated)
        )
        self._steps, self._misses = self._steps + len(rewards), self._misses + len(wrong)
        if len(wrong) and self._misses > 2 + _RARE * self._steps:
            at = wrong[0]
            raise ConfigError(
                f"The env's step gave reward={rewards[at]:g} and terminated={terminated[at]}, where its "
                f"{_REWARD} and {_TERMINATED} give {computed[at]:g} and {reached[at]}. buffer=her needs them "
                "to agree, from the goals and buffer.info_keys alone. A wrapper that changes goals or "
                "rewards must define them too."
            )
        if (
            _REWARD in self._ignore_the_goal
        ):  # Only a fixed cost until the goal ends the episode can be meant.
            if _TERMINATED in self._ignore_the_goal or (rewards != self._first_reward).any():
                raise ConfigError(
                    f"The env's {_REWARD} gives the same whatever its {DESIRED}, so buffer=her cannot value "
                    "another goal. Compute it from its two goals, not from the env's state or a success flag."
                )
        elif _TERMINATED in self._ignore_the_goal and not self._stays_at_goals:
            met = computed == self(achieved, achieved, infos)[0]
            self._stays_at_goals = bool((met & ~terminated).any())
            self._ends_at_goals += int((met & ~reached).sum())
            if self._ends_at_goals > 2 and not self._stays_at_goals:
                raise ConfigError(
                    f"The env's episodes end whenever their goal is met, and its {_TERMINATED} does not say "
                    "so. For buffer=her, compute it from its two goals."
                )
        return reached


def _unusable(name: str, error: Exception) -> ConfigError:
    if isinstance(error, KeyError):
        return ConfigError(
            f"The env's {name} reads info[{error}], which the buffer does not keep. If that is the same for "
            f"any goal, use buffer.info_keys=[{error.args[0]}]. Otherwise compute it from the two goals."
        )
    return ConfigError(
        f"buffer=her needs one number from the env's {name} for each pair of goals, on an env that has only "
        f"been reset. That failed with {type(error).__name__}: {error}"
    )


def _parts(env: Any) -> dict[str, Any]:
    return env.observation_space.spaces if isinstance(env.observation_space, spaces.Dict) else {}


def _has(layer: Any, name: str) -> bool:
    method = getattr(layer, name, None)
    return callable(method) and not getattr(method, "__isabstractmethod__", False)
