"""A stand-in for Playground's robots, whose assets need a download: their contract, with no physics."""

import jax
import jax.numpy as jnp
from ml_collections import config_dict
from mujoco_playground import State, dm_control_suite


def default_config():
    scales = config_dict.create(push=1.0)
    return config_dict.create(
        episode_length=5, action_repeat=1, falls_at=99, impl="warp", reward=config_dict.create(scales=scales)
    )


class Robot:
    """Pays its step's number. Like the robots, it edits its dicts in place and keeps its key in `info`."""

    action_size = 2

    def __init__(self, config, config_overrides=None):
        assert config.impl == "jax"
        self._config = config

    def reset(self, rng):
        rng, key = jax.random.split(rng)
        info, metrics = {"rng": rng, "step": 0}, {"reward/push": 0}
        friction = jax.random.uniform(key)
        return State(friction, self._observed(friction, info), *jnp.zeros(2), metrics, info)

    def step(self, state, action):
        state.info["step"] += 1
        state.metrics["reward/push"] = reward = state.info["step"] * self._config.reward.scales.push
        done = jnp.float32(state.info["step"] == self._config.falls_at)
        return state.replace(obs=self._observed(state.data, state.info), reward=reward, done=done)

    def _observed(self, friction, info):
        seen = jnp.float32([info["step"]])
        return {"state": seen, "privileged_state": jnp.append(seen, friction)}


dm_control_suite.register_environment("StandInRobot", Robot, default_config)
