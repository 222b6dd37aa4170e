"""MiniGrid (Chevalier-Boisvert et al., 2023), as the agent's own view of the grid."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl.core.errors import needs_extra, warn_once
from rl.envs.gym import make_gym

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with needs_extra("env=minigrid", "minigrid"):
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX


def make_minigrid(id: str, kwargs: Mapping[str, Any] | None = None) -> gymnasium.Env[Any, Any]:
    return _View(make_gym(id, kwargs))


class _View(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each cell's object, colour and state are categories, not pixels. A rewarded end is a success."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        counts = [len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)]
        self.observation_space = spaces.MultiDiscrete(np.broadcast_to(counts, whole["image"].shape), np.uint8)
        self._mission: str | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._mission not in (None, observation["mission"]):
            warn_once(
                "This env's mission changes between episodes, and env=minigrid does not show it. "
                "Use env=gym env.id=minigrid:ID, with a wrapper that encodes the mission."
            )
        self._mission = observation["mission"]
        return observation["image"], info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = info | {"is_success": float(reward) > 0}
        return observation["image"], reward, terminated, truncated, info
