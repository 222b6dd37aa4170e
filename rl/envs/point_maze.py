"""The mazes of Gymnasium-Robotics."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from rl.core.errors import needs_extra
from rl.envs.gym import make_gym

# The package prints a notice about its other envs when it is imported.
with needs_extra("env=point_maze", "point_maze"), contextlib.redirect_stderr(io.StringIO()):
    import gymnasium_robotics  # noqa: F401  It registers the ids.


def make_point_maze(id: str, kwargs: Mapping[str, Any] | None = None) -> gymnasium.Env[Any, Any]:
    env = make_gym(id, kwargs)
    if env.has_wrapper_attr("tmp_xml_file_path"):  # The package leaves a temporary file for each maze.
        Path(env.get_wrapper_attr("tmp_xml_file_path")).unlink()
    return env
