"""`vec=mujoco`: Gymnasium's planar MuJoCo tasks, all stepped in one call, on threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl.core import checks
from rl.core.errors import ConfigError, needs_extra
from rl.system.resources import own_cores
from rl.vec.external import ExternalEnvs

with needs_extra("vec=mujoco", "mujoco"):
    from mujoco.batch import Batch

_STATE = ("time", "qpos", "qvel", "qacc_warmstart")


class _Task(NamedTuple):
    """A task's constants.

    With `heights`, the body earns 1 for each step within all the limits, and terminates outside them.
    """

    control_cost: float
    velocity_clip: float = math.inf
    heights: tuple[float, float] | None = None
    max_angle: float = math.inf
    largest: float = math.inf  # The limit on every other position and velocity.


TASKS = {
    "HalfCheetah-v5": _Task(0.1),
    "Hopper-v5": _Task(1e-3, 10, (0.7, math.inf), 0.2, 100),
    "Walker2d-v5": _Task(1e-3, 10, (0.8, 2.0), 1.0),
}


class Locomotion(VectorEnv[Any, Any, Any]):
    """Gives the same bits as Gymnasium's `SyncVectorEnv`, in the infos too."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, id: str, num_envs: int, max_episode_steps: int = 1000, threads: int = 1) -> None:
        self._task = TASKS[id]
        self.max_episode_steps = checks.whole("kwargs.max_episode_steps", max_episode_steps)
        single: Any = gymnasium.make(id).unwrapped
        self._single = single  # This Gymnasium env draws the initial states.
        self.num_envs, self._batch = num_envs, Batch(self._single.model, num_envs, min(threads, num_envs))
        self.single_observation_space = self._single.observation_space
        self.single_action_space = self._single.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._arrays = {name: self._batch.bind(name) for name in _STATE}
        self._arrays |= {"clocks": np.zeros(num_envs, np.int64), "finished": np.zeros(num_envs, np.bool_)}
        self._controls = self._batch.bind("ctrl")
        self._generators = [np.random.default_rng() for _ in range(num_envs)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._generators = [np.random.default_rng(seed + index) for index in range(self.num_envs)]
        self._start(np.arange(self.num_envs))
        self._arrays["finished"][:] = False
        return self._observations(), self._position_infos()

    def _start(self, indices: np.ndarray) -> None:
        for index in indices:
            self._single.np_random = self._generators[index]
            self._single.reset()
            for name in _STATE:
                self._arrays[name][index] = getattr(self._single.data, name)
        self._arrays["clocks"][indices] = 0

    def _observations(self) -> np.ndarray:
        fastest = self._task.velocity_clip
        return np.concatenate([self._arrays["qpos"][:, 1:], self._arrays["qvel"].clip(-fastest, fastest)], 1)

    def _position_infos(self) -> dict[str, np.ndarray]:
        positions = self._arrays["qpos"]
        infos = {"x_position": positions[:, 0].copy()}
        if self._task.heights is not None:
            infos["z_distance_from_origin"] = positions[:, 1] - self._single.init_qpos[1]
        return infos

    def step(self, actions: Any) -> Any:
        task, arrays = self._task, self._arrays
        positions, starting = arrays["qpos"], arrays["finished"].copy()
        before, self._controls[:] = positions[:, 0].copy(), actions
        self._batch.step(nstep=self._single.frame_skip)
        arrays["clocks"] += 1
        rewards = speeds = (positions[:, 0] - before) / self._single.dt
        terminated = np.zeros(self.num_envs, np.bool_)
        step_infos = {"x_velocity": speeds, "reward_forward": speeds}
        if task.heights is not None:
            upright = (task.heights[0] < positions[:, 1]) & (positions[:, 1] < task.heights[1])
            upright &= abs(positions[:, 2]) < task.max_angle
            upright &= (abs(np.concatenate([positions[:, 2:], arrays["qvel"]], 1)) < task.largest).all(1)
            rewards, terminated = rewards + upright, ~upright & ~starting
            step_infos["reward_survive"] = upright * 1.0
        step_infos["reward_ctrl"] = -task.control_cost * np.square(actions).sum(1)
        rewards = np.where(starting, 0.0, rewards + step_infos["reward_ctrl"])
        self._start(starting.nonzero()[0])
        truncated = arrays["clocks"] >= self.max_episode_steps
        arrays["finished"][:] = terminated | truncated
        infos = (
            self._position_infos() | step_infos | dict.fromkeys((f"_{key}" for key in step_infos), ~starting)
        )
        return self._observations(), rewards, terminated, truncated, infos

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: np.array(array) for name, array in self._arrays.items()}
        return arrays | {"generators": [generator.bit_generator.state for generator in self._generators]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self._arrays.items():
            array[...] = state[name]
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            generator.bit_generator.state = saved


class MujocoEnvs(ExternalEnvs):
    """`env` is `Locomotion` with an id."""

    def __init__(
        self, env: Callable[..., Any], device: torch.device, num_envs: int, num_threads: int | None = None
    ) -> None:
        threads = own_cores() if num_threads is None else checks.whole("num_threads", num_threads)
        super().__init__(partial(env, threads=threads), device, num_envs)


def locomotion(keys: dict[str, Any]) -> Callable[..., Any]:
    """The factory for an env config, which must name one of `TASKS` by its id."""
    kwargs = dict(keys.get("kwargs") or {})
    plain = (
        kwargs.keys() <= {"max_episode_steps"}
        and keys.get("frame_stack", 1) == 1
        and not keys.get("action_mask")
    )
    if keys.get("id") not in TASKS or not plain:
        raise ConfigError(
            f"vec=mujoco has {', '.join(TASKS)}, with no setting but env.kwargs.max_episode_steps. "
            "For anything else, use vec=subproc."
        )
    return partial(Locomotion, keys["id"], **kwargs)
