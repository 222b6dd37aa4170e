"""Isaac Lab's tasks, manager-based and direct."""

import contextlib
import copy
import functools
import signal
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rl.core.errors import ArgumentError, ConfigError, needs_extra
from rl.envs.robots.lab import LabTask, configured
from rl.envs.robots.observations import copied
from rl.envs.robots.tasks import find_task
from rl.system.signals import stop_signals

_RUNNER = "rsl_rl_cfg_entry_point"
# It is never closed, because closing Isaac Sim ends the process. Isaac Lab does that itself, at exit.
_launched = contextlib.ExitStack()


class IsaacLab(LabTask):
    """`presets` are Isaac Lab's own, such as the name of a physics backend.

    Its `compute_final_obs` stays off. It would show a history or a delay as it was a step earlier, and
    advance every sub-env's filters and frame stacks twice. This class computes the last observations itself.
    """

    def __init__(
        self,
        task: str,
        num_envs: int,
        device: torch.device,
        cfg: Mapping[str, Any] | None = None,
        presets: Sequence[str] = (),
        clip_actions: float | None = None,
        action_bound: float | None = None,
        curriculum_step: int = 0,
    ) -> None:
        super().__init__(clip_actions, action_bound, curriculum_step)
        # Only these parts of Isaac Lab may be imported before the launch.
        with needs_extra("env=isaaclab, on Python 3.12,", "isaaclab"):
            from isaaclab import app

            if not hasattr(app, "launch_simulation"):
                raise ConfigError(
                    "env=isaaclab needs Isaac Lab 3, and an older one is installed. In a new virtual "
                    "environment with Python 3.12: pip install -e '.[isaaclab]'"
                )
            from isaaclab_tasks.utils import resolve_task_config
        name = find_task(task, _tasks)
        runner_key = _RUNNER if _RUNNER in gymnasium.spec(name).kwargs else None
        chosen = [f"presets={preset}" for preset in ([presets] if isinstance(presets, str) else presets)]
        try:
            # Without `overrides`, it would read our command line.
            config, runner = resolve_task_config(name, runner_key, overrides=chosen)
        except ValueError as error:
            if not chosen:
                raise
            raise ArgumentError(f"presets do not suit {name}. {error}") from None
        if hasattr(config, "possible_agents"):
            raise ArgumentError(f"task {name} has several agents. Choose a task with one.")
        config = configured(config, cfg, num_envs)
        config.compute_final_obs = False
        config.sim.device = "cpu" if device.type == "cpu" else f"cuda:{device.index or 0}"
        _launch(app, config)
        env: Any = gymnasium.make(name, cfg=config).unwrapped
        if not isinstance(env.single_action_space, gymnasium.spaces.Box):
            env.close()
            raise ArgumentError(f"task {name} has {env.single_action_space} actions. Choose one with a Box.")
        self._adopt(env, runner)

    def _step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        env, reset = self._env, self._env._reset_idx
        last: dict[str, Any] = {}

        def observe_and_reset(indices: Any) -> None:
            if not last:  # A viewer's reset button makes a second call.
                last["final_obs"] = _peek(env)
            reset(indices)

        env.extras["log"] = {}  # The env writes it when an episode ends, and it would stay until the next.
        env._reset_idx = observe_and_reset
        try:
            observations, rewards, terminated, truncated, extras = env.step(actions)
        finally:
            env._reset_idx = reset
        return observations, rewards, terminated, truncated, extras | last


def _peek(env: Any) -> Any:
    """The observations that the step would return if it reset nothing. It changes no history or filter."""
    manager = getattr(env, "observation_manager", None)  # A direct task has none.
    owner = env if manager is None else manager
    attributes = vars(owner)
    owner.__dict__ = _scratch(attributes, {})
    try:
        found = env._compute_observations() if manager is None else manager.compute(update_history=True)
        return copied(found)  # A direct task may return the scene's own tensors.
    finally:
        owner.__dict__ = attributes


def _scratch(value: Any, done: dict[int, Any]) -> Any:
    """A copy of the tensors, buffers, filters and terms in `value`. The scene and the rest are shared."""
    if id(value) in done:
        return done[id(value)]
    kind: type = type(value)
    made = value
    if isinstance(value, Tensor):
        made = value.clone()
    elif kind is dict:
        made = {key: _scratch(item, done) for key, item in value.items()}
    elif kind in (list, deque):
        made = copy.copy(value)
        for index, item in enumerate(value):
            made[index] = _scratch(item, done)
    elif _holds_history(kind):
        made = done[id(value)] = copy.copy(value)
        made.__dict__ = _scratch(vars(value), done)
    done[id(value)] = made
    return made


@functools.cache
def _holds_history(kind: type) -> bool:
    """Whether it is one of Isaac Lab's buffers, filters or terms, or the config that holds a term."""
    if hasattr(kind, "__del__"):  # Deleting a manager's copy would free what the manager still uses.
        return False
    packages = ("isaaclab.utils", "isaaclab.managers")
    is_part = any(base.__module__.startswith(packages) for base in kind.__mro__)
    return is_part and (hasattr(kind, "reset") or is_dataclass(kind))


def _tasks() -> list[str]:
    return [name for name, spec in gymnasium.registry.items() if "env_cfg_entry_point" in spec.kwargs]


def _launch(app: Any, config: Any) -> None:
    """Isaac Sim installs signal handlers, with which Ctrl-C would end the run without a checkpoint."""
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    _launched.enter_context(app.launch_simulation(config, {"device": config.sim.device}))
    for number, handler in handlers.items():
        if callable(handler) and signal.getsignal(number) != handler:
            signal.signal(number, handler)
