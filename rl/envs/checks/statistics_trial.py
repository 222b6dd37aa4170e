"""Finds out by trial whether a wrapper keeps running statistics.

Copies of the wrapper play synthetic episodes that differ only in the values of their distant past. A frame
stack forgets that past, a counter never reads it, and a curriculum with thresholds changes in jumps. Only
running statistics give a slightly different output for each slightly different past.
"""

import contextlib
import copy
import itertools
import time
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from gymnasium import spaces

from rl.core.layout import Layout
from rl.envs.checks.api import as_array
from rl.envs.checks.side_effects import SideEffect, call_without_side_effects
from rl.envs.wrapper_stack import is_known, layers
from rl.state.random_streams import global_streams_kept
from rl.state.rollback import Rollback, undone
from rl.system.authorship import is_users

_EPISODE, _SHORT_PAST, _PAST, _PRESENT = 20, 4, 2000, 100  # In steps.
_TIME_BUDGET = 1.0  # Seconds. A slow wrapper gets a shorter past.
_SMALL, _LARGE = (0.01, 0.02, 0.03), (10.0, 20.0, 30.0)  # Only a large shift moves a running maximum.


def running_in(layer: Any, rewards: bool = True) -> str | None:
    """Returns "observation" or "reward" if the wrapper changes it by running statistics.

    The real env never runs. A wrapper that writes anywhere, such as a recorder, is stopped first, and passes.
    """
    if not hasattr(layer, "env") or is_known(layer):
        return None
    if hasattr(type(layer), "__del__") and is_users(layer.__del__.__module__):
        return None  # A copy's finaliser could write, or close a file that the real wrapper uses.
    for what in ("observation", "reward") if rewards else ("observation",):
        # A wrapper that needs more than synthetic steps may raise, and then passes.
        with contextlib.suppress(Exception, SideEffect), warnings.catch_warnings(action="ignore"):
            if _remembers(layer, what) and _depends_on_the_past(layer, what):
                return what
    return None


def _remembers(layer: Any, what: str) -> bool:
    """A short trial: does the wrapper's state depend on the values? Most wrappers need no long trial.

    A wrapper that only sums the rewards, and passes them on unchanged, needs none either.
    """
    one, other = (_Trial(layer, what, shift, _SHORT_PAST, 0) for shift in (_SMALL[0], _LARGE[-1]))
    passes_on = what == "reward" and _alike(one.outputs, one.given_rewards)
    return one.state != other.state and not passes_on


def _depends_on_the_past(layer: Any, what: str) -> bool:
    for shifts in (_SMALL, _LARGE) if what == "observation" else (_SMALL,):
        trials = [first := _Trial(layer, what, shifts[0], _PAST, _PRESENT, _TIME_BUDGET)]
        for shift in shifts[1:]:
            trials.append(_Trial(layer, what, shift, first.past, _PRESENT))
            if any(_alike(a.outputs, b.outputs) for a, b in itertools.combinations(trials, 2)):
                break
        else:  # Every past gave a different output. A random wrapper does that too, so repeat one trial.
            return _alike(first.outputs, _Trial(layer, what, shifts[0], first.past, _PRESENT).outputs)
    return False


class _Trial:
    """`outputs` are the wrapper's last observations or rewards, after `past` steps with shifted values."""

    def __init__(
        self, layer: Any, what: str, shift: float, past: int, present: int, seconds: float = np.inf
    ) -> None:
        synthetic, outputs, self.given_rewards = _SyntheticEnv(layer.env, what, shift), [], []
        with global_streams_kept(), undone(layer):
            wrapper, ended, deadline = _copy_around(layer, synthetic), True, time.monotonic() + seconds
            action, count = _action(layer), 0
            while count < past + present:
                if ended:
                    call_without_side_effects(wrapper.reset)
                if time.monotonic() > deadline:
                    past = min(past, count)
                synthetic.is_past = count < past
                step = call_without_side_effects(wrapper.step, copy.deepcopy(action))
                observation, reward, terminated, truncated, _ = step
                ended, count = any(flag.any() for flag in _arrays((terminated, truncated))), count + 1
                if count > past + present - _EPISODE:
                    outputs += _arrays(observation if what == "observation" else reward)
                    self.given_rewards += _arrays(synthetic.reward)
            self.state = Rollback(wrapper, but=[synthetic], foreign=True).numbers()
        self.outputs, self.past = outputs, past


