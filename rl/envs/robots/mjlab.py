"""mjlab's tasks: the interface of Isaac Lab, on MuJoCo Warp."""

import contextlib
import io
import logging
import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from packaging.requirements import Requirement
from torch import Tensor

from rl.core.errors import ArgumentError, ConfigError, needs_extra
from rl.envs.robots.lab import LabTask, configured
from rl.envs.robots.steps import copied
from rl.envs.robots.tasks import find_task

log = logging.getLogger(__name__)

_OLDEST = Requirement("mjlab>=1.6.1")  # Its partial reset leaves the other envs' histories and commands alone.
_PHYSICS = ("mujoco", "mujoco-warp", "warp-lang")


class Mjlab(LabTask):
    """mjlab's own reset within a step hides the last observation, so this class resets the envs after it."""

    def __init__(
        self,
        task: str,
        num_envs: int,
        device: torch.device,
        cfg: Mapping[str, Any] | None = None,
        clip_actions: float | None = None,
        action_bound: float | None = None,
        curriculum_step: int = 0,
    ) -> None:
        super().__init__(clip_actions, action_bound, curriculum_step)
        os.environ.setdefault("MJLAB_WARP_QUIET", "1")  # Or Warp prints a line for each of its kernels.
        with needs_extra("env=mjlab", "mjlab"):
            _refuse_clashes()
            from mjlab.envs import ManagerBasedRlEnv
            from mjlab.tasks import registry
        name = find_task(task, registry.list_tasks)
        config = configured(registry.load_env_cfg(name), cfg, num_envs)
        if cfg and "auto_reset" in cfg:
            raise ArgumentError("cfg.auto_reset would change nothing: Manyfold resets the envs. Leave it out.")
        config.auto_reset = False
        log.info("Building %s. The first time, Warp takes a minute or more to compile it.", name)
        with _quiet():
            self._adopt(ManagerBasedRlEnv(config, str(device)), registry.load_rl_cfg(name))

    def reset(self, seed: int) -> Any:
        with _quiet():
            return super().reset(seed)

    def _step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Mapping[str, Any]]:
        env = self._env
        observations, rewards, terminated, truncated, extras = env.step(actions)
        ended, extras = terminated | truncated, dict(extras)
        # mjlab's step has just waited for the device to find these same indices.
        if len(indices := ended.nonzero()[:, 0]):
            extras["final_obs"] = copied(observations)
            commands = map(env.command_manager.get_term, env.command_manager.active_terms)
            metrics = [(command.metrics, copied(command.metrics)) for command in commands]
            observations, of_reset = env.reset(env_ids=indices)
            extras["log"] = extras["log"] | of_reset["log"]
            # A reset adds to the commands' metrics in every env, which would count this step twice.
            for now, before in metrics:
                now.update({name: now[name].where(ended, value) for name, value in before.items()})
        return observations, rewards, terminated, truncated, extras


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """mjlab prints its seed and a table of each manager."""
    return contextlib.redirect_stdout(io.StringIO())


def _refuse_clashes() -> None:
    """pip only warns when it installs another MuJoCo beside mjlab, whose robots then fail obscurely."""
    needs = [each for each in map(Requirement, metadata.requires("mjlab") or ()) if each.name in _PHYSICS]
    for need in (_OLDEST, *needs):
        if not need.specifier.contains(found := metadata.version(need.name), prereleases=True):
            raise ConfigError(
                f"env=mjlab needs {need.name}{need.specifier}, and {found} is installed. In a new virtual "
                "environment, without the mujoco, dmc or playground extra: pip install -e '.[mjlab]'"
            )
