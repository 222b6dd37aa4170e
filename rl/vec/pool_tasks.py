"""Moved. This goes once nothing imports it."""

from rl.vec.envpool.tasks import *  # noqa: F403