class _SyntheticEnv:
    """Replaces an env, vector env or parallel env. It shows that env's attributes, and runs no method."""

    def __init__(self, env: Any, what: str, shift: float) -> None:
        self._env, self._shift = env, shift if what == "reward" else 0.0
        self.unwrapped, self.np_random, self.is_past = self, np.random.default_rng(0), True
        self._count = self._clock = 0
        self._team = list(env.possible_agents) if callable(env.observation_space) else None
        self._shape = (env.num_envs,) if hasattr(type(env), "num_envs") or "num_envs" in vars(env) else ()
        self.agents = self._team
        by_agent = {agent: env.observation_space(agent) for agent in self._team or ()}
        layout = Layout(spaces.Dict(by_agent) if self._team else env.observation_space)
        self._observations = {
            is_past: _synthetic_observations(layout, shift if is_past and what == "observation" else 0.0)
            for is_past in (True, False)
        }

    def __getattr__(self, name: str) -> Any:
        owner = next((layer for layer in layers(self._env) if hasattr(layer, name)), None)
        if owner is None and not name.startswith("_"):
            return 0.0  # The real env may first set this attribute in `reset`.
        value = getattr(owner, name)
        return value if not callable(value) or name.endswith("_space") else lambda *_, **__: None

    def _each(self, value: Any) -> Any:
        if self._team:
            return dict.fromkeys(self._team, value)
        return np.full(self._shape, value) if self._shape else value

    def _observation(self) -> Any:
        every = self._observations[self.is_past]
        observation = every[self._count % len(every)]
        return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)

    def _info(self) -> Any:
        return {agent: defaultdict(float) for agent in self._team} if self._team else defaultdict(float)

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        self._clock = 0
        return self._observation(), self._info()

    def step(self, action: Any) -> Any:
        self._count, self._clock = self._count + 1, self._clock + 1
        shift = self._shift * self.is_past
        self.reward = self._each((self._count % 7 * 0.37 - 0.6) * (1 + shift) + shift)
        flags = self._each(False), self._each(self._clock >= _EPISODE)
        return self._observation(), copy.copy(self.reward), *flags, self._info()


def _synthetic_observations(layout: Layout, shift: float) -> list[Any]:
    random = np.random.default_rng(0)

    def values(space: Any) -> Any:
        if not isinstance(space, spaces.Box):
            return _sample(space)
        low, high = (bound.astype(float) for bound in (space.low, space.high))
        low = np.where(low < -1e6, np.minimum(high, 1) - 2, low)
        drawn = random.uniform(low, np.where(high > 1e6, np.maximum(low, -1) + 2, high))
        if space.dtype.kind == "f":
            return np.asarray(drawn * (1 + shift) + shift, space.dtype)
        return np.asarray((drawn + low) // 2 + (shift * 100 if shift < 1 else shift), space.dtype)

    return [layout.join([values(leaf.space) for leaf in layout.leaves]) for _ in range(_SHORT_PAST + 1)]


def _sample(space: Any) -> Any:
    seeded = copy.deepcopy(space)
    seeded.seed(0)
    return seeded.sample()


def _action(layer: Any) -> Any:
    if callable(layer.action_space):
        return {agent: _sample(layer.action_space(agent)) for agent in layer.env.possible_agents}
    return _sample(layer.action_space)


def _copy_around(layer: Any, synthetic: _SyntheticEnv) -> Any:
    made = object.__new__(type(layer))
    memo = {id(inner): synthetic for inner in (layer.env, *layers(layer.env))} | {id(layer): made}
    for name, value in vars(layer).items():
        try:
            vars(made)[name] = copy.deepcopy(value, memo)
        except Exception:  # A lock or an open file.
            vars(made)[name] = value
    return made


def _arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, (dict, tuple)):
        return [a for item in (value.values() if isinstance(value, dict) else value) for a in _arrays(item)]
    return [as_array(value).astype(float)]


def _alike(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(one, other, strict=True))
