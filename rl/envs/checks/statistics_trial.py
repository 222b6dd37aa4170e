"""Finding out by trial whether a wrapper keeps running statistics.

A copy of the wrapper plays made-up episodes that differ only in the values of their distant past. Frame
stacks forget those, counters never read them, and a curriculum's thresholds make jumps. Only statistics give
a slightly other output for each slightly other past.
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
from rl.envs.wrapper_stack import is_known, layers
from rl.state.global_streams import Kept
from rl.state.memento import Memento, undone

_EPISODE, _FIRST_LOOK, _PAST, _PRESENT = 20, 4, 2000, 100  # In steps.
_PATIENCE = 0.5  # Seconds. A slow wrapper gets a shorter past.
_SMALL, _LARGE = (0.01, 0.02, 0.03), (10.0, 20.0, 30.0)  # Only a large one moves a running maximum.


def running_in(layer: Any, rewards: bool = True) -> str | None:
    """Which of "observation" and "reward" it changes by such statistics. The env itself is never played."""
    if not hasattr(layer, "env") or is_known(layer):
        return None
    for what in ("observation", "reward") if rewards else ("observation",):
        # It may need more of its env than made-up steps.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if _remembers(layer, what) and _depends_on_the_past(layer, what):
                return what
    return None


def _remembers(layer: Any, what: str) -> bool:
    """A first look, which spares most wrappers the long trial. One that only sums rewards is among those."""
    one, other = (_Trial(layer, what, shift, _FIRST_LOOK, 0) for shift in (_SMALL[0], _LARGE[-1]))
    passes_on = what == "reward" and _alike(one.outputs, one.paid)
    return one.state != other.state and not passes_on


def _depends_on_the_past(layer: Any, what: str) -> bool:
    for shifts in (_SMALL, _LARGE) if what == "observation" else (_SMALL,):
        trials = [first := _Trial(layer, what, shifts[0], _PAST, _PRESENT, _PATIENCE)]
        for shift in shifts[1:]:
            trials.append(_Trial(layer, what, shift, first.past, _PRESENT))
            if any(_alike(a.outputs, b.outputs) for a, b in itertools.combinations(trials, 2)):
                break
        else:  # Unless it never gives the same twice.
            return _alike(first.outputs, _Trial(layer, what, shifts[0], first.past, _PRESENT).outputs)
    return False


class _Trial:
    """`outputs` are the wrapper's last observations or rewards, after `past` steps with shifted values."""

    def __init__(
        self, layer: Any, what: str, shift: float, past: int, present: int, patience: float = np.inf
    ) -> None:
        script, outputs, self.paid = _Script(layer.env, what, shift), [], []
        with Kept(), undone(layer):
            wrapper, ended, deadline = _copy_around(layer, script), True, time.monotonic() + patience
            action, count = _action(layer), 0
            while count < past + present:
                if ended:
                    wrapper.reset()
                if time.monotonic() > deadline:
                    past = min(past, count)
                script.is_past = count < past
                observation, reward, terminated, truncated, _ = wrapper.step(copy.deepcopy(action))
                ended, count = any(flag.any() for flag in _arrays((terminated, truncated))), count + 1
                if count > past + present - _EPISODE:
                    outputs += _arrays(observation if what == "observation" else reward)
                    self.paid += _arrays(script.reward)
            self.state = Memento(wrapper, but=[script], foreign=True).numbers()
        self.outputs, self.past = outputs, past


class _Script:
    """Stands in for an env, a vector env or a parallel env. It shows that env's data, and runs none of it."""

    def __init__(self, env: Any, what: str, shift: float) -> None:
        self._env, self._shift = env, shift if what == "reward" else 0.0
        self.unwrapped, self.np_random, self.is_past = self, np.random.default_rng(0), True
        self._count = self._clock = 0
        self._team = list(env.possible_agents) if callable(env.observation_space) else None
        self._shape = (env.num_envs,) if hasattr(type(env), "num_envs") or "num_envs" in vars(env) else ()
        self.agents = self._team
        own = {agent: env.observation_space(agent) for agent in self._team or ()}
        layout = Layout(spaces.Dict(own) if self._team else env.observation_space)
        self._observations = {
            is_past: _made_up(layout, shift if is_past and what == "observation" else 0.0)
            for is_past in (True, False)
        }

    def __getattr__(self, name: str) -> Any:
        value = getattr(next((own for own in layers(self._env) if hasattr(own, name)), None), name)
        return value if not callable(value) or name.endswith("_space") else lambda *_, **__: None

    def _each(self, value: Any) -> Any:
        if self._team:
            return dict.fromkeys(self._team, value)
        return np.full(self._shape, value) if self._shape else value

    def _observation(self) -> Any:
        every = self._observations[self.is_past]
        return copy.deepcopy(every[self._count % len(every)])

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


def _made_up(layout: Layout, shift: float) -> list[Any]:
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

    return [layout.join([values(leaf.space) for leaf in layout.leaves]) for _ in range(_FIRST_LOOK + 1)]


def _sample(space: Any) -> Any:
    own = copy.deepcopy(space)
    own.seed(0)
    return own.sample()


def _action(layer: Any) -> Any:
    if callable(layer.action_space):
        return {agent: _sample(layer.action_space(agent)) for agent in layer.env.possible_agents}
    return _sample(layer.action_space)


def _copy_around(layer: Any, script: _Script) -> Any:
    made = object.__new__(type(layer))
    memo = {id(inner): script for inner in (layer.env, *layers(layer.env))} | {id(layer): made}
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
