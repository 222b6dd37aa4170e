"""`vec=envpool`: EnvPool's C++ version of an env."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rl.core import checks
from rl.core.errors import ConfigError
from rl.core.outcomes import UNSHAPED_RETURN
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec, FrameStack
from rl.system.mujoco_log import no_log_file_in_envpool
from rl.system.resources import own_cores
from rl.vec.envpool.tasks import NO_LIMIT, PoolTask, make_pool
from rl.vec.snapshots.calls import not_restored
from rl.vec.tensors import VectorTensors


def bare_step(pool: Any, limit: int = NO_LIMIT) -> Callable[[np.ndarray], Any] | None:
    """A faster `pool.step` without infos. None if the observation is nested, or an info reports success.

    `limit` is the time limit, for a pool that does not apply one. This uses EnvPool's private names, because
    its public `step` takes longer than a few cheap envs do.
    """
    keys, ids = list(pool._state_keys), pool.all_env_ids
    if "obs" not in keys or any("success" in key for key in keys):
        return None
    pick = operator.itemgetter(*map(keys.index, ("obs", "reward", "done", "trunc", "elapsed_step")))
    send, receive, dtype = pool._send, pool._recv, pool.spec.action_array_spec["action"].dtype
    over = keys.index("info:terminated") if "info:terminated" in keys else None
    limits = None if limit == NO_LIMIT else np.full(len(ids), limit, np.int32)

    def step(actions: np.ndarray) -> Any:
        send([ids, ids, actions.astype(dtype, order="C")])
        observations, rewards, done, truncated, elapsed = pick(state := receive())
        if limits is not None:
            return observations, rewards, done, elapsed >= limits, {}
        return observations, rewards, done & ~truncated if over is None else state[over] != 0, truncated, {}

    return step


class EnvPoolEnvs(VectorTensors):
    """EnvPool takes seeds only when it is built, and saves no state."""

    restarts = 0

    def __init__(
        self, env: PoolTask, device: torch.device, num_envs: int, num_threads: int | None = None
    ) -> None:
        threads = own_cores() if num_threads is None else checks.whole("num_threads", num_threads)
        self._task, count = env, checks.whole("num_envs", num_envs)
        self._settings = {"num_envs": count, "num_threads": min(threads, count)}
        no_log_file_in_envpool(env.family)
        self._pool = make_pool(env.id, env.kwargs, num_envs=1, num_threads=1)
        keys, atari = self._pool.config, env.family == "atari"
        self._by_life = atari and keys["episodic_life"]
        self._shaped = self._by_life or (atari and keys["reward_clip"])
        stacks = atari and keys["gray_scale"] and keys["stack_num"] > 1
        stack = FrameStack("observation", keys["stack_num"], zero_padded=False) if stacks else None
        spaces = self._pool.observation_space, self._pool.action_space
        super().__init__(EnvSpec(*spaces, count, frame_stack=stack), device)
        limit = min(env.limit, keys["max_episode_steps"] or NO_LIMIT)
        self.time_limit = None if limit == NO_LIMIT else limit
        self._nested = self.spec.action_layout.nested
        self._pending_reset: list[int] | None = None  # Its seeds, after a restore.

    def reset(self, seeds: list[int]) -> Tensors:
        task, self._pending_reset = self._task, None
        self._pool = make_pool(task.id, task.kwargs, seed=[seed % 2**31 for seed in seeds], **self._settings)
        self._scores = np.zeros(self.spec.num_envs)  # Each running game's unshaped return.
        self._ages = np.zeros(self.spec.num_envs, int)  # Steps since the last lost life.
        # The sub-envs that reached our time limit, which the pool would not reset.
        self._cut: np.ndarray | None = None
        reads_infos = self.outcome_keys or self._info_shapes or self._shaped or task.family == "minigrid"
        outlasts = self._pool.config["max_episode_steps"] > task.limit or task.limit == NO_LIMIT
        bare = outlasts and not reads_infos and not self._nested and bare_step(self._pool, task.limit)
        self._step = bare or self._full_step
        return self._tensors(self._first_arrays(*self._pool.reset()))

    def step(self, env_actions: torch.Tensor) -> Tensors:
        self._steps += 1
        if self._pending_reset is not None:
            return self.reset(self._pending_reset)
        actions = (env_actions if self._upload is None else env_actions.cpu()).numpy()[:, 0]
        step = self._step(actions) if self._cut is None else self._full_step(actions)
        observations, rewards, terminated, truncated, infos = step
        first, self._finished = self._finished, np.logical_or(terminated, truncated)
        self._cut = truncated if b"\1" in truncated.tobytes() and self._task.limit != NO_LIMIT else None
        if infos or self.outcomes:
            self._note_outcomes(infos, self._finished)
        return self._tensors(self._arrays(observations, rewards, terminated, truncated, first, infos))

    def _full_step(self, actions: np.ndarray) -> Any:
        task = self._task
        observations, rewards, terminated, truncated, infos = self._stepped_or_reset(actions)
        if "terminated" in infos:
            terminated = terminated | (infos["terminated"] != 0)
        if task.family == "minigrid":  # MiniGrid gives a reward only at a termination.
            terminated = terminated | (rewards != 0)
        if task.horizon:
            used = infos["elapsed_step"].astype(np.float32) / np.float32(task.horizon)
            rewards = np.where(rewards > 0, 1 - 0.9 * used, rewards)
        truncated = truncated | (infos["elapsed_step"] >= task.limit)
        if self._by_life and self.spec.frame_stack:
            self._restart_frame_stacks(observations)
        if self._shaped:
            over, scores = truncated | (infos["terminated"] != 0), self._scores + infos["reward"]
            infos |= {UNSHAPED_RETURN: scores, f"_{UNSHAPED_RETURN}": over}
            self._scores = np.where(over, 0, scores)
        return observations, rewards, terminated, truncated, infos

    def _restart_frame_stacks(self, stacks: np.ndarray) -> None:
        """Overwrites the frames from before a lost life with the new life's first frame, as after a reset."""
        self._ages = np.where(self._finished, 0, self._ages + 1)
        for index in np.flatnonzero(self._ages < stacks.shape[1] - 1):
            start = -1 - self._ages[index]
            stacks[index, :start] = stacks[index, start]

    def _stepped_or_reset(self, actions: np.ndarray) -> Any:
        if self._cut is None:
            return self._pool.step(self._nest(actions))
        cut, others = (np.flatnonzero(chosen).astype(np.int32) for chosen in (self._cut, ~self._cut))
        observations, infos = self._pool.reset(cut)
        no = np.zeros(len(cut), np.bool_)
        started = observations, no.astype(np.float32), no, no, infos
        if not len(others):
            return started
        stepped = self._pool.step(self._nest(actions[others]), others)
        return _joined(started, stepped, np.argsort(np.concatenate([cut, others])))

    def _nest(self, actions: np.ndarray) -> Any:
        return self.spec.action_layout.from_flat(actions) if self._nested else actions

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise ConfigError(f"Cannot call {method!r}: EnvPool's envs have no Python methods. Use vec=subproc.")

    def start_anew(self, seeds: list[int]) -> None:
        self._pending_reset = seeds

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps, self._pending_reset = state["steps"], seeds
        return [not_restored("EnvPool saves no state, and starts new episodes")]

    def close(self) -> None:
        self._pool.close()


def _joined(one: Any, other: Any, order: np.ndarray) -> Any:
    """Concatenates two nested batches, and puts the rows in this order."""
    if isinstance(one, dict):
        return {key: _joined(one[key], other[key], order) for key in one}
    if isinstance(one, tuple):
        return tuple(_joined(*pair, order) for pair in zip(one, other, strict=True))
    return np.concatenate([one, other])[order]
