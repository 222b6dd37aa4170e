"""`make_vec`, which checks its arguments and builds a vector env on the chosen backend."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.envs.gym import make_gym
from rl.system.resources import own_cores
from rl.vec.backends.base import Batching, BlockVectorEnv
from rl.vec.backends.block import Factory
from rl.vec.backends.local import SyncVectorEnv, ThreadVectorEnv
from rl.vec.backends.subproc import SubprocVectorEnv


def make_vec(
    env: str | Factory | Sequence[Factory],
    num_envs: int | None = None,
    backend: str = "sync",
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    join_spaces: bool = False,
    num_processes: int | None = None,
    timeout: float | None = None,
    max_restarts: int = 0,
    observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
    copy: bool = True,
    shared_memory: bool = True,
) -> BlockVectorEnv:
    """A `gymnasium.vector.VectorEnv`.

    Args:
        env: A Gymnasium id, a function that returns a new env, or one such function per sub-env.
        num_envs: How many sub-envs. Default: the length of the list, or else 1.
        backend: "sync" steps the sub-envs one after another, "thread" gives each a thread, and "subproc"
            steps blocks of them in child processes.
        autoreset_mode: As in Gymnasium.
        join_spaces: Allow sub-envs with different spaces. A batch is then a tuple with one
            observation or action per sub-env.
        num_processes: For "subproc". Default: the usable cores. Never more than `num_envs`.
        timeout: For "subproc" and "thread": seconds before one sub-env's call counts as hung.
        max_restarts: For "subproc": how many crashed or hung children to replace, in all.
        observation_mode: As in Gymnasium: "same", "different" bounds, or the batched and the single space.
        copy, shared_memory: Accepted as in Gymnasium, and ignored. Results are always copies.
    """
    factories = _factories(env, num_envs)
    if backend == "async":
        raise ArgumentError('backend cannot be "async". The one with child processes is "subproc".')
    backend = checks.one_of("backend", backend, ("sync", "thread", "subproc"))
    timeout = checks.optional_positive("timeout", timeout)
    max_restarts = checks.whole("max_restarts", max_restarts, least=0)
    if not isinstance(autoreset_mode, AutoresetMode):
        modes = [mode.value for mode in AutoresetMode]
        autoreset_mode = AutoresetMode(checks.one_of("autoreset_mode", autoreset_mode, modes))
    if not isinstance(observation_mode, tuple) or len(observation_mode) != 2:
        checks.one_of("observation_mode", observation_mode, ("same", "different"))
    elif not all(isinstance(space, Space) for space in observation_mode):
        raise TypeError(f"observation_mode must hold two spaces, not {observation_mode!r}.")
    if join_spaces and observation_mode != "same":
        raise ArgumentError("observation_mode has no meaning with join_spaces. Give one of them.")
    batching = Batching(autoreset_mode, join_spaces, observation_mode)
    if backend == "subproc":
        wanted = own_cores() if num_processes is None else num_processes
        processes = min(checks.whole("num_processes", wanted), len(factories))
        return SubprocVectorEnv(factories, batching, processes, timeout, max_restarts)
    if num_processes is not None or max_restarts:
        name = "max_restarts" if max_restarts else "num_processes"
        raise ArgumentError(f"{name} needs the subproc backend, not {backend}.")
    if backend == "thread":
        return ThreadVectorEnv(factories, batching, timeout)
    if timeout is not None:
        raise ArgumentError("timeout needs the subproc or thread backend: sync cannot leave a step.")
    return SyncVectorEnv(factories, batching)


def _factories(env: str | Factory | Sequence[Factory], num_envs: int | None) -> list[Factory]:
    count = None if num_envs is None else checks.whole("num_envs", num_envs)
    if isinstance(env, str):
        return [partial(make_gym, env)] * (count or 1)
    if callable(env):
        return [env] * (count or 1)
    if not isinstance(env, Sequence) or not all(map(callable, env)):
        raise ArgumentError(
            "env must be an id, a function that returns a new env, such as `lambda: MyEnv()`, "
            f"or a list of such functions, not {env!r}."
        )
    if not env:
        raise ArgumentError("env is an empty list. Give at least one factory.")
    if count not in (None, len(env)):
        raise ArgumentError(f"num_envs is {count}, but the list has {len(env)} factories. Omit it.")
    return list(cast(Sequence[Factory], env))
