"""Recording one episode of a saved policy."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rl.config.nodes import parameters
from rl.core.errors import ConfigError
from rl.envs.wrapped import Wrapped
from rl.envs.wrappers import with_copies
from rl.runs.arguments import required
from rl.runs.saved_policy import SavedPolicy


@contextlib.contextmanager
def _drawing(make: Wrapped) -> Iterator[Any]:
    required("imageio_ffmpeg", "video")
    recipe: Any = make.make
    known, drawn = parameters(recipe.target) or (), {"render_mode": "rgb_array"}
    if "render_mode" in known:
        env = make(**drawn)
    else:
        env = make(kwargs=(recipe.arguments.get("kwargs") or {}) | drawn) if "kwargs" in known else make()
    with contextlib.closing(with_copies(env)):
        if (
            getattr(env, "render_mode", None) != "rgb_array"
            or "rgb_array" not in env.metadata["render_modes"]
        ):
            raise ConfigError(
                "A video needs an env that takes render_mode='rgb_array', and this one does not."
            )
        yield env


def try_drawing(make: Wrapped) -> None:
    """Before a run, so that it does not fail at its first evaluation."""
    with _drawing(make) as env:
        env.reset(seed=0)
        try:
            env.render()
        except Exception as error:
            raise ConfigError(
                f"The env cannot draw here ({type(error).__name__}: {error}). Without a display, MuJoCo "
                "needs the system's EGL library, or OSMesa and MUJOCO_GL=osmesa."
            ) from None


def record(
    make: Wrapped,
    policy: SavedPolicy,
    seed: int,
    max_steps: int,
    path: Path,
    stopped: Callable[[], bool] = bool,
    noise: torch.Generator | None = None,
) -> None:
    policy.generator = noise
    imageio = required("imageio.v2", "video")
    with _drawing(make) as env:
        fps = env.metadata.get("render_fps", 30)
        options = {"duration": 1000 / fps} if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as video:
            for _ in islice(_played(env, policy, seed), max_steps + 1):
                video.append_data(env.render())
                if stopped():
                    return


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
