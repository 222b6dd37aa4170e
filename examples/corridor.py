"""An env of your own: python train.py --config-dir examples env=corridor"""

from typing import Any

import gymnasium
import numpy as np


class Corridor(gymnasium.Env[np.ndarray, int]):
    """Walk from a random cell to the right-hand end. Each step costs 1."""

    def __init__(self, length: int = 10) -> None:
        self.length = length
        self.observation_space = gymnasium.spaces.Box(0, length, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def first_position(self) -> int:
        return int(self.np_random.integers(self.length))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.first_position()
        return np.array([self.position], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = max(self.position + (1 if action else -1), 0)
        return np.array([self.position], np.float32), -1.0, self.position == self.length, False, {}
