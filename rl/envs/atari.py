"""Atari games with the usual preprocessing (Mnih et al., 2015; Machado et al., 2018)."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from rl.core import checks
from rl.core.errors import ArgumentError, needs_extra, suggestion
from rl.envs.gym import make_gym

with needs_extra("env=atari", "atari"):
    import ale_py
    import cv2


def make_atari(
    game: str = "Pong",
    sticky_actions: float = 0.25,
    noop_max: int = 30,
    frame_skip: int = 4,
    screen_size: int = 84,
    frame_stack: int = 4,
    kwargs: Mapping[str, Any] | None = None,
) -> gymnasium.Env[Any, Any]:
    """conf/env/atari.yaml explains the arguments."""
    games = [name[4:-3] for name in gymnasium.registry if name.startswith("ALE/") and name.endswith("-v5")]
    if game not in games:
        raise ArgumentError(
            f"game cannot be {game!r}. {suggestion(str(game), games)} All: {', '.join(games)}."
        )
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    cv2.setNumThreads(0)
    repeats = checks.number("sticky_actions", sticky_actions, 0, 1)
    env = make_gym(f"ALE/{game}-v5", {"frameskip": 1, "repeat_action_probability": repeats, **(kwargs or {})})
    env = wrappers.AtariPreprocessing(
        _SeededEpisodes(env),
        checks.whole("noop_max", noop_max, least=0),
        checks.whole("frame_skip", frame_skip),
        checks.whole("screen_size", screen_size),
    )
    return wrappers.FrameStackObservation(env, checks.whole("frame_stack", frame_stack))


class _SeededEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Seeds the emulator's separate random stream at each reset, so that a resume can replay an episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(
            seed=int(self.np_random.integers(2**31)) if seed is None else seed, options=options
        )
