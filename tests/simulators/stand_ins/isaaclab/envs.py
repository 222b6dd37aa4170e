"""A point on a line, which should stay at 0."""

import gymnasium
import numpy as np
import torch

from isaaclab import app
from isaaclab.managers import ObservationManager
from isaaclab.utils import CircularBuffer

assert app.launches, "The envs' modules need a launched app."
built, running = [], []


class Terrain:
    def __init__(self, count):
        self.terrain_origins = torch.arange(100.0).view(50, 2, 1)
        self.terrain_levels, self.terrain_types = torch.zeros(count).long(), torch.randint(2, (count,))
        self.env_origins = self.terrain_origins[self.terrain_levels, self.terrain_types]

    def update_env_origins(self, env_ids, move_up, move_down):
        self.terrain_levels[env_ids] = (self.terrain_levels[env_ids] + move_up - move_down).clamp(0, 49)
        self.env_origins[:] = self.terrain_origins[self.terrain_levels, self.terrain_types]


class _Env(gymnasium.Env):
    def __init__(self, cfg, render_mode=None, **kwargs):
        if running:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        assert cfg.sim.device == "cpu"
        running.append(self), built.append(self)
        self.cfg, self.extras, self.common_step_counter = cfg, {}, 0
        self.seed(cfg.seed)
        count, self.max_episode_length = cfg.scene.num_envs, round(cfg.episode_length_s / 0.5)
        self.scene = type("Scene", (), {"terrain": Terrain(count) if cfg.rough else None})
        self.single_action_space = cfg.action_space or gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.episode_length_buf, self.position = torch.zeros(count).long(), torch.zeros(count, 1)
        self.reward_buf, self.reset_terminated = torch.zeros(count), torch.zeros(count, dtype=torch.bool)
        self._setup()

    def seed(self, seed):
        assert type(seed) is int and 0 <= seed < 2**31
        torch.manual_seed(seed), np.random.seed(seed)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, False

    def reset(self, *, seed=None, options=None):
        self.seed(seed)
        self._reset_idx(torch.arange(len(self.position)))
        return self._observe(True), self.extras

    def _reset_idx(self, env_ids):
        if self.scene.terrain:
            self.scene.terrain.update_env_origins(env_ids, 1, 0)
        lengths = self.episode_length_buf[env_ids].float()
        self.extras["log"] = {"Episode/steps": lengths.mean(), "Resets": len(env_ids)}
        self._forget(env_ids)
        self.position[env_ids], self.episode_length_buf[env_ids] = torch.rand(len(env_ids), 1), 0

    def step(self, action):
        self.position += action
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reward_buf[:] = -self.cfg.rewards["distance"].weight * self.position[:, 0].abs()
        self.reset_terminated[:] = self.position[:, 0].abs() > 100
        time_outs = self.episode_length_buf >= self.max_episode_length
        if len(env_ids := (self.reset_terminated | time_outs).nonzero()[:, 0]):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self._observe(False)
            self._reset_idx(env_ids)
        return self._observe(True), self.reward_buf, self.reset_terminated, time_outs, self.extras

    def close(self):
        running.remove(self)


class ManagerBasedRLEnv(_Env):
    def _setup(self):
        self.observation_manager = ObservationManager(self)

    def _forget(self, env_ids):
        self.observation_manager.reset(env_ids)

    def _observe(self, update_history):
        return self.observation_manager.compute(update_history=update_history)


class DirectRLEnv(_Env):
    """It returns the tensors that hold its state, and each call pushes a frame, as the camera tasks do."""

    def _setup(self):
        self._frames = CircularBuffer(len(self.position))

    def _forget(self, env_ids):
        self._frames.reset(env_ids)

    def _observe(self, update_history):
        return self._compute_observations()

    def _compute_observations(self):
        self._frames.append(self.position)
        return {"policy": self.position, "history": self._frames.buffer}
