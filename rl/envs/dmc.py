"""The DeepMind Control Suite (Tassa et al., 2018), through Shimmy."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium

from rl.core.errors import ArgumentError, needs_extra, suggestion, unsuited_kwargs

with needs_extra("env=dmc", "dmc"), warnings.catch_warnings():
    # GLFW warns without a display, which only a window needs.
    warnings.filterwarnings("ignore", module="glfw")
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

_TASKS = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}


def make_dmc(
    task: str, kwargs: Mapping[str, Any] | None = None, render_mode: str | None = None
) -> gymnasium.Env[Any, Any]:
    """`kwargs` go to the task. A task with a random model, such as `lqr`, gets one model for all sub-envs."""
    if task not in _TASKS:
        raise ArgumentError(f"task cannot be {task!r}. {suggestion(str(task), _TASKS, most=100)}")
    with unsuited_kwargs(task):
        simulation = suite.load(*_TASKS[task], task_kwargs={"random": 0, **(kwargs or {})})
    env = DmControlCompatibilityV0(simulation, render_mode, {"camera_id": 0})
    env.metadata = env.metadata | {"render_fps": round(1 / simulation.control_timestep())}
    return env
