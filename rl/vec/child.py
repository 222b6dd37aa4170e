"""Moved. This goes once nothing imports it."""

from rl.vec.backends.child import *  # noqa: F403
