"""Moved. This goes once nothing imports it."""

from rl.envs.wrapper_stack import *  # noqa: F403
