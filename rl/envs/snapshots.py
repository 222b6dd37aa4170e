"""Saving an env in mid-episode, without pickling it."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from rl.core.layout import Layout
from rl.envs.teams import as_gymnasium
from rl.envs.wrappers import WithActionMask, frame_stack

_LONGEST_REPLAY = 100_000  # Steps. The record of an endless episode would otherwise grow for ever.

_HARMLESS = (
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.ClipAction, wrappers.RescaleAction, wrappers.FlattenObservation, wrappers.ClipReward),
    *(wrappers.RecordEpisodeStatistics, WithActionMask),
)

Snapshot = dict[str, Any] | None


class Restore:
    """A reset option: each env takes the snapshot filed under the seed that it is reset with."""

    def __init__(self, snapshots: dict[int, Snapshot]) -> None:
        self.snapshots = snapshots


class Restorable(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Uses the env's own `state_dict` and `load_state_dict` if it has them.

    Otherwise it notes the random state at each reset and the actions since, and restores by playing
    them again. The result counts as exact if the last step and the random state come out the same.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._native = _saves_itself(env)
        self._seed: int | None = None
        self._random_at_reset: Any = None
        self._actions: list[Any] | None = None
        self._last: tuple[Any, ...] = ()
        self._next_reset: dict[str, Any] | None = None
        self.restored_exactly = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options and "restore" in options and seed is not None:
            return self._restore(options["restore"].snapshots[seed], seed)
        if seed is None:
            self._random_at_reset = self.np_random.bit_generator.state
        else:
            self._seed, self._random_at_reset = seed, None
        self._actions, self._next_reset = None if self._native else [], None
        self._last = self.env.reset(seed=seed, options=options)
        return self._last

    def step(self, action: Any) -> Any:
        if self._next_reset is not None:  # Stands in for the vector env's autoreset.
            observation, info = self.reset(**self._next_reset)
            return observation, 0.0, False, False, info
        if self._actions is not None:
            self._actions.append(action.copy() if type(action) is np.ndarray else action)
            if len(self._actions) > _LONGEST_REPLAY:
                self._actions = None
        self._last = self.env.step(action)
        return self._last

    def take_snapshot(self) -> Snapshot:
        if not self._last or (self._actions is None and not self._native):
            return None
        if self._next_reset is not None:
            return self._restored
        snapshot = {
            "seed": self._seed,
            "random": self.np_random.bit_generator.state,
            "finished": len(self._last) == 5 and bool(self._last[2] or self._last[3]),
        }
        if self._native:
            clocks = [limit._elapsed_steps for limit in self._time_limits()]
            return snapshot | {"state": self.env.get_wrapper_attr("state_dict")(), "clocks": clocks}
        return snapshot | {
            "random_at_reset": self._random_at_reset,
            "actions": np.array(self._actions),
            "observation": self._fingerprint(),
        }

    def _restore(self, snapshot: Snapshot, spare_seed: int) -> Any:
        self.restored_exactly = False
        if snapshot is not None:
            with contextlib.suppress(Exception):  # A replay that went astray may break the env's rules.
                self.restored_exactly = self._load(snapshot)
        if snapshot is None or not self.restored_exactly:
            self.reset(seed=spare_seed)
            self._restored, self._next_reset = None, {"seed": spare_seed}
        elif snapshot["finished"]:
            self._restored, self._next_reset = snapshot, {}
        return self._last[0], {}

    def _load(self, snapshot: dict[str, Any]) -> bool:
        self.reset(seed=snapshot["seed"])
        if "state" in snapshot:
            self.env.get_wrapper_attr("load_state_dict")(snapshot["state"])
            self.np_random.bit_generator.state = snapshot["random"]
            for limit, clock in zip(self._time_limits(), snapshot["clocks"], strict=True):
                limit._elapsed_steps = clock
            return True
        if snapshot["random_at_reset"] is not None:
            self.np_random.bit_generator.state = snapshot["random_at_reset"]
            self.reset()
        for action in np.array(snapshot["actions"]):
            self.step(action)
        same_random = repr(self.np_random.bit_generator.state) == repr(snapshot["random"])
        # Running statistics outlive the episode, even where this step does not show it.
        normalizes = self.has_wrapper_attr("return_rms") or self.has_wrapper_attr("obs_rms")
        return same_random and not normalizes and bool(self._fingerprint() == snapshot["observation"])

    def _fingerprint(self) -> str:
        parts = [*Layout(self.observation_space).split(self._last[0]), *self._last[1:-1]]
        return hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in parts)).hexdigest()

    def _time_limits(self) -> Iterator[wrappers.TimeLimit[Any, Any]]:
        env = self.env
        while isinstance(env, gymnasium.Wrapper):
            if isinstance(env, wrappers.TimeLimit):
                yield env
            env = env.env


def _saves_itself(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether it has a `state_dict`, and no wrapper around that which may hold state of its own."""
    while not (hasattr(env, "state_dict") and hasattr(env, "load_state_dict")):
        if not isinstance(env, _HARMLESS):
            return False
        env = env.env
    return True


def restorable(make: Any) -> Any:
    """`make()`, wrapped for training. What is no env is passed on, for the vector env to refuse."""
    env = as_gymnasium(make())
    if not isinstance(env, gymnasium.Env):
        return env
    wrapped = Restorable(env)
    wrapped.metadata = env.metadata | {"frame_stack": frame_stack(env)}
    return wrapped
