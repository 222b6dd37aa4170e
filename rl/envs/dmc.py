"""The DeepMind Control Suite (Tassa et al., 2018), through Shimmy."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium

from rl.core.errors import ArgumentError, needs_extra, suggestion, unsuited_kwargs

with needs_extra("env=dmc", "dmc"), warnings.catch_warnings():
    warnings.filterwarnings("ignore", module="glfw")  # It looks for a display, which only a window needs.
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

_TASKS = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}


def make_dmc(
    task: str, kwargs: Mapping[str, Any] | None = None, render_mode: str | None = None
) -> gymnasium.Env[Any, Any]:
    """`kwargs` are the task's. A task that draws its model, as `lqr` does, gets the same in every sub-env."""
    if task not in _TASKS:
        raise ArgumentError(f"task cannot be {task!r}. {suggestion(str(task), _TASKS, most=100)}")
    with unsuited_kwargs(task):
        simulation = suite.load(*_TASKS[task], task_kwargs={"random": 0, **(kwargs or {})})
    env = DmControlCompatibilityV0(simulation, render_mode, {"camera_id": 0})
    env.metadata = env.metadata | {"render_fps": round(1 / simulation.control_timestep())}
    return env
