"""Tiny PettingZoo envs, and single-agent ones that need a mask or memory. No torch here."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.probes import SPACES, UNIT


class _Team(ParallelEnv):
    metadata = {"name": "probe"}  # noqa: RUF012

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]


class Shifts(_Team):
    """Each agent works from one step to another, sees 10 x the time plus its number, and earns its number.

    `early` is terminated, `cut` is truncated, and `late` joins and lasts until the time limit.
    """

    SHIFTS = {"early": (0, 2), "cut": (0, 3), "late": (1, 4)}  # noqa: RUF012

    def __init__(self, with_state=True, crash=None):
        self.possible_agents, self.with_state, self.crash = list(self.SHIFTS), with_state, crash
        self.observation_spaces = dict.fromkeys(self.SHIFTS, spaces.Box(1, 99, (1,)))
        self.action_spaces = dict.fromkeys(self.SHIFTS, spaces.Discrete(2))

    def state(self):
        return np.float32([self.time, -self.time]) if self.with_state else super().state()

    def reset(self, seed=None, options=None):
        self.time = -1
        return self._next()[::4]

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        if self.crash and self.time == 1 and not Path(self.crash).exists():
            Path(self.crash).touch()
            os._exit(3)
        return self._next()

    def _next(self):
        self.time = now = self.time + 1
        here = {a: n for n, (a, (start, end)) in enumerate(self.SHIFTS.items(), 1) if start <= now <= end}
        ends = {agent: now == self.SHIFTS[agent][1] for agent in here}
        self.agents = [agent for agent in here if not ends[agent]]
        return (
            {agent: np.float32([10 * now + number]) for agent, number in here.items()},
            {agent: number * (now > self.SHIFTS[agent][0]) for agent, number in here.items()},
            {agent: ends[agent] and agent == "early" for agent in here},
            {agent: ends[agent] and agent != "early" for agent in here},
            {agent: {} for agent in here},
        )


class Motley(_Team):
    """Random observations in any spaces. It insists on actions that its spaces and masks allow."""

    def __init__(self, observations=("unit", "box"), actions=("discrete", "discrete"), masks=None):
        self.possible_agents, self.masks = [f"a{n}" for n in range(len(actions))], masks
        seen, done = (
            [SPACES.get(s, s) if type(s) is str else s for s in each] for each in (observations, actions)
        )
        self.action_spaces = dict(zip(self.possible_agents, done, strict=True))
        self.seen = dict(zip(self.possible_agents, seen, strict=True))
        self.observation_spaces = {
            agent: spaces.Dict(
                observation=space, action_mask=spaces.MultiBinary(int(self.action_spaces[agent].n))
            )
            if masks == "observation"
            else space
            for agent, space in self.seen.items()
        }

    def reset(self, seed=None, options=None):
        self.random, self.time, self.agents = np.random.default_rng(seed), 0, self.possible_agents[:]
        return self._observed()

    def _observed(self):
        observations, infos, self.allowed = {}, {agent: {} for agent in self.seen}, {}
        for agent, space in self.seen.items():
            space.seed(int(self.random.integers(2**30)))
            observations[agent] = space.sample()
            if self.masks:
                self.allowed[agent] = mask = np.int8(
                    self.random.permutation(self.action_spaces[agent].n) == 0
                )
                if self.masks == "observation":
                    observations[agent] = {"observation": observations[agent], "action_mask": mask}
                else:
                    infos[agent]["action_mask"] = mask
        return observations, infos

    def step(self, actions):
        for agent, space in self.action_spaces.items():
            assert space.contains(actions[agent]), (agent, actions[agent])
            assert not self.masks or self.allowed[agent][actions[agent] - space.start]
        self.time += 1
        self.agents, (observations, infos) = self.agents[: 9 * (self.time < 3)], self._observed()
        rewards = {agent: self.random.normal() for agent in actions}
        return (
            observations,
            rewards,
            dict.fromkeys(actions, False),
            dict.fromkeys(actions, not self.agents),
            infos,
        )


class Roles(_Team):
    """One step. Both see the same, and each earns its own scale for playing its own number.

    With `secret`, both also earn a number that only the state shows.
    """

    def __init__(self, scales=(1, 1), secret=0):
        self.possible_agents, self.scales, self.secret = [0, 1], scales, secret
        self.observation_spaces, self.action_spaces = (
            {0: UNIT, 1: UNIT},
            dict.fromkeys((0, 1), spaces.Discrete(2)),
        )

    def reset(self, seed=None, options=None):
        self.agents, self.side = [0, 1], np.random.default_rng(seed).choice([-1, 1])
        return dict.fromkeys(self.agents, np.float32([0])), {}

    def state(self):
        return np.float32([self.side])

    def step(self, actions):
        self.agents = []
        rewards = {a: self.scales[a] * (actions[a] == a) + self.secret * (2 + self.side) for a in actions}
        return {}, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


def parallel_env(name="Shifts", **arguments):
    return globals()[name](**arguments)


class Legal(gymnasium.Env):
    """A few of its choices are allowed, and now and then none. A higher choice pays more."""

    observation_space = UNIT

    def __init__(self, counts=(300,), by_method=False):
        self.counts = list(counts)
        self.action_space = (
            spaces.Discrete(counts[0], start=5) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        )
        if by_method:
            self.action_masks = lambda: np.concatenate(self.mask)

    def _observed(self):
        self.mask = tuple(self.np_random.random(count) < 2 / count for count in self.counts)
        return np.float32([0]), {} if hasattr(self, "action_masks") else {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observed()

    def step(self, action):
        assert self.action_space.contains(action)
        choices = np.ravel(action - self.action_space.start)
        assert all(mask[choice] or not mask.any() for mask, choice in zip(self.mask, choices, strict=True))
        observation, info = self._observed()
        return observation, float(choices[0] / self.counts[0]), self.np_random.random() < 0.2, False, info


class Recall(gymnasium.Env):
    """Shows a side once, and three steps later pays for naming it."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.side - 1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time == 4 and action == self.side), self.time == 4, False, {}


class Spot(gymnasium.Env):
    """One step: say which half of the screen has the bright spot, or the other half if `flip` is set."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(flip=spaces.Discrete(2), screen=spaces.Box(0, 255, (6, 8, 3), np.uint8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        row, column, flip = self.np_random.integers([6, 8, 2])
        self.seen = {"flip": flip, "screen": np.zeros((6, 8, 3), np.uint8)}
        self.seen["screen"][row:, column], self.right = 255, (column >= 4) ^ flip
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.right), True, False, {}


for kind in (Legal, Recall, Spot):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}")
