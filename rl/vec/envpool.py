"""`vec=envpool`: EnvPool's C++ version of an env."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rl.core import checks
from rl.core.errors import ConfigError, needs_extra, suggestion
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.envs.calls import not_restored
from rl.system.resources import own_cores
from rl.vec.tensors import VectorTensors

with needs_extra("vec=envpool", "envpool"):
    import envpool


def make_pool(id: str, kwargs: Mapping[str, Any], **settings: Any) -> Any:
    if id not in (known := envpool.list_all_envs()):
        raise ConfigError(f"EnvPool has no {id}. {suggestion(id, known, most=0)} Or use vec=subproc.")
    for taken in kwargs.keys() & {"batch_size", "num_envs", "num_threads", "seed", "env_seed"}:
        raise ConfigError(
            f"env.kwargs.{taken} is for vec=envpool to set, from seed and the keys of vec. Remove it."
        )
    keys = envpool.make_spec(id).config._fields
    for unknown in kwargs.keys() - keys:
        raise ConfigError(f"EnvPool's {id} has no env.kwargs.{unknown}. {suggestion(unknown, keys)}")
    return envpool.make_gymnasium(id, **kwargs, **settings)


def bare_step(pool: Any) -> Callable[[np.ndarray], Any] | None:
    """`pool.step` without infos, if its observation is one array.

    It goes by EnvPool's private names, as the Python around them takes longer than a few cheap envs.
    """
    keys, ids = list(pool._state_keys), pool.all_env_ids
    if "obs" not in keys or any("success" in key for key in keys):
        return None
    pick = operator.itemgetter(*map(keys.index, ("obs", "reward", "done", "trunc")))
    send, receive, dtype = pool._send, pool._recv, pool.spec.action_array_spec["action"].dtype

    def step(actions: np.ndarray) -> Any:
        send([ids, ids, actions.astype(dtype, order="C")])
        observations, rewards, done, truncated = pick(receive())
        return observations, rewards, done & ~truncated, truncated, {}

    return step


class EnvPoolEnvs(VectorTensors):
    """`env` is `make_pool` with an id. EnvPool takes seeds only when it is built, and saves no state."""

    restarts = 0

    def __init__(
        self, env: Callable[..., Any], device: torch.device, num_envs: int, num_threads: int | None = None
    ) -> None:
        threads = own_cores() if num_threads is None else checks.whole("num_threads", num_threads)
        self._make, count = env, checks.whole("num_envs", num_envs)
        self._settings = {"num_envs": count, "num_threads": min(threads, count)}
        self._pool = env(num_envs=1, num_threads=1)
        super().__init__(EnvSpec(self._pool.observation_space, self._pool.action_space, count), device)
        self._spare_seeds: list[int] | None = None

    def reset(self, seeds: list[int]) -> Tensors:
        self._spare_seeds = None
        self._pool = self._make(seed=[seed % 2**31 for seed in seeds], **self._settings)
        reads_infos = self.outcome_keys or self._info_shapes
        self._step = (not reads_infos and bare_step(self._pool)) or self._pool.step
        return self._tensors(self._first_arrays(*self._pool.reset()))

    def step(self, env_actions: torch.Tensor) -> Tensors:
        self._steps += 1
        if self._spare_seeds is not None:
            return self.reset(self._spare_seeds)
        actions = (env_actions if self._upload is None else env_actions.cpu()).numpy()[:, 0]
        observations, rewards, terminated, truncated, infos = self._step(actions)
        first, self._finished = self._finished, np.logical_or(terminated, truncated)
        if infos:
            self._note_outcomes(infos, self._finished)
        return self._tensors(self._arrays(observations, rewards, terminated, truncated, first, infos))

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise ConfigError(f"Cannot call {method!r}: EnvPool's envs have no Python methods. Use vec=subproc.")

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def restore(self, state: dict[str, Any], seeds: list[int]) -> list[str]:
        self._steps, self._spare_seeds = state["steps"], seeds
        return [not_restored("EnvPool saves no state, and starts new episodes")]

    def close(self) -> None:
        self._pool.close()
