"""Isaac Lab's tasks, manager-based and direct."""

import contextlib
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rl.core.errors import ArgumentError, ConfigError, needs_extra
from rl.envs.robots.lab import LabTask, configured
from rl.envs.robots.steps import copied
from rl.envs.robots.tasks import find_task
from rl.system.signals import stop_signals

_RUNNER = "rsl_rl_cfg_entry_point"
# It is never closed, because closing Isaac Sim ends the process. Isaac Lab does that itself, at exit.
_launched = contextlib.ExitStack()


class IsaacLab(LabTask):
    """`presets` are Isaac Lab's own, such as the name of a physics backend."""

    one_per_process = True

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
        config.compute_final_obs = True
        config = configured(config, cfg, num_envs)
        config.sim.device = "cpu" if device.type == "cpu" else f"cuda:{device.index or 0}"
        _launch(app, config)
        env: Any = gymnasium.make(name, cfg=config).unwrapped
        if not isinstance(env.single_action_space, gymnasium.spaces.Box):
            env.close()
            raise ArgumentError(f"task {name} has {env.single_action_space} actions. Choose one with a Box.")
        env.extras = _Extras(env.extras)
        self._adopt(env, runner)

    def _step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Mapping[str, Any]]:
        # The env writes these only when an episode ends, and they would stay until the next one does.
        self._env.extras.pop("final_obs", None)
        self._env.extras["log"] = {}
        return self._env.step(actions)


class _Extras(dict[str, Any]):
    """Copies the last observations. A direct task may return tensors that its reset then writes into."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, copied(value) if key == "final_obs" else value)


def _tasks() -> list[str]:
    return [name for name, spec in gymnasium.registry.items() if "env_cfg_entry_point" in spec.kwargs]


def _launch(app: Any, config: Any) -> None:
    """Isaac Sim installs signal handlers, with which Ctrl-C would end the run without a checkpoint."""
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    _launched.enter_context(app.launch_simulation(config, {"device": config.sim.device}))
    for number, handler in handlers.items():
        if callable(handler):
            signal.signal(number, handler)
