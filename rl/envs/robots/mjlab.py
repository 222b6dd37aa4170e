"""mjlab's tasks: the interface of Isaac Lab, on MuJoCo Warp."""

import contextlib
import io
import logging
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from packaging.requirements import Requirement
from torch import Tensor

from rl.core.errors import ConfigError, needs_extra
from rl.envs.robots.lab import LabTask, configured
from rl.envs.robots.observations import chosen, copied
from rl.envs.robots.tasks import find_task

log = logging.getLogger(__name__)

_OLDEST = Requirement("mjlab>=1.6.1")  # Its partial reset leaves the other envs' histories alone.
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
        with needs_extra("env=mjlab", "mjlab"):
            _refuse_clashes()
            import warp
            from mjlab.envs import ManagerBasedRlEnv
            from mjlab.tasks import registry
        warp.config.log_level = warp.LOG_WARNING  # Or it prints a line for each of its kernels.
        name = find_task(task, registry.list_tasks)
        config = configured(registry.load_env_cfg(name), cfg, num_envs)
        for command, term in config.commands.items():
            if (motion := getattr(term, "motion_file", None)) is not None and not Path(motion).is_file():
                raise ConfigError(
                    f"{name} tracks a motion, and there is no file {motion!r}. "
                    f"Give its .npz file as +env.cfg.commands.{command}.motion_file=PATH."
                )
        config.auto_reset = False
        log.info("Building %s. The first time, Warp takes a minute or more to compile it.", name)
        with _quiet():
            self._adopt(ManagerBasedRlEnv(config, str(device)), registry.load_rl_cfg(name))

    def reset(self, seed: int) -> Any:
        with _quiet():
            return super().reset(seed)

    def _step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        env, before = self._env, self._env.obs_buf
        observations, rewards, terminated, truncated, extras = env.step(actions)
        ended, extras = terminated | truncated, dict(extras)
        # mjlab's step has just waited for the device to find these same indices.
        if len(indices := ended.nonzero()[:, 0]):
            extras["final_obs"] = last = copied(observations)
            env.obs_buf = before  # What a recorder expects to find.
            env.recorder_manager.record_pre_reset(indices)
            # A reset computes metrics and observations for every sub-env, which must not count as a step.
            commands, stateful = env.command_manager, _stateful_terms(env.observation_manager)
            metrics = [commands.get_term(name).metrics for name in commands.active_terms]
            with _only_for(ended, metrics + [vars(term) for _, term in stateful]):
                observations, of_reset = env.reset(env_ids=indices)
            observations |= {group: chosen(ended, observations[group], last[group]) for group, _ in stateful}
            extras["log"] = extras["log"] | of_reset["log"]
        return observations, rewards, terminated, truncated, extras


def _stateful_terms(manager: Any) -> list[tuple[str, Any]]:
    """The observation terms that keep a state, such as a filter's, each with its group."""
    names = ((group, name) for group, names in manager.active_terms.items() for name in names)
    terms = ((group, manager.get_term_cfg(group, name).func) for group, name in names)
    return [(group, term) for group, term in terms if hasattr(term, "reset")]


@contextlib.contextmanager
def _only_for(ended: Tensor, states: list[dict[str, Any]]) -> Iterator[None]:
    """Afterwards, the tensors in `states` hold what they did before for every sub-env that has not ended."""
    kept = [
        (state, name, value.clone())
        for state in states
        for name, value in state.items()
        if isinstance(value, Tensor) and value.shape[:1] == ended.shape and value.is_contiguous()
    ]
    yield
    for state, name, value in kept:
        state[name].copy_(chosen(ended, state[name], value))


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
