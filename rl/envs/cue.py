"""A test of memory: a cue that must be named long after it was shown."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl.core import checks


class Cue(gymnasium.Env[Any, Any]):
    """Shows -1 or 1 at the start, and asks for it `delay` steps later. The right answer earns 1.

    An observation is the cue or 0, a random -1 or 1 that distracts, and whether the answer is due.
    """

    def __init__(self, delay: int = 50) -> None:
        self._delay = checks.whole("delay", delay)
        self.observation_space, self.action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._time, self._answer = 0, int(self.np_random.integers(2))
        return self._observed(2 * self._answer - 1), {}

    def step(self, action: Any) -> Any:
        self._time += 1
        over = self._time > self._delay
        right = bool(over and action == self._answer)
        return self._observed(0), float(right), over, False, {"is_success": right} if over else {}

    def _observed(self, cue: int) -> np.ndarray:
        distraction = 1 if self.np_random.random() < 0.5 else -1
        return np.array([cue, distraction, self._time == self._delay], np.float32)
