"""Moved. This goes once nothing imports it."""

from rl.envs.checks.random_play import *  # noqa: F403
