"""Goal envs, written the ways people write them. No torch here."""

import gymnasium
import numpy as np
from gymnasium import spaces

PLACE = spaces.Box(-9999, 9999, (2,), np.float64)


class Stairs(gymnasium.Env):
    """It achieves (episode, time), whatever is done. The goal is to stand on a given stair; it may fall off.

    Its methods take one pair of goals, and would give one number for a whole batch.
    """

    observation_space = spaces.Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, longest=8, tolls=False):
        self.longest, self.tolls = longest, tolls

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)

    def compute_reward(self, achieved_goal, desired_goal, info):
        toll = info["toll"] if self.tolls else 0
        return 10.0 * self.compute_terminated(achieved_goal, desired_goal, info) - toll

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.array([self.np_random.integers(9999), 0.0])
        self.goal = self.place + np.array([0, self.np_random.integers(1, 2 * self.longest)])
        return self._observed(), {}

    def _observed(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def step(self, action):
        self.place = self.place + np.array([0, 1])
        arguments = self.place, self.goal, info = self.place, self.goal, {"toll": self.place[1]}
        terminated = self.compute_terminated(*arguments) or self.place.sum() % 11 == 0
        return (
            self._observed(),
            self.compute_reward(*arguments),
            terminated,
            self.place[1] == self.longest,
            info,
        )


class RewardOnly(Stairs):
    compute_terminated = None


class ByItsOwnGoal(Stairs):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(info["toll"] == 3)


class NeverSaysSo(Stairs):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal))

    def step(self, action):
        observation, reward, _, *rest = super().step(action)
        return observation, reward, reward > 0, *rest


for kind in (Stairs, RewardOnly, ByItsOwnGoal, NeverSaysSo):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}")
