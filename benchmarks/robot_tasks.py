"""Robot tasks behind rsl_rl's `VecEnv` interface, for its training and for scoring both sides' policies."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

GO1, CARTPOLE = "Go1JoystickFlatTerrain-v1", "Mjlab-Cartpole-Balance"


class PoolGo1:
    """EnvPool's Go1, with resets within the step. It counts steps here, so that rsl_rl can stagger them."""

    num_actions, max_episode_length, device, cfg = 12, 1000, "cpu", None

    def __init__(self, num_envs: int, seed: int) -> None:
        import envpool

        self.num_envs, self.episode_length_buf = num_envs, torch.zeros(num_envs, dtype=torch.long)
        self._pool = envpool.make_gymnasium(GO1, num_envs=num_envs, num_threads=1, seed=seed * num_envs)
        self._observations = self._tensors(self._pool.reset()[0])

    def _tensors(self, arrays: dict[str, np.ndarray]) -> TensorDict:
        tensors = {key: torch.tensor(array, dtype=torch.float32) for key, array in arrays.items()}
        return TensorDict(tensors, [len(arrays["state"])])

    def get_observations(self) -> TensorDict:
        return self._observations

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Tensor]]:
        arrays, rewards, *_, infos = self._pool.step(actions.clamp(-1, 1).double().numpy())  # Its bounds.
        self._observations, ages = self._tensors(arrays), self.episode_length_buf + 1
        fell = torch.from_numpy(infos["terminated"] != 0)
        ended = fell | (ages >= self.max_episode_length)
        if ended.any():
            self._observations[ended] = self._tensors(
                self._pool.reset(ended.nonzero()[:, 0].int().numpy())[0]
            )
        self.episode_length_buf = ages.where(~ended, 0)
        return self._observations, torch.tensor(rewards).float(), ended.long(), {"time_outs": ended & ~fell}


def mjlab_cartpole(num_envs: int, seed: int) -> Any:
    """In mjlab's own wrapper for rsl_rl."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(CARTPOLE)
    config.scene.num_envs, config.seed = num_envs, seed
    with contextlib.redirect_stdout(io.StringIO()):
        return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, "cpu"))
