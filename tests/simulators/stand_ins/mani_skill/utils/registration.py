import sys

import gymnasium
import torch


class Reach(gymnasium.Env):
    """A point on a line, which succeeds beyond 2."""

    limit = 4

    def __init__(
        self, num_envs=1, obs_mode="state", reconfiguration_freq=0, sim_backend="auto", render_backend="gpu"
    ):
        if sim_backend == "physx_cpu" and num_envs > 1:
            raise RuntimeError("Cannot set the sim backend to 'cpu' and have multiple environments.")
        self.num_envs, self.obs_mode, self.reconfiguration_freq = num_envs, obs_mode, reconfiguration_freq
        self.backends = sim_backend, render_backend
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (1,))
        self.position, self._elapsed_steps = torch.zeros(num_envs, 1), torch.zeros(num_envs).int()

    @property
    def elapsed_steps(self):
        return self._elapsed_steps

    def reset(self, *, seed=None, options=None):
        assert seed is None or (type(seed) is int and seed < 2**32)
        env_idx = (options or {}).get("env_idx", torch.arange(self.num_envs))
        if self.reconfiguration_freq and len(env_idx) < self.num_envs:
            raise RuntimeError("Cannot do a partial reset and reconfigure the environment.")
        self.position[env_idx], self._elapsed_steps[env_idx] = 0.0, 0
        return self._observe(), self._info() | {"reconfigure": False}

    def _info(self):
        return {"elapsed_steps": self._elapsed_steps, "success": self.position[:, 0] > 2}

    def _observe(self):
        if self.obs_mode == "state":
            return self.position.clone()
        camera = {"rgb": torch.zeros(self.num_envs, 36, 36, 3, dtype=torch.uint8)}
        agent = {"qpos": self.position.clone(), "is_grasped": self.position[:, 0] > 1, "controller": {}}
        return {"agent": agent, "extra": {}, "sensor_data": {"base_camera": camera}}

    def step(self, action):
        self.position += action
        self._elapsed_steps += 1
        info, truncated = self._info(), self._elapsed_steps >= self.limit
        return self._observe(), self.position[:, 0].clone(), info["success"].clone(), truncated, info


def without_assets(**kwargs):
    sys.exit()  # With status 0, after the user has declined the download.


def without_vulkan(**kwargs):
    raise RuntimeError('Failed to find a supported physical device "cpu"')


REGISTERED_ENVS = {"Reach-v1": Reach, "Kitchen-v1": without_assets, "Blind-v1": without_vulkan}
REGISTERED_ENVS["PickCube-v1"] = lambda control_mode, **kwargs: Reach(**kwargs)  # As in the manual.
for name, make in REGISTERED_ENVS.items():
    gymnasium.register(name, make, disable_env_checker=True)
