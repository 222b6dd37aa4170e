"""Patches two ways in which Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv` lose what a sub-env gave.

With same-step autoreset, they keep an episode's last observation and info uncopied while the env resets, and
the env may write into both. And an info's column takes the type of its first value, so 0.7 after 0 becomes 0.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, async_vector_env

from rl.vec.backends.infos import detached

_PACKING = threading.RLock()


@contextlib.contextmanager
def patching_async_children() -> Iterator[None]:
    """Patches the sub-envs of any `AsyncVectorEnv` built inside. They are out of reach once it is built."""
    module: Any = async_vector_env
    with _PACKING:
        pack = module.CloudpickleWrapper
        module.CloudpickleWrapper = lambda make: pack(partial(_made_in_child, make))
        try:
            yield
        finally:
            module.CloudpickleWrapper = pack


def patch_vector_env(vec: Any) -> None:
    """Patches an unwrapped vector env in place, if it is one of Gymnasium's."""
    if isinstance(vec, SyncVectorEnv) and vec.autoreset_mode is AutoresetMode.SAME_STEP:
        for env in vec.envs:
            _copy_last_steps(env)
    if isinstance(vec, (SyncVectorEnv, AsyncVectorEnv)):
        vars(vec)["_add_info"] = partial(_add_info_promoted, vec._add_info)


def _made_in_child(make: Callable[[], Any]) -> Any:
    return _copy_last_steps(make())


def _copy_last_steps(env: Any) -> Any:
    """Patches `step` in place. A wrapper would hide the env's attributes from code that holds the env."""
    env.step = partial(_step, env.step)
    return env


def _step(step: Callable[[Any], Any], action: Any) -> Any:
    observation, reward, terminated, truncated, info = result = step(action)
    if terminated or truncated:
        return *copy.deepcopy((observation, reward, terminated, truncated)), detached(info)
    return result


def _add_info_promoted(
    add: Callable[..., Any], columns: dict[str, Any], info: dict[str, Any], index: int
) -> Any:
    for key, value in info.items():
        column = columns.get(key)
        if (
            type(column) is np.ndarray
            and column.dtype.kind in "biu"
            and (new := np.asarray(value).dtype).kind in "iuf"
        ):
            columns[key] = column.astype(np.promote_types(column.dtype, new), copy=False)
    return add(columns, info, index)
