"""Recording one episode of a saved policy."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rl.config.nodes import parameters
from rl.core.errors import ConfigError, needs_extra
from rl.envs.config_wrappers import Wrapped
from rl.envs.wrappers import with_copies
from rl.runs.saved_policy import SavedPolicy


@contextlib.contextmanager
def _drawing(make: Wrapped) -> Iterator[Any]:
    """The env, built to render into arrays."""
    with needs_extra("This", "video"):
        importlib.import_module("imageio_ffmpeg")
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
    """Raises a `ConfigError` unless the env can render here."""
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
    with needs_extra("This", "video"):
        imageio = importlib.import_module("imageio.v2")
    with _drawing(make) as env:
        fps = env.metadata.get("render_fps", 30)
        options = {"duration": 1000 / fps} if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as video:
            for _ in islice(_played(env, policy, seed), max_steps + 1):
                video.append_data(env.render())
                if stopped():
                    return


def _played(env: Any, policy: SavedPolicy, seed: int) -> Iterator[None]:
    """Plays an episode, and yields after the reset and after each step."""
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
