"""ManiSkill's tasks, through its vector env."""

import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import gymnasium
import torch
from torch import Tensor

from rl.core import checks
from rl.core.errors import ArgumentError, ConfigError, needs_extra, unsuited_kwargs
from rl.envs.batched import TorchSimulator
from rl.envs.robots.observations import space_of
from rl.envs.robots.tasks import find_task

_SEEDS = 2**31  # ManiSkill's own range.
_SET_BY = {"num_envs": "vec.num_envs", "sim_backend": "device"}


class ManiSkill(TorchSimulator):
    """`kwargs` go to the task. With `ignore_terminations`, episodes go on after a success or a failure."""

    exact_resume = False

    def __init__(
        self,
        task: str,
        num_envs: int,
        device: torch.device,
        kwargs: Mapping[str, Any] | None = None,
        ignore_terminations: bool = True,
    ) -> None:
        ignore, kwargs = checks.flag("ignore_terminations", ignore_terminations), dict(kwargs or {})
        with needs_extra("env=maniskill", "maniskill"):
            _refuse_old_version()
            from mani_skill.utils.gym_utils import find_max_episode_steps_value
            from mani_skill.utils.registration import REGISTERED_ENVS
            from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
        name = find_task(task, REGISTERED_ENVS.keys)
        for key in kwargs.keys() & _SET_BY.keys():
            raise ArgumentError(f"kwargs.{key} is given by {_SET_BY[key]}. Set that instead.")
        if device.type == "cpu" and num_envs > 1:
            raise ConfigError("ManiSkill steps only one env on the CPU. Use device=cuda, or vec.num_envs=1.")
        if device.type == "cpu":
            backends: dict[str, Any] = {"sim_backend": "physx_cpu"}
        else:
            gpu = device.index or 0
            backends = {"sim_backend": f"physx_cuda:{gpu}", "render_backend": f"sapien_cuda:{gpu}"}
        try:
            with unsuited_kwargs(name):
                env: Any = gymnasium.make(name, num_envs=num_envs, **backends | kwargs)
        except (EOFError, SystemExit):  # It has asked whether to download, and got no answer, or a no.
            raise ConfigError(
                f"{name} needs assets. Get them with: python -m mani_skill.utils.download_asset {name}"
            ) from None
        except RuntimeError as error:
            if not re.search("(physical|rendering) device", str(error)):
                raise
            raise ConfigError(
                f"ManiSkill needs a Vulkan device, even with no cameras, and says: {error}. Install your "
                "GPU's Vulkan driver, or for the CPU a recent lavapipe from Mesa."
            ) from None
        # Such a task builds a new scene at a reset, and can do so only for all of its envs at once.
        if env.unwrapped.reconfiguration_freq and num_envs > 1 and not ignore:
            env.close()
            raise ConfigError(
                f"{name} rebuilds its scene at resets, so its episodes must all end together. "
                "Set +env.kwargs.reconfiguration_freq=0, or env.ignore_terminations=true."
            )
        self._env = ManiSkillVectorEnv(env, ignore_terminations=ignore)
        self.max_episode_steps = find_max_episode_steps_value(env)
        self.observation_space, self.action_space = space_of(self.reset(0)), self._env.single_action_space

    def reset(self, seed: int) -> Any:
        return self._env.reset(seed=seed % _SEEDS)[0]

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        observations, rewards, terminated, truncated, given = self._env.step(actions)
        # If any episode has ended, `given` describes the reset, and `final_info` the step of every env.
        infos = dict(given.get("final_info", given))
        if "final_observation" in given:
            infos["final_obs"] = given["final_observation"]
        return observations, rewards, terminated, truncated, infos

    def close(self) -> None:
        self._env.close()


def _refuse_old_version() -> None:
    """The betas of ManiSkill 3 need a Gymnasium below 1."""
    if (found := metadata.version("mani-skill")).startswith("3.0.0b"):
        raise ConfigError(f"env=maniskill needs ManiSkill 3.0.1, not {found}: pip install -e '.[maniskill]'")
