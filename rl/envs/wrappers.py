"""Wrappers for single-agent envs, and `frame_stack`, which recognises Gymnasium's frame stack."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from rl.core.errors import ArgumentError, ConfigError
from rl.core.layout import Layout
from rl.core.spaces import MASK, flat_mask, mask_size
from rl.core.spec import FrameStack


class WithActionMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes {"action_mask": ..., "observation": ...}, from `info["action_mask"]` or `action_masks()`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not (size := mask_size(env.action_space)):
            raise ConfigError(f"An action mask needs choices, and the env's actions are {env.action_space}.")
        self.observation_space = spaces.Dict(
            {MASK: spaces.MultiBinary(size), "observation": env.observation_space}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._masked(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._masked(observation, info), *outcome, info

    def _masked(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        if MASK not in info and not self.has_wrapper_attr("action_masks"):
            raise ConfigError(f"The env has neither info[{MASK!r}] nor an action_masks method.")
        mask = info[MASK] if MASK in info else self.get_wrapper_attr("action_masks")()
        return {MASK: flat_mask(mask), "observation": observation}


class Hidden(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Shows only the `shown` entries of a vector."""

    def __init__(self, env: gymnasium.Env[Any, Any], shown: Sequence[int]) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self._shown = list(shown)
        self.observation_space = spaces.Box(
            whole.low[self._shown], whole.high[self._shown], dtype=whole.dtype
        )

    def observation(self, observation: Any) -> Any:
        return observation[self._shown]


class Split(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Turns a vector into a Dict. `entries` has each entry's name, with its places in the vector."""

    def __init__(self, env: gymnasium.Env[Any, Any], entries: Mapping[str, Sequence[int]]) -> None:
        super().__init__(env)
        whole = env.observation_space
        if not isinstance(whole, spaces.Box) or len(whole.shape) != 1:
            raise ConfigError(f"Split takes a vector apart, and the env shows {whole}.")
        size = len(whole.low)
        for name, places in entries.items():
            if not (isinstance(places, Sequence) and places and all(p in range(size) for p in places)):
                raise ArgumentError(
                    f"entries.{name} must be a list of places from 0 to {size - 1}: {places}."
                )
        self._entries = {name: np.array(places, int) for name, places in entries.items()}
        dtype: Any = whole.dtype
        self.observation_space = spaces.Dict(
            {
                name: spaces.Box(whole.low[at], whole.high[at], dtype=dtype)
                for name, at in self._entries.items()
            }
        )

    def observation(self, observation: Any) -> Any:
        return {name: observation[places] for name, places in self._entries.items()}


class Bookkeeping(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A base for wrappers that only record. They change no step, and keep nothing between episodes."""


class Copies(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies observations and actions, for an env that reuses or writes into them.

    This wrapper has no state, and `layers` skips it.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, *rest = self.env.reset(seed=seed, options=options)
        return _copy(observation), *rest

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(_copy(action))
        return _copy(observation), *rest

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, (np.ndarray, np.generic)) else copy.deepcopy(value)


# These wrappers keep an observation or an action for a later step without copying it.
_KEEP_REFERENCES = (
    *(wrappers.FrameStackObservation, wrappers.DelayObservation, wrappers.MaxAndSkipObservation),
    *(wrappers.StickyAction, wrappers.RepeatAction),
)


def with_copies(env: Any) -> Any:
    """The same env, with `Copies` put inside each of Gymnasium's wrappers that needs them."""
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, _KEEP_REFERENCES) and not isinstance(layer.env, Copies):
            layer.env = Copies(layer.env)
        layer = layer.env
    return env


class FlatActions(gymnasium.ActionWrapper[Any, Any, Any]):
    """Takes a Dict or Tuple action as one flat vector, which is how a policy gives it."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._layout = Layout(env.action_space)
        size = sum(math.prod(leaf.space.shape or ()) for leaf in self._layout.leaves)
        self.action_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.metadata = env.metadata | {"nested_actions": env.action_space}

    def action(self, action: Any) -> Any:
        return self._layout.from_flat(action)


# These wrappers leave observations unchanged, and step the env once for each of their steps.
_TRANSPARENT = (
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, gymnasium.RewardWrapper),
    *(wrappers.RecordEpisodeStatistics, gymnasium.ActionWrapper, Bookkeeping),
)


def frame_stack(env: gymnasium.Env[Any, Any]) -> FrameStack | None:
    """The env's frame stack, if a buffer can rebuild its observations from single frames."""
    field = "observation"
    while isinstance(env, (*_TRANSPARENT, WithActionMask)):
        field += "['observation']" * isinstance(env, WithActionMask)
        env = env.env
    if type(env) is not wrappers.FrameStackObservation or env.stack_size < 2 or env.padding_type == "_custom":
        return None
    zeros = env.padding_type == "zero"
    if zeros and not (isinstance(env.padding_value, np.ndarray) and not env.padding_value.any()):
        return None
    return FrameStack(field, env.stack_size, zeros)
