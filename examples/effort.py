"""A cost for lagrangian_ppo.py."""

from typing import Any

import gymnasium


class Effort(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A step of Pendulum costs the size of its torque, from 0 to 2."""

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, info | {"cost": abs(float(action[0]))}
