"""Wrappers for a study on Pendulum. docs/metrics.md has the commands."""

import gymnasium


class Upright(gymnasium.Wrapper):
    """The episode is a success if it ends within 18 degrees of the top."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"is_success": observation[0] > 0.95}


class Shaping(gymnasium.Wrapper):
    """A bonus for height."""

    def __init__(self, env, bonus):
        super().__init__(env)
        self.bonus = bonus

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.bonus * observation[0], *rest


class RandomGravity(gymnasium.Wrapper):
    def __init__(self, env, low, high):
        super().__init__(env)
        self.low, self.high = low, high

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        self.unwrapped.g = self.np_random.uniform(self.low, self.high)
        return result
