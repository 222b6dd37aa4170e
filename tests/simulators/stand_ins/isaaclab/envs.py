"""A point on a line, which should stay at 0. The critic also sees the episode's clock."""

import gymnasium
import numpy as np
import torch

from isaaclab import app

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


class ManagerBasedRLEnv(gymnasium.Env):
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

    def seed(self, seed):
        assert type(seed) is int and 0 <= seed < 2**31
        torch.manual_seed(seed), np.random.seed(seed)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, False

    def reset(self, *, seed=None, options=None):
        self.seed(seed)
        self._reset_idx(torch.arange(len(self.position)))
        return self._observe(), self.extras

    def _reset_idx(self, env_ids):
        if self.scene.terrain:
            self.scene.terrain.update_env_origins(env_ids, 1, 0)
        self.extras["log"] = {
            "Episode/steps": self.episode_length_buf[env_ids].float(),
            "Resets": len(env_ids),
        }
        self.position[env_ids], self.episode_length_buf[env_ids] = torch.rand(len(env_ids), 1), 0

    def _observe(self):
        critic = torch.cat([self.position, self.episode_length_buf[:, None]], 1)
        return {"policy": self.position.clone(), "critic": critic}

    def step(self, action):
        self.position += action
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reward_buf[:] = -self.cfg.rewards["distance"].weight * self.position[:, 0].abs()
        self.reset_terminated[:] = self.position[:, 0].abs() > 100
        time_outs = self.episode_length_buf >= self.max_episode_length
        if len(env_ids := (self.reset_terminated | time_outs).nonzero()[:, 0]):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self._observe()
            self._reset_idx(env_ids)
        return self._observe(), self.reward_buf, self.reset_terminated, time_outs, self.extras

    def close(self):
        running.remove(self)


class DirectRLEnv(ManagerBasedRLEnv):
    """A direct task writes its own observations. This one returns the tensor that holds its state."""

    def _observe(self):
        self.extras["success"] = self.position[:, 0].abs() < 1000
        return {"policy": self.position}
