"""Moved. This goes once nothing imports it."""

from rl.envs.checks.api import *  # noqa: F403
