"""MinAtar (Young and Tian, 2019): five Atari games on a 10x10 grid."""

import colorsys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rl.core import checks
from rl.core.errors import needs_extra, unsuited_kwargs

with needs_extra("env=minatar", "minatar"):
    import minatar

_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
_RENDERED_CELL = 16  # Pixels.


class MinAtar(gymnasium.Env[Any, Any]):
    """The package's `-v1` games, with one change: a sticky action never carries into the next episode.

    An episode therefore depends on its seed alone.
    """

    def __init__(
        self, game: str, kwargs: Mapping[str, Any] | None = None, render_mode: str | None = None
    ) -> None:
        name = checks.one_of("game", str(game).lower().replace("spaceinv", "space_inv"), _GAMES)
        with unsuited_kwargs(name):
            self._game = minatar.Environment(name, **(kwargs or {}))
        self._actions, self.render_mode = self._game.minimal_action_set(), render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.action_space = spaces.Discrete(len(self._actions))
        self.observation_space = spaces.MultiBinary(self._game.state_shape())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._game.seed(int(self.np_random.integers(2**31)))
        self._game.last_action = 0
        self._game.reset()
        return self._game.state().view(np.int8), {}

    def step(self, action: Any) -> Any:
        reward, terminated = self._game.act(self._actions[action])
        return self._game.state().view(np.int8), reward, terminated, False, {}

    def render(self) -> Any:
        count = self._game.n_channels
        colours = np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(n / count, 0.7, 255) for n in range(count))])
        topmost = (self._game.state() * np.arange(1, count + 1)).max(-1)
        return colours.astype(np.uint8)[topmost].repeat(_RENDERED_CELL, 0).repeat(_RENDERED_CELL, 1)
