"""An env and a network of your own, trained from Python: python examples/one_file.py"""

import sys
from typing import Any

import gymnasium
import numpy as np
from torch import nn

import rl


class Homing(gymnasium.Env[np.ndarray, np.ndarray]):
    """Steer a point to the origin in 20 steps."""

    observation_space = gymnasium.spaces.Box(-3, 3, (2,))
    action_space = gymnasium.spaces.Box(-0.1, 0.1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.point, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.point.astype(np.float32), {}

    def step(self, action: np.ndarray) -> Any:
        self.point, self.steps = self.point + action, self.steps + 1
        return self.point.astype(np.float32), -np.abs(self.point).sum(), False, self.steps == 20, {}


class Net(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


result = rl.fit("agent=ppo", "total_steps=20000", "vec=subproc", *sys.argv[1:], env=Homing, net=Net)
print(result.summary["eval_return"], result.policy(np.float32([0.5, -0.5])))
