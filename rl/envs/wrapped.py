"""Moved. This goes once nothing imports it."""

from rl.envs.config_wrappers import *  # noqa: F403

OwnStatistics = StatisticsCheck  # noqa: F405
