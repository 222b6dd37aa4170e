"""Many copies of one JAX env: their random keys, time limits, resets and saved state."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl.core.errors import ConfigError
from rl.envs.jax.dlpack import jax_device, to_jax, to_torch

_jit = partial(jax.jit, compiler_options={"xla_gpu_deterministic_ops": True})

# All sub-envs' PRNG keys, then their episodes' step counts, then the leaves of their states: each [env, ...].
_Carry = list[Any]


class Batch:
    """`start` and `advance` are a `JaxSimulator`'s, and `name` is for errors."""

    def __init__(
        self,
        name: str,
        start: Callable[..., Any],
        advance: Callable[..., Any],
        time_limit: int | None,
        num_envs: int,
        device: torch.device,
    ) -> None:
        self._name, self._time_limit, self._num_envs, self._device = name, time_limit, num_envs, device
        jax_device(device)  # Refuses one that JAX lacks. The arrays that come from torch put all work there.
        self._start, self._advance = jax.jit(start), advance  # `start` is traced once, here.
        first = jax.eval_shape(self._start, jax.eval_shape(jax.random.PRNGKey, 0))
        self.state_like, self._observation_like = self._returned(first, "start", "state, observation")
        self._seeded, self._advance_all = _jit(self._blank), _jit(jax.vmap(self._advance_one))
        self._restart_ended = _jit(self._restart, donate_argnums=0)  # Torch never sees a donated array.
        self._carry: _Carry = []

    def observation_space(self) -> Space[Any]:
        return _space_of(self._observation_like)

    def reset(self, seed: int) -> Any:
        blank = self._seeded(to_jax(torch.tensor(seed, device=self._device)))
        self._carry, observations = self._restart_ended(*blank)
        return to_torch(observations)

    def stagger(self) -> None:
        """Starts the episodes' step counts at random, so that their time-outs do not come together."""
        if self._time_limit is not None:
            steps = torch.randint(self._time_limit, (self._num_envs,), dtype=torch.int32, device=self._device)
            self._carry[1] = to_jax(steps)

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        carry, final, ended, results = self._advance_all(self._carry, to_jax(actions))
        self._carry, observations = self._restart_ended(carry, final, ended)
        observations, final, (*signals, infos) = to_torch((observations, final, results))
        return observations, *signals, infos | {"final_obs": final}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: to_torch(_plain(array)).clone()
            for name, array in zip(self._names(), self._carry, strict=True)
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Follows a `reset`, whose arrays show what to expect."""
        now = dict(zip(self._names(), self._carry, strict=True))
        if name := _first_misfit({n: _plain(array) for n, array in now.items()}, state):
            raise ConfigError(
                f"The checkpoint's {name} does not fit {self._name}. Resume with the env's code and packages "
                "as they were, or start a new run with init_from."
            )
        self._carry = []
        for name, like in now.items():
            saved = to_jax(state[name].to(self._device, copy=True))
            if _is_key(like):
                saved = jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))
            self._carry.append(saved)

    def _names(self) -> list[str]:
        return ["keys", "steps", *_named(state=self.state_like)]

    # The methods below run only while JAX traces.

    def _blank(self, seed: Any) -> tuple[_Carry, Any, Any]:
        """Sub-envs that have their keys, and wait for their first reset."""
        count = self._num_envs
        keys = jax.vmap(partial(jax.random.fold_in, jax.random.PRNGKey(seed)))(jnp.arange(count))
        leaves, observations = jax.tree.map(
            lambda like: jnp.zeros((count, *like.shape), like.dtype),
            (jax.tree.leaves(self.state_like), self._observation_like),
        )
        return [keys, jnp.zeros(count, jnp.int32), *leaves], observations, jnp.ones(count, bool)

    def _start_one(self, key: Any) -> tuple[_Carry, Any]:
        key, now = jax.random.split(key)
        state, observation = self._start(now)
        return [key, jnp.int32(0), *jax.tree.leaves(state)], observation

    def _advance_one(self, carry: _Carry, action: Any) -> tuple[_Carry, Any, Any, Any]:
        (key, now), steps = jax.random.split(carry[0]), carry[1] + 1
        before = jax.tree.unflatten(jax.tree.structure(self.state_like), carry[2:])
        state, observation, reward, terminated, infos = self._returned(
            self._advance(now, before, action), "advance", "state, observation, reward, terminated, infos"
        )
        self._refuse_misfit(_named(state=state, observation=observation))
        terminated = jnp.asarray(terminated, bool)
        truncated = ~terminated & (self._time_limit is not None and steps >= self._time_limit)
        # Without a stated dtype, a Python number would be weakly typed, and JAX would compile again.
        leaves, observation = jax.tree.map(
            lambda x: x if _is_key(x) else jnp.asarray(x, jnp.result_type(x)),
            (jax.tree.leaves(state), observation),
        )
        results = reward, terminated, truncated, jax.tree.map(_plain, dict(infos))
        return [key, steps, *leaves], observation, terminated | truncated, results

    def _restart(self, carry: _Carry, observations: Any, ended: Any) -> tuple[_Carry, Any]:
        """Starts a fresh episode in each sub-env that ended.

        A reset may cost many steps, and few sub-envs end at once. So those are gathered into small batches,
        and there are as many batches as it takes: often none.
        """
        # A CPU pays for a batch's padding, and a GPU for the number of batches.
        size = math.ceil(self._num_envs / (128 if self._device.type == "cpu" else 16))
        # The padding points past the last sub-env, so what is written there is dropped.
        (waiting,) = jnp.nonzero(ended, size=self._num_envs + size, fill_value=self._num_envs)

        def restart_batch(number: Any, every: tuple[_Carry, Any]) -> Any:
            chosen = jax.lax.dynamic_slice_in_dim(waiting, number * size, size)
            fresh = jax.vmap(self._start_one)(every[0][0][chosen])
            return jax.tree.map(
                lambda old, new: old.at[chosen].set(new.astype(old.dtype), mode="drop"), every, fresh
            )

        return jax.lax.fori_loop(0, (ended.sum() + size - 1) // size, restart_batch, (carry, observations))

    def _returned(self, values: Any, method: str, wanted: str) -> tuple[Any, ...]:
        if not isinstance(values, tuple) or len(values) != len(wanted.split()):
            raise ConfigError(f"{self._name}.{method} must return: {wanted}.")
        return values

    def _refuse_misfit(self, advanced: dict[str, Any]) -> None:
        started = _named(state=self.state_like, observation=self._observation_like)
        if name := _first_misfit(started, advanced):
            old, new = (np.shape(given[name]) if name in given else None for given in (started, advanced))
            raise ConfigError(
                f"{self._name}'s {name} has the shape {old} from start, and {new} from advance. Both must "
                "give the same arrays."
            )
        for name in _named(observation=self._observation_like):
            if (old := started[name].dtype) != (new := jnp.result_type(advanced[name])):
                raise ConfigError(
                    f"{self._name}'s {name} is {old} from start, and {new} from advance. Give both one dtype."
                )


def _named(**trees: Any) -> dict[str, Any]:
    """The leaves by their paths, such as state['position']."""
    return {
        name + jax.tree_util.keystr(path): leaf
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _first_misfit(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The name of an array that only one side has, or whose shapes differ."""
    first, second = ({(name, tuple(np.shape(x))) for name, x in side.items()} for side in (ours, theirs))
    return min(first ^ second)[0] if first != second else None


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _plain(array: Any) -> Any:
    """Torch has no dtype for JAX's typed keys."""
    return jax.random.key_data(array) if _is_key(array) else array


def _space_of(observation: Any) -> Space[Any]:
    if isinstance(observation, dict):
        return spaces.Dict({name: _space_of(part) for name, part in observation.items()})
    if isinstance(observation, tuple):
        return spaces.Tuple(map(_space_of, observation))
    if not isinstance(observation, jax.ShapeDtypeStruct):
        kind = type(observation).__name__
        raise ConfigError(f"An observation must be an array, or a dict or tuple of arrays, not a {kind}.")
    dtype = observation.dtype
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, observation.shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, observation.shape, dtype)
