"""MiniGrid (Chevalier-Boisvert et al., 2023), observed through the agent's partial view of the grid."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl.core import checks
from rl.core.errors import needs_extra
from rl.envs.checks.api import BreachError
from rl.envs.gym import make_gym

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with needs_extra("env=minigrid", "minigrid"):
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
    from minigrid.envs.babyai.core.roomgrid_level import BabyAIMissionSpace
    from minigrid.wrappers import DictObservationSpaceWrapper

# BabyAI's missions come from a grammar, which their space does not declare.
_BABYAI_WORDS = ["after", "behind", "front", "in", "left", "next", "on", "right", "your"]
_BABYAI_LENGTH = 72


def make_minigrid(
    id: str, kwargs: Mapping[str, Any] | None = None, mission: bool = True
) -> gymnasium.Env[Any, Any]:
    """conf/env/minigrid.yaml explains the arguments."""
    env = make_gym(id, kwargs)
    return _WithMission(env) if checks.flag("mission", mission) else _View(env)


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
        return self._seen(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = info | {"is_success": float(reward) > 0}
        return self._seen(observation), reward, terminated, truncated, info

    def _seen(self, observation: dict[str, Any]) -> Any:
        self._mission = observation["mission"]
        return observation["image"]


class _WithMission(_View):
    """Shows the mission beside the view, as one category for each word, if the mission can vary."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self._vocabulary, self._length = _vocabulary(whole["mission"])
        if self._length:
            words = spaces.MultiDiscrete([len(self._vocabulary)] * self._length)
            self.observation_space = spaces.Dict(image=self.observation_space, mission=words)

    def _seen(self, observation: dict[str, Any]) -> Any:
        before, view = self._mission, super()._seen(observation)
        if not self._length and before in (None, self._mission):
            return view
        words = [self._vocabulary.get(word) for word in _words(observation["mission"])]
        if len(words) > self._length or None in words:
            raise BreachError(
                f"gave the mission {self._mission!r}, which its MissionSpace does not declare, so the agent "
                "could not be shown it. List all that can vary in that space's ordered_placeholders"
            )
        return {"image": view, "mission": np.array(words + [0] * (self._length - len(words)))}


def _words(mission: str) -> list[str]:
    return re.findall(r"\w+", mission.lower())


def _vocabulary(space: Any) -> tuple[dict[str, int], int]:
    """Each word's category, and the longest mission's length. The length is 0 if the mission never varies."""
    choices = itertools.product(*(space.ordered_placeholders or ()))
    missions = {tuple(_words(space.mission_func(*chosen))) for chosen in choices}
    extra_words, length = sorted(set().union(*missions)), max(map(len, missions)) if len(missions) > 1 else 0
    if isinstance(space, BabyAIMissionSpace):
        extra_words, length = _BABYAI_WORDS, _BABYAI_LENGTH
    words = dict.fromkeys(["", *DictObservationSpaceWrapper.get_minigrid_words(), *extra_words])
    return {word: place for place, word in enumerate(words)}, length
