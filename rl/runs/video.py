"""Recording one episode of a saved policy."""

import contextlib
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rl.config.nodes import parameters
from rl.core.errors import ConfigError
from rl.runs.arguments import required
from rl.runs.saved_policy import SavedPolicy
from rl.system.recipe import Recipe


def record(make: Recipe, policy: SavedPolicy, seed: int, max_steps: int, path: Path) -> None:
    imageio = required("imageio.v2", "video")
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # Under "dummy", highway-env draws nothing.
    known, drawn = parameters(make.target) or (), {"render_mode": "rgb_array"}
    if "kwargs" in known:
        env = make(kwargs=(make.arguments.get("kwargs") or {}) | drawn)
    else:
        env = make(**drawn) if "render_mode" in known else make()
    with contextlib.closing(env):
        if (
            getattr(env, "render_mode", None) != "rgb_array"
            or "rgb_array" not in env.metadata["render_modes"]
        ):
            raise ConfigError(
                "--video needs an env that takes render_mode='rgb_array', and this one does not."
            )
        fps = env.metadata.get("render_fps", 30)
        options = {"duration": 1000 / fps} if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as video:
            for _ in islice(_played(env, policy, seed), max_steps + 1):
                video.append_data(env.render())


def _played(env: Any, policy: SavedPolicy, seed: int) -> Iterator[None]:
    """Pauses after the reset and after each step."""
    (observation, info), ended = env.reset(seed=seed), False
    policy.reset()
    yield
    while not ended:
        if policy.spec.team:
            observation, _, _, _, info = env.step(policy({a: observation[a] for a in env.agents}, info))
            ended = not env.agents
        else:
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            ended = terminated or truncated
        yield
