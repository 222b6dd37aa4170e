"""What the adapters of mjlab and Isaac Lab share. mjlab's envs copy the interface of Isaac Lab's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.envs.batched import TorchSimulator
from rl.envs.robots.observations import space_of
from rl.envs.robots.tasks import changed

_SEEDS = 2**31  # Warp takes a signed 32-bit seed.
_NOT_THE_USERS = {
    "scene.num_envs": "is given by vec.num_envs. Set that instead.",
    "seed": "is given by seed. Set that instead.",
    "sim.device": "is given by device. Set that instead.",
    "auto_reset": "would change nothing: Manyfold resets the envs. Leave it out.",
    "compute_final_obs": "would change nothing: Manyfold computes the last observations. Leave it out.",
}


class LabTask(TorchSimulator):
    """A task that trains as it does under rsl_rl. A subclass builds the env and hands it to `_adopt`.

    The physics cannot be saved. A resume starts new episodes, at the stage that the curriculum had reached.
    """

    exact_resume = False

    def __init__(self, clip_actions: float | None, action_bound: float | None, curriculum_step: int) -> None:
        self._clip = checks.optional_positive("clip_actions", clip_actions)
        self._bound = checks.optional_positive("action_bound", action_bound)
        self._first_step = checks.whole("curriculum_step", curriculum_step, least=0)

    def _adopt(self, env: Any, runner: Any) -> None:
        """`runner` is the task's config for rsl_rl, or None if it has none."""
        self._env, self.max_episode_steps = env, int(env.max_episode_length)
        terrain = env.scene.terrain
        self._terrain = None if getattr(terrain, "terrain_origins", None) is None else terrain
        env.common_step_counter = self._first_step
        self._curriculum = self.state_dict()
        groups = self.reset(env.cfg.seed)
        self.observation_space = space_of(groups)
        self.actor_keys, self.critic_keys = _roles(getattr(runner, "obs_groups", None), groups)
        self._clip = self._clip or getattr(runner, "clip_actions", None)
        own = env.single_action_space
        low, high = (-self._bound, self._bound) if self._bound else (own.low, own.high)
        self.action_space = spaces.Box(low, high, own.shape, np.float32)

    def reset(self, seed: int) -> Any:
        """Also sets the curriculum back, so that every evaluation plays the same episodes."""
        self.load_state_dict(self._curriculum)
        if (terrain := self._terrain) is None:
            return self._env.reset(seed=seed % _SEEDS)[0]
        # The curriculum would judge each robot by where it happens to stand, as if an episode had ended.
        terrain.update_env_origins = lambda *_, **__: None
        try:
            return self._env.reset(seed=seed % _SEEDS)[0]
        finally:
            del terrain.update_env_origins

    def stagger(self) -> None:
        self._env.episode_length_buf.random_(self.max_episode_steps)

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        if self._clip is not None:
            actions = actions.clamp(-self._clip, self._clip)
        observations, rewards, terminated, truncated, extras = self._step(actions)
        if self._env.cfg.is_finite_horizon:  # The time limit is part of the task, so nothing follows it.
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        return observations, rewards, terminated, truncated, extras

    def _step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        """The env's step, with its resets. "final_obs" and "log" in the dict are this step's."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"step": int(self._env.common_step_counter)}
        if (terrain := self._terrain) is not None:
            state |= {"levels": terrain.terrain_levels.clone(), "types": terrain.terrain_types.clone()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curriculum, self._env.common_step_counter = state, state["step"]
        if (terrain := self._terrain) is not None:
            terrain.terrain_levels[:], terrain.terrain_types[:] = state["levels"], state["types"]
            terrain.env_origins[:] = terrain.terrain_origins[terrain.terrain_levels, terrain.terrain_types]

    def close(self) -> None:
        self._env.close()


def configured(config: Any, changes: Mapping[str, Any] | None, num_envs: int) -> Any:
    """The task's config with the changes of `env.cfg`, and the run's size and seed."""
    if not isinstance(changes := {} if changes is None else changes, Mapping):
        raise ArgumentError("cfg is a section. Set its keys, as in +env.cfg.episode_length_s=10.")
    for path, why in _NOT_THE_USERS.items():
        section, _, name = path.rpartition(".")
        if isinstance(given := changes.get(section) if section else changes, Mapping) and name in given:
            raise ArgumentError(f"cfg.{path} {why}")
    config = changed(config, changes, "cfg")
    # The constructor draws terrain and physical parameters. The run has seeded NumPy's stream for it.
    config.scene.num_envs, config.seed = num_envs, int(np.random.randint(_SEEDS))
    return config


def _roles(stated: Any, groups: Mapping[str, Any]) -> tuple[list[str] | None, list[str] | None]:
    """The actor's and the critic's groups: those that `obs_groups` states, or those named for the role."""
    stated = stated if isinstance(stated, Mapping) else {}
    named = [name for name in ("actor", "policy") if name in groups][:1]
    actor = list(stated.get("actor") or stated.get("policy") or named)
    critic = list(stated.get("critic") or (["critic"] if "critic" in groups else actor))
    return actor or None, critic or None
