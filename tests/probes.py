"""Tiny envs whose right answers are known, and envs that misbehave on purpose. No torch here."""

import copy
import ctypes
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)
SPACES = {
    "box": spaces.Box(np.float32([[-1, 2], [0, -30]]), np.float32([[1, 6], [0.1, -10]])),
    "unit": UNIT,
    "scalar": spaces.Box(0.1, 0.7, (), np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "integers": spaces.Box(-3, 3, (2,), np.int32),
    "image": spaces.Box(0, 255, (16, 16, 3), np.uint8),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 4], [3, 2]], start=[[0, 5], [-1, 0]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "text": spaces.Text(4),
}
SPACES["tuple"] = spaces.Tuple([SPACES["discrete"], SPACES["box"]])
SPACES["dict"] = spaces.Dict({key: SPACES[key] for key in ("image", "tuple", "multi_discrete", "scalar")})


class Sampler(gymnasium.Env):
    """Random values of any spaces. It insists on valid actions, and echoes each in its info."""

    def __init__(self, observations="unit", actions="unit", longest=5):
        self.observation_space = copy.deepcopy(
            SPACES[observations] if type(observations) is str else observations
        )
        self.action_space = SPACES[actions] if type(actions) is str else actions
        self.longest = longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.left = int(self.np_random.integers(1, self.longest + 1))
        return self.observation_space.sample(), {"length": self.left, **(options or {})}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.left > 0, "stepped after its end"
        self.left -= 1
        ending = int(self.np_random.integers(1, 4)) if self.left == 0 else 0
        reward = self.np_random.normal()
        return self.observation_space.sample(), reward, bool(ending & 1), bool(ending & 2), {"echo": [action]}


class Clock(gymnasium.Env):
    """Shows the step count and pays 1 a step. It ends after `length` steps, in the given way."""

    metadata = {"render_modes": ["ansi"], "render_fps": 5}  # noqa: RUF012
    render_mode = "ansi"

    def __init__(self, length=3, ending="terminated", actions="unit", hidden=False):
        self.observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = SPACES[actions]
        self.length, self.ending, self.hidden = length, ending, hidden

    def observe(self):
        return np.float32([0 if self.hidden else self.time])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time >= self.length
        return (
            self.observe(),
            1.0,
            over and self.ending != "truncated",
            over and self.ending != "terminated",
            {},
        )

    def render(self):
        return f"time {self.time}"

    def plus(self, a, b=0):
        return self.length + a + b

    def modules(self):
        return list(sys.modules)


class LongOrShort(Clock):
    """An episode's length, which is its return, is 1 or 20 by the toss of its seed."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.choice([1, 20]))
        return result


class Guess(gymnasium.Env):
    """One step. The best action is a fixed one for each of the two observations."""

    def __init__(self, actions="unit"):
        self.observation_space, self.action_space = spaces.Discrete(2), copy.deepcopy(SPACES[actions])
        self.action_space.seed(3)
        self.best = [self.action_space.sample() for _ in range(2)]

    def miss(self, side, action):
        if isinstance(self.action_space, spaces.Box):
            return float(
                np.abs((action - self.best[side]) / (self.action_space.high - self.action_space.low)).mean()
            )
        return float(np.mean(action != self.best[side]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.side, -self.miss(self.side, action), True, False, {}


class Faulty(Clock):
    """Misbehaves at its `at`-th step. With `once`, only the first env to claim that file does."""

    def __init__(self, fault="raise", at=2, once=None, length=100, actions="unit"):
        super().__init__(length, actions=actions)
        self.fault, self.at, self.once, self.steps = fault, at, once, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps != self.at or not self._claims():
            return observation, reward, *rest
        match self.fault:
            case "raise":
                raise KeyError("the simulator broke")
            case "sys_exit":
                sys.exit(7)
            case "exit":
                os._exit(7)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(60)
            case "hang_with_gil":
                ctypes.PyDLL(None).sleep(60)
            case "nan_observation":
                observation = np.float32([np.nan])
            case "nan_reward":
                reward = np.nan
            case "huge_reward":
                reward = 3e38
            case "negative":
                observation = -observation
            case "float64":
                observation = observation.astype(np.float64)
            case "unseeded":
                reward = time.perf_counter()
        return observation, reward, *rest

    def _claims(self):
        try:
            if self.once is not None:
                Path(self.once).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


class Uneven(gymnasium.Env):
    """Its episodes end at random, in both ways. Now and then it is slow, or gives an info."""

    def __init__(self, dtype=np.float32, fault=None):
        self.observation_space, self.action_space = spaces.Box(-9, 9, (2,), dtype), UNIT
        self.dtype, self.fault, self.steps = dtype, fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, self.dtype), {}

    def step(self, action):
        self.steps += 1
        draws = self.np_random.random(5)
        if draws[0] < 0.004:
            time.sleep(0.004)
        observation, reward = (draws[3:] + 4 * action).astype(self.dtype), float(action[0]) / 3
        if self.steps == 150 and self.fault:
            observation, reward = self.fault(observation, reward)
        info = {"is_success": True} if draws[1] < 0.005 else {}
        return observation, reward, bool(draws[1] < 0.05), bool(draws[2] < 0.05), info


class Drifting(Clock):
    """Its state outlives an episode."""

    total = 0

    def observe(self):
        return np.float32([self.total + self.np_random.random()])

    def step(self, action):
        self.total += 1
        return super().step(action)


class DriftingWithState(Drifting):
    def state_dict(self):
        return {"total": self.total, "time": self.time}

    def load_state_dict(self, state):
        self.total, self.time = state["total"], state["time"]


class Counting(Clock):
    """Its state is in an iterator, which no checkpoint can hold."""

    def __init__(self, length):
        super().__init__(length)
        self.numbers = itertools.count()

    def observe(self):
        return np.float32([next(self.numbers)])


class ReadsFile(Clock):
    def __init__(self, path):
        super().__init__(int(Path(path).read_text()))


class Signalling(gymnasium.Wrapper):
    """CartPole or Pendulum, whose `at`-th step sends a signal to the run, once."""

    def __init__(self, id, at, once, pid, sticks=False):
        super().__init__(gymnasium.make(id))
        self.at, self.once, self.pid, self.sticks, self.steps = at, once, pid, sticks, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.at and Faulty._claims(self):
            os.kill(self.pid, signal.SIGTERM)
            time.sleep(60 * self.sticks)
        return super().step(action)


for kind in (Sampler, Clock, LongOrShort, Guess, Faulty, Drifting, DriftingWithState, Counting, ReadsFile):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}")
gymnasium.register("Signalling-v0", lambda inner, **rest: Signalling(inner, **rest))
