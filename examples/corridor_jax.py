"""The corridor in JAX: python train.py --config-dir examples env=corridor_jax vec=gpu"""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from rl.envs.jax import JaxSimulator


class JaxCorridor(JaxSimulator):
    action_space = spaces.Discrete(2)
    max_episode_steps = 50

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        position = jax.random.randint(key, (), 0, 10)
        return position, jnp.float32([position])

    def advance(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        position = jnp.maximum(state + 2 * action - 1, 0)
        arrived = position == 10
        return position, jnp.float32([position]), -1.0, arrived, {"success": arrived}
