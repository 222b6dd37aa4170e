"""Envs whose spaces have unusual dtypes, bounds and offsets, and that reuse their arrays."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Odd(gymnasium.Env):
    """Has a field of each kind whose reading depends on its bounds."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            grid=spaces.Box(0, 1, (2, 2), np.uint8),
            picture=spaces.Box(0, 255, (2, 2), np.float32),
            far=spaces.Box(2**26, 2**26 + 64, (1,), np.int64),
            shifted=spaces.Box(3, 4, (1,)),
        )
        self.action_space = spaces.Box(-np.inf, np.inf, (1,), np.int32)

    def _seen(self):
        draw = self.np_random.integers
        return {
            "grid": draw(2, size=(2, 2), dtype=np.uint8),
            "picture": draw(256, size=(2, 2)).astype(np.float32),
            "far": 2**26 + draw(65, size=1),
            "shifted": np.float32([3 + draw(2)]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        return self._seen(), -np.log1p(abs(float(action[0]) - 7)), False, self.time == 5, {}


class Counter(gymnasium.Env):
    """Shows its time and its last action. With `reuse`, always in one array, and it spoils the action."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, reuse=False):
        self.reuse, self.seen, self.episodes = reuse, np.zeros(2, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen[:], self.episodes = 0, self.episodes + 1
        return self.seen if self.reuse else self.seen.copy(), {}

    def step(self, action):
        self.seen[:] = self.seen[0] + 1, action[0]
        if self.reuse:
            action *= 0
        return (
            self.seen if self.reuse else self.seen.copy(),
            float(self.seen[1]),
            False,
            self.seen[0] >= 9,
            {},
        )


class Bequest(ParallelEnv):
    """The giver chooses once and leaves, and two steps later it is paid its choice.

    The heir joins after the first step, with `welcome` as its reward. `stranger` names the dict of a step
    that has an agent outside `possible_agents`.
    """

    metadata = {}  # noqa: RUF012
    possible_agents = ("giver", "heir")

    def __init__(self, late=1.0, welcome=0.0, stranger=None):
        self.late, self.welcome, self.stranger = late, welcome, stranger

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["giver"]
        return {"giver": np.zeros(2, np.float32)}, {"giver": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = {"heir": self.welcome * (self.time == 1)}
        if self.time == 1:
            self.choice, rewards["giver"] = actions["giver"], 0.0
        seen = {agent: np.float32([self.time, self.choice]) for agent in rewards}
        terminated = {agent: agent == "giver" or self.time == 3 for agent in rewards}
        if self.time == 3:
            rewards["giver"] = self.late * self.choice
        self.agents = ["heir"] * (self.time < 3) + ["stranger"] * (self.stranger == "agents")
        step = {"observations": seen, "rewards": rewards, "terminated": terminated, "truncated": {}}
        if own := step.get(self.stranger):
            own["stranger"] = own["heir"]
        return *step.values(), {}
