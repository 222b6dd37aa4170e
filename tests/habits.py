"""Envs with research code's habits: global random streams, lasting state, odd types. No torch here."""

import collections
import dataclasses
import enum
import itertools
import random
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.probes import UNIT


def draw(source):
    if source == "torch":
        import torch

        return torch.randn(1, dtype=torch.float64).item()
    # Normal deviates come in pairs, so each generator keeps one in reserve.
    return random.gauss(0, 1) if source == "python" else np.random.normal()


class Plain(gymnasium.Env):
    """Episodes of five steps, which pay what `pay` says."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), UNIT
    level = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.time, self.np_random.random()])

    def pay(self):
        return self.level

    def step(self, action):
        self.time += 1
        return self.observe(), self.pay(), self.time == 5, False, {}

    def set_level(self, level, plus=0):
        before, self.level = self.level, float(level + plus)
        return before

    def seed_of(self):
        return self.np_random_seed

    def has_torch(self):
        return "torch" in sys.modules


class Global(Plain):
    """Draws from a global stream `when` it is built, reset, stepped, or only late; or it reseeds them."""

    def __init__(self, source="numpy", when="step", pause=0):
        self.source, self.when, self.pause, self.steps = source, when, pause, 0
        self.level = draw(source) if when == "built" else 0.0

    def reset(self, *, seed=None, options=None):
        if self.when == "reseeds":
            random.seed(0)
            np.random.seed(0)
            if self.source == "torch":
                import torch

                torch.manual_seed(0)
        if self.when in ("reset", "reseeds"):
            self.level = draw(self.source)
        return super().reset(seed=seed)

    def pay(self):
        self.steps += 1
        time.sleep(self.pause)
        drawing = self.when == "step" or (self.when == "late" and self.steps > 8)
        return draw(self.source) if drawing else self.level


class Phase(enum.Enum):
    EASY, HARD = 1, 2


@dataclasses.dataclass
class Curriculum:
    level: int = 0
    phase: Phase = Phase.EASY


TALLY = collections.Counter()


class Lasting(Plain):
    """Keeps one kind of state from episode to episode, which shows only in an episode's last reward."""

    resets = 0

    def __init__(self, kind="counter"):
        self.kind, self.episodes, self.side = kind, 0, False
        self.curriculum, self.recent = Curriculum(), collections.deque(maxlen=3)
        self.private, self.visits = np.random.default_rng(5), collections.defaultdict(int)
        self.dataset = np.arange(100_000.0)
        if kind == "iterator":
            self.numbers = itertools.count()
        if kind == "legacy":
            self.np_random = np.random.RandomState(0)

    def reset(self, *, seed=None, options=None):
        if self.kind == "legacy" and seed is not None:
            self.np_random, seed = np.random.RandomState(seed), None
        return super().reset(seed=seed)

    def pay(self):
        return float(self.lasting()) if self.time == 5 else 0.0

    def lasting(self):
        match self.kind:
            case "counter":
                self.episodes += 1
            case "object":
                self.curriculum.level += 1
                self.curriculum.phase = Phase.HARD
            case "containers":
                self.recent.append(np.float32([len(self.visits)]))
                self.visits[len(self.visits), "cell"] += 1
            case "toggle":
                self.side = not self.side
            case "generator":
                return self.private.random()
            case "iterator":
                return next(self.numbers)
            case "large":
                self.dataset[0] += 1
            case "class":
                Lasting.resets += 1
            case "global":
                TALLY["episodes"] += 1
        kept = self.episodes + self.curriculum.level + self.side + self.dataset[0]
        return kept + np.sum(self.recent)


class SavesTime(Plain):
    """Its own `state_dict` leaves out the level."""

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]


class Boxed(Plain):
    """Gives its reward and flags in a box."""

    def __init__(self, box=lambda value: np.full((1,), value), only=None):
        self.box, self.only, self.level = box, only, 0.5

    def step(self, action):
        observation, *outcome, info = super().step(action)
        named = zip(("reward", "terminated", "truncated"), outcome, strict=True)
        return observation, *(self.box(v) if self.only in (None, n) else v for n, v in named), info


class Informing(Plain):
    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"time": self.time, "pair": [self.time, 0.5], "name": "text", "nested": {"a": 1}}
        return *outcome, info | ({"success": True} if self.time == 5 else {})


class Choosing(Informing):
    action_space = spaces.Discrete(2)


class NoSeed(Plain):
    def reset(self):
        return super().reset()


class NoOptions(Plain):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoInfo(Plain):
    """Its observation has two entries, so it unpacks like a pair."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0]


class FourValues(Plain):
    def step(self, action):
        return *super().step(action)[:3], {}


for kind in (Plain, Choosing, Global, Lasting, NoSeed, NoOptions, NoInfo, FourValues):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}", max_episode_steps=50)
