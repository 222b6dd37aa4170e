"""Small JAX envs. Only tests import this file, since the default suite has no JAX."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

from rl.envs.jax import JaxSimulator


class Counter(JaxSimulator):
    """Observes (the episode's own random number, its step count, this step's noise). Action 1 terminates."""

    action_space = spaces.Discrete(2)
    max_episode_steps = 3

    def start(self, key):
        first, kept = jax.random.split(jax.random.wrap_key_data(key))
        observation = jnp.array([jax.random.uniform(first), 0, 0])
        return {"observation": observation, "key": kept, "count": 0}, observation

    def advance(self, key, state, action):
        kept, now = jax.random.split(state["key"])
        count, noise = state["count"] + 1, jax.random.uniform(key) + jax.random.uniform(now)
        observation = jnp.array([state["observation"][0], count, noise])
        state = {"observation": observation, "key": kept, "count": count}
        return state, observation, noise, action == 1, {"count": count}


class Echo(JaxSimulator):
    """Its state, observation and info are one array: the last action. It pays the action before that."""

    action_space = spaces.Box(-1, 1, (16,))

    def start(self, key):
        return jnp.zeros(16), jnp.zeros(16)

    def advance(self, key, state, action):
        return action, action, state[0], False, {"last": action, "before": state}


class Slow(Echo):
    """Adds 200,000 to the action, one by one, so that JAX is still at work when its call returns."""

    def advance(self, key, state, action):
        total = jax.lax.fori_loop(0, 200_000, lambda _, x: jnp.abs(x) + 1, action)
        return total, total, 0.0, False, {}


class Mixed(JaxSimulator):
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    max_episode_steps = 4

    def start(self, key):
        return (), self._observed(jnp.zeros(2), 0)

    def advance(self, key, state, action):
        return (), self._observed(action["move"], action["gear"]), action["gear"], False, {}

    def _observed(self, move, gear):
        return {"move": move, "flags": jnp.arange(3) == gear, "gear": (jnp.int32(gear), jnp.uint8([gear]))}


class Growing(Echo):
    def advance(self, key, state, action):
        return jnp.zeros(17), action, 0.0, False, {}


class StartsWhole(Echo):
    def start(self, key):
        return jnp.zeros(16), jnp.zeros(16, int)


class NoInfos(Echo):
    def advance(self, key, state, action):
        return state, action, 0.0, False


class Privileged(JaxSimulator):
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 3

    def start(self, key):
        seen, hidden = jax.random.normal(key, (2, 1))
        return (), {"state": seen, "privileged_state": hidden}

    def advance(self, key, state, action):
        return *self.start(key), action[0], False, {}
