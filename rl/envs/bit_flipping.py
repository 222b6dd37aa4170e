"""The example of the hindsight paper (Andrychowicz et al., 2017). It also shows the goal interface."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl.core import checks


class BitFlipping(gymnasium.Env[Any, Any]):
    """An action flips one bit. Each step costs 1 until the goal is met, for at most `bits` steps."""

    def __init__(self, bits: int = 15) -> None:
        self._size = checks.whole("bits", bits)
        self.action_space = spaces.Discrete(self._size)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(self._size) for key in keys})

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._time, self._bits, self._goal = 0, np.zeros(1), np.zeros(1)
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(2, size=(2, self._size), dtype=np.int8)
        return self._observed(), {}

    def step(self, action: Any) -> Any:
        self._bits[action] ^= 1
        self._time += 1
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        return self._observed(), reached - 1.0, reached, self._time == self._size, {"is_success": reached}

    def _observed(self) -> dict[str, np.ndarray]:
        bits = self._bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self._goal.copy()}
