"""SMARTS' `hiway-v1` as a PettingZoo env: several cars that keep their lane, change it or slow down.

SMARTS moves its cars in an order that depends on Python's hash seed, which is fixed when a process starts. So
each simulator runs in a separate process with a fixed hash seed, and runs repeat on every backend.
"""

import contextlib
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv

from rl.core import checks
from rl.core.errors import ArgumentError, TrainingError, missing_extra
from rl.system.channel import Channel
from rl.system.process import Child, end_children

if not (find_spec("sumo") and find_spec("smarts")):
    raise missing_extra("env=smarts", "smarts")

ACTIONS = ("keep_lane", "slow_down", "change_lane_left", "change_lane_right")
FEATURES = 7 + 4 * 4  # Of the car, and of each of its four nearest neighbours.
_TIMEOUT = 1200.0  # Seconds for any answer. `vec.timeout` sets a shorter limit.


class Smarts(ParallelEnv):  # type: ignore[misc]
    """conf/env/smarts.yaml explains the arguments. The reward is SMARTS' default: metres driven."""

    def __init__(
        self,
        scenario: str = "lane_drop",
        num_agents: int = 3,
        max_episode_steps: int = 200,
        odometer: bool = False,
    ) -> None:
        if scenario != "lane_drop" and not Path(scenario, "build").is_dir():
            raise ArgumentError(
                f"scenario cannot be {scenario!r}. Choose from: lane_drop, or the folder of a scenario "
                "that `scl scenario build` has built."
            )
        self.metadata = {"name": "smarts", "render_modes": []}
        self.possible_agents = [f"car_{number}" for number in range(checks.whole("num_agents", num_agents))]
        self._observation_space = spaces.Box(-np.inf, np.inf, (FEATURES,))
        self.action_spaces = {agent: spaces.Discrete(len(ACTIONS)) for agent in self.possible_agents}
        settings = checks.whole("max_episode_steps", max_episode_steps), checks.flag("odometer", odometer)
        self._child = Child("smarts", _serve, environment={"PYTHONHASHSEED": "0"})
        self._ask(scenario, self.possible_agents, FEATURES, *settings)

    def _ask(self, *message: Any) -> Any:
        self._child.channel.send(message)
        try:
            failure, self.agents, result = self._child.channel.receive(_TIMEOUT)
        except TimeoutError:
            failure = f"gave no answer for {_TIMEOUT:.0f} seconds."
        except EOFError:
            failure = f"{self._child.cause_of_death()}."
        if failure:
            self.close()
            raise TrainingError(f"SMARTS' process {failure}")
        return result

    def observation_space(self, agent: str) -> Space[Any]:
        return self._observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        return self._ask("reset", seed)

    def step(self, actions: dict[str, int]) -> Any:
        return self._ask("step", {agent: ACTIONS[action] for agent, action in actions.items()})

    def close(self) -> None:
        end_children([self._child], grace=10.0)


def _serve(channel: Channel) -> None:
    """Runs in the simulator's process. Each answer is (error text, active cars, result)."""
    with contextlib.ExitStack() as cleanup:
        try:
            from rl.envs.smarts_process import Road

            road = Road(cleanup, *channel.receive())
            channel.send(("", [], None))
            while True:
                method, argument = channel.receive()
                result = getattr(road, method)(argument)
                channel.send(("", road.agents, result))
        except Exception:  # If the parent has closed the channel, this message is dropped.
            channel.send((f"failed:\n{traceback.format_exc()}", [], None))
