"""Gymnasium-Robotics' goal interface for `buffer=her`: rewards for relabelled goals, and their checks."""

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
    """Calls `compute_reward` and `compute_terminated` of a spare env, which is never stepped.

    Every argument has the batch as its first axis. A method is called on whole batches if that gives the same
    results as calling it row by row.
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
            if (shape := _parts(owner).get(DESIRED, self._space).shape) != self._space.shape:
                raise ConfigError(
                    f"The env's {name} is for goals of shape {shape}, and a wrapper, such as a frame stack, "
                    f"makes them {self._space.shape}. With buffer=her, leave the goals as they are."
                )
        self._methods = {name: getattr(owner, name) for name, owner in owners.items()}
        self._batched: dict[str, bool] = {}
        self._ignoring_goal: set[str] = set()
        self._steps = self._mismatches = self._ends_at_goals = 0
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
                self._probe(name, achieved, desired, infos)
        rewards, terminated = (
            (self._call_batched if self._batched[name] else self._call_by_row)(name, achieved, desired, infos)
            for name in _METHODS
        )
        return (np.sign(rewards) if self._clips else rewards).astype(np.float32), terminated.astype(bool)

    def _call_batched(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        # The env may edit these copies.
        goals = (each.astype(self._space.dtype) for each in (achieved, desired))
        return np.array(self._methods[name](*goals, infos), float).reshape(len(achieved))

    def _call_by_row(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        goals = (each.astype(self._space.dtype) for each in (achieved, desired))
        each = [{key: values[row] for key, values in infos.items()} for row in range(len(achieved))]
        return np.array(list(map(self._methods[name], *goals, each)), float).reshape(len(achieved))

    def _probe(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> None:
        """Finds out whether a method takes batches, and whether it reads the desired goal.

        The trial has one real pair of goals and some random pairs. Its batch size differs from every axis of
        a goal, so that a wrong broadcast shows.
        """
        count, space = max((15, *achieved.shape[1:])) + 1, copy.deepcopy(self._space)
        space.seed(0)
        achieved, desired = (
            np.stack([real[0], *(space.sample() for _ in range(count - 1))]) for real in (achieved, desired)
        )
        if isinstance(space, spaces.Box) and not space.is_bounded():  # An unbounded Box samples only near 0.
            desired[1::2] = (desired[1::2] * 1000).clip(space.low, space.high)
        # The first half of the pairs meet their goals, and the second half do not.
        pairs = np.concatenate([achieved, achieved]), np.concatenate([achieved, desired])
        infos = {key: values[np.arange(2 * count) % count % len(values)] for key, values in infos.items()}
        results, errors = {}, []
        for call in (self._call_by_row, self._call_batched):
            try:
                results[call] = call(name, *pairs, infos)
            except Exception as error:
                errors.append(error)
        if not results:
            raise _unusable(name, errors[0])
        wanted, *others = results.values()
        alike = all(np.allclose(other, wanted, 1e-5, 1e-6, equal_nan=True) for other in others)
        self._batched[name] = self._call_batched in results and alike
        if not self._batched[name]:
            log.info(
                "The env's %s takes one pair of goals at a time. One that takes a batch is faster.", name
            )
        if np.array_equal(wanted[:count], wanted[count:]):
            self._ignoring_goal.add(name)

    def check(
        self,
        achieved: np.ndarray,
        desired: np.ndarray,
        infos: Infos,
        rewards: np.ndarray,
        terminated: np.ndarray,
    ) -> np.ndarray:
        """Compares both methods with real steps. Returns which steps terminated by reaching their goal."""
        if not self._steps:
            self._first_reward = rewards[0]
        computed, reached = self(achieved, desired, infos)
        wrong = np.flatnonzero(
            ~(abs(computed - rewards) <= 1e-4 + 1e-3 * abs(computed)) | (reached & ~terminated)
        )
        self._steps, self._mismatches = self._steps + len(rewards), self._mismatches + len(wrong)
        if len(wrong) and self._mismatches > 2 + _RARE * self._steps:
            at = wrong[0]
            raise ConfigError(
                f"The env's step gave reward={rewards[at]:g} and terminated={terminated[at]}, where its "
                f"{_REWARD} and {_TERMINATED} give {computed[at]:g} and {reached[at]}. buffer=her needs them "
                "to agree, from the goals and buffer.info_keys alone. A wrapper that changes goals or "
                "rewards must define them too."
            )
        if _REWARD in self._ignoring_goal:
            # Such a reward makes sense only as a fixed cost for each step, until the goal ends the episode.
            if _TERMINATED in self._ignoring_goal or (rewards != self._first_reward).any():
                raise ConfigError(
                    f"The env's {_REWARD} gives the same whatever its {DESIRED}, so buffer=her cannot value "
                    "another goal. Compute it from its two goals, not from the env's state or a success flag."
                )
        elif _TERMINATED in self._ignoring_goal and not self._stays_at_goals:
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
