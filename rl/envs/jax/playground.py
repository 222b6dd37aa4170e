"""MuJoCo Playground (Zakka et al., 2025), on MJX."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from gymnasium import spaces

from rl.core import checks
from rl.core.errors import ArgumentError
from rl.envs.jax import PRIVILEGED, JaxSimulator
from rl.envs.jax.packages import importing
from rl.envs.robots.tasks import find_task

_DOWNLOAD = "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"


class Playground(JaxSimulator):
    """`kwargs` change the task's config.

    The infos are the task's own, its metrics, and each metric's sum over the episode, as `NAME_sum`.
    """

    def __init__(
        self, task: str, num_envs: int, device: torch.device, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        with importing("env=playground", "playground"):
            import jax
            from mujoco_playground import dm_control_suite, locomotion, manipulation, registry

            from rl.envs.jax.dlpack import jax_device
        # The suites also list the tasks that a user has registered, which `registry.ALL_ENVS` does not.
        task = find_task(
            task, lambda: dm_control_suite.ALL_ENVS + locomotion.ALL_ENVS + manipulation.ALL_ENVS
        )
        config = _changed(registry.get_default_config(task), kwargs or {})
        length = checks.whole("kwargs.episode_length", config.episode_length)
        self._repeat = checks.whole("kwargs.action_repeat", config.action_repeat)
        if task not in dm_control_suite.ALL_ENVS:
            _refuse_missing_robots(task)
        with jax.default_device(jax_device(device)):
            self._task = registry.load(task, config)
        self.max_episode_steps = math.ceil(length / self._repeat)
        self.action_space = spaces.Box(-1, 1, (self._task.action_size,))
        super().__init__(num_envs, device)
        _, sums = self._batch.state_like
        self.log_info = [f"{name}_sum" for name in sums]
        if self.actor_keys:
            self.critic_keys = [PRIVILEGED]  # Playground's tasks put what the actor sees into it.

    def start(self, key: Any) -> tuple[Any, Any]:
        import jax

        with jax.default_matmul_precision("highest"):  # On a GPU, the default is too coarse for the physics.
            state = self._task.reset(key)
        sums = {name: 0.0 for name, value in state.metrics.items() if jax.numpy.ndim(value) == 0}
        return (state, sums), state.obs

    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """A task keeps its own key in its state. An action is not repeated past a termination."""
        import jax

        def once(so_far: Any) -> Any:
            count, state, sums, reward = so_far
            state = self._task.step(state, action)
            sums = {name: total + state.metrics[name] for name, total in sums.items()}
            return count + 1, state, sums, reward + state.reward

        def goes_on(so_far: Any) -> Any:
            count, state, *_ = so_far
            return (count == 0) | ((count < self._repeat) & (state.done == 0))

        def as_dtype_of(array: Any, like: Any) -> Any:
            return jax.numpy.asarray(array, like.dtype)

        first = 0, *state, 0.0
        with jax.default_matmul_precision("highest"):
            if self._repeat == 1:
                _, state, sums, reward = once(first)
            else:  # A loop must keep its dtypes, and a task's reset may write 0 where its step has floats.
                first = jax.tree.map(as_dtype_of, first, jax.eval_shape(once, first))
                _, state, sums, reward = jax.lax.while_loop(goes_on, once, first)
        infos = state.info | state.metrics | {f"{name}_sum": total for name, total in sums.items()}
        return (state, sums), state.obs, reward, state.done, infos


def _refuse_missing_robots(task: str) -> None:
    """Playground would start a download in each job and rank, and take a half-written folder for whole."""
    from mujoco_playground._src.mjx_env import MENAGERIE_PATH

    if not any(MENAGERIE_PATH.glob("*/*.xml")):
        first = "Remove that folder. Then download" if MENAGERIE_PATH.exists() else "Download"
        raise ArgumentError(
            f"task {task} needs the robots of MuJoCo Menagerie, which are not in {MENAGERIE_PATH}. {first} "
            f'them once, with git and the internet: python -c "{_DOWNLOAD}"'
        )


def _changed(config: Any, kwargs: Mapping[str, Any]) -> Any:
    if "impl" in config:
        config.impl = "jax"
    known = dict(_flat(config.to_dict()))
    for name, value in _flat(kwargs):
        checks.one_of("kwargs' key", name, known)
        try:
            config.update_from_flattened_dict({name: value})
        except TypeError:
            raise ArgumentError(f"kwargs.{name} must be like {known[name]!r}, not {value!r}.") from None
    if config.get("impl", "jax") != "jax" or config.get("vision"):
        raise ArgumentError(
            "kwargs asks for MJX's Warp backend, or for vision, which needs it. Its envs share arrays, so "
            "they cannot be reset one by one. Leave out impl and vision, or use env=mjlab."
        )
    return config


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
