"""SMARTS' `hiway-v1` as a PettingZoo env: several cars that keep, change or slow down in their lanes."""

import contextlib
import os
import random
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv

from rl.core import checks
from rl.core.errors import ArgumentError, needs_extra, warn_once

_HASH_SEED = os.environ.get(
    "PYTHONHASHSEED", "random"
)  # Read first: importing SMARTS sets it, too late to act.

with needs_extra("env=smarts", "smarts"):
    import sumo
    from smarts import sstudio
    from smarts.core.agent_interface import AgentInterface, AgentType, NeighborhoodVehicles
    from smarts.core.scenario import Scenario
    from smarts.env.gymnasium.hiway_env_v1 import HiWayEnvV1
    from smarts.sstudio import sstypes

_NEIGHBOURS, _SIGHT = 4, 50.0  # The nearest cars that an agent sees, and within how many metres.
_ACTIONS = ("keep_lane", "slow_down", "change_lane_left", "change_lane_right")
_LEADS_TO = (0, 0, 1)  # In `lane_drop`, the two right lanes merge.
_MOST_VARIATIONS = 1000  # Of a scenario's traffic and missions, whose number grows as a factorial.
_GLOBAL_STREAMS = threading.Lock()


class Smarts(ParallelEnv):  # type: ignore[misc]
    """conf/env/smarts.yaml explains the arguments. The reward is SMARTS' own: metres driven."""

    def __init__(
        self,
        scenario: str = "lane_drop",
        num_agents: int = 3,
        max_episode_steps: int = 200,
        odometer: bool = False,
    ) -> None:
        if _HASH_SEED == "random":
            warn_once(
                "SMARTS moves its cars in an order that depends on Python's hash seed, so this run cannot be "
                "repeated to the bit. Start it with PYTHONHASHSEED=0."
            )
        self._odometer = checks.flag("odometer", odometer)
        self.metadata = {"name": "smarts", "render_modes": []}
        self.possible_agents = [f"car_{number}" for number in range(checks.whole("num_agents", num_agents))]
        interface = AgentInterface.from_type(
            AgentType.Laner,
            max_episode_steps=checks.whole("max_episode_steps", max_episode_steps),
            neighborhood_vehicle_states=NeighborhoodVehicles(radius=_SIGHT),
        )
        self._observation_space = spaces.Box(-np.inf, np.inf, (7 + 4 * _NEIGHBOURS,))
        self.action_spaces = {agent: spaces.Discrete(len(_ACTIONS)) for agent in self.possible_agents}
        self._streams: Any = random.Random(0).getstate(), np.random.RandomState(0).get_state()
        with contextlib.ExitStack() as cleanup, self._own_streams():
            if scenario == "lane_drop":
                scenario = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lane_drop"))
                _build_lane_drop(Path(scenario), num_agents)
            elif not Path(scenario, "build").is_dir():
                raise ArgumentError(
                    f"scenario cannot be {scenario!r}. Choose from: lane_drop, or the folder of a scenario "
                    "that `scl scenario build` has built."
                )
            self._env = HiWayEnvV1(
                [scenario],
                dict.fromkeys(self.possible_agents, interface),
                headless=True,
                observation_options="unformatted",
                action_options="unformatted",
            )
            cleanup.callback(self._env.close)
            variations = Scenario.scenario_variations(
                [scenario], self.possible_agents, shuffle_scenarios=False, circular=False
            )
            self._variations = list(islice(variations, _MOST_VARIATIONS))
            self._cleanup = cleanup.pop_all()

    @contextlib.contextmanager
    def _own_streams(self) -> Iterator[None]:
        """SMARTS draws from the global streams, which the envs of one process would otherwise share."""

        def swap() -> None:
            (python, numpy), self._streams = self._streams, (random.getstate(), np.random.get_state())
            random.setstate(python)
            np.random.set_state(numpy)

        with _GLOBAL_STREAMS:
            swap()
            try:
                yield
            finally:
                swap()

    def observation_space(self, agent: str) -> Space[Any]:
        return self._observation_space

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:  # SMARTS' own seeding comes only after its reset.
            self._streams = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        with self._own_streams():
            observations, _ = self._env.reset(options={"scenario": random.choice(self._variations)})
        self.agents, self._metres = list(observations), dict.fromkeys(self.possible_agents, 0.0)
        return self._observe(observations), {agent: {} for agent in self.agents}

    def _observe(self, observations: dict[str, Any]) -> dict[str, np.ndarray]:
        for agent, seen in observations.items():  # SMARTS' `distance_travelled` is of the last step alone.
            self._metres[agent] = self._odometer * self._metres[agent] + seen.distance_travelled
        return {agent: _features(seen, self._metres[agent]) for agent, seen in observations.items()}

    def step(self, actions: dict[str, int]) -> Any:
        with self._own_streams():
            observations, rewards, done, _, _ = self._env.step({a: _ACTIONS[n] for a, n in actions.items()})
            self.agents = [agent for agent in observations if not done[agent]]
            while not self.agents and not done["__all__"]:  # Some have yet to enter.
                joining, _, later, _, _ = self._env.step({})
                observations, done, self.agents = observations | joining, done | later, list(joining)
        # SMARTS sets both flags for every end; its events tell a time limit from the others.
        cut = {a: done[a] and _only_out_of_time(seen.events) for a, seen in observations.items()}
        return (
            self._observe(observations),
            {agent: float(rewards.get(agent, 0)) for agent in observations},
            {agent: done[agent] and not cut[agent] for agent in observations},
            cut,
            {agent: {} for agent in observations},
        )

    def close(self) -> None:
        self._cleanup.close()


def _only_out_of_time(events: Any) -> bool:
    others = (events.collisions, events.off_road, events.off_route, events.reached_goal)
    return bool(events.reached_max_episode_steps) and not any(others)


def _features(observation: Any, metres: float) -> np.ndarray:
    """The car in its lane, and then each neighbour: present, ahead, to the left, and its relative speed."""
    ego, features = observation.ego_vehicle_state, np.zeros(7 + 4 * _NEIGHBOURS, np.float32)
    here = np.array(ego.position[:2])
    features[:3] = ego.speed, ego.steering, metres
    if paths := observation.waypoint_paths:
        lane = min((path[0] for path in paths), key=lambda waypoint: waypoint.dist_to(here))
        lanes = len({path[0].lane_index for path in paths})
        features[3:7] = (
            lane.signed_lateral_error(here),
            lane.relative_heading(ego.heading),
            lane.lane_index,
            lanes,
        )
    ahead = np.array([-np.sin(ego.heading), np.cos(ego.heading)])  # Heading 0 is north.
    offsets = [
        (np.array(car.position[:2]) - here, car.speed) for car in observation.neighborhood_vehicle_states
    ]
    nearest = sorted(offsets, key=lambda pair: float(pair[0] @ pair[0]))
    for slot, (offset, speed) in zip(features[7:].reshape(-1, 4), nearest, strict=False):
        slot[:] = 1, offset @ ahead, offset @ [-ahead[1], ahead[0]], speed - ego.speed
    return features


def _build_lane_drop(folder: Path, num_agents: int) -> None:
    """300 m of road that narrows from three lanes to two, with slow cars ahead of the agents."""
    queue = 15 * ((num_agents - 1) // 3)  # Metres that the agents need behind the first row.
    nodes = "".join(f'<node id="{n}" x="{x}" y="0"/>' for n, x in enumerate((-queue, 150, 300)))
    edges = "".join(
        f'<edge id="{name}" from="{n}" to="{n + 1}" numLanes="{3 - n}" speed="14"/>'
        for n, name in enumerate(("wide", "narrow"))
    )
    (folder / "nodes.xml").write_text(f"<nodes>{nodes}</nodes>")
    (folder / "edges.xml").write_text(f"<edges>{edges}</edges>")
    # A lane that leads nowhere has no waypoints, and a car that keeps it would swerve into its neighbour.
    joins = "".join(
        f'<connection from="wide" to="narrow" fromLane="{lane}" toLane="{_LEADS_TO[lane]}"/>'
        for lane in range(3)
    )
    (folder / "joins.xml").write_text(f"<connections>{joins}</connections>")
    inputs = ["-n", "nodes.xml", "-e", "edges.xml", "-x", "joins.xml"]
    command = [os.path.join(sumo.SUMO_HOME, "bin", "netconvert"), *inputs, "-o", "map.net.xml", "-X", "never"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def route(lane: int, metres: float) -> Any:
        return sstypes.Route(begin=("wide", lane, metres), end=("narrow", _LEADS_TO[lane], "max"))

    slow = sstypes.TrafficActor("slow", speed=sstypes.Distribution(mean=0.4, sigma=0.1))
    trips = [sstypes.Trip(f"slow_{n}", route(n % 3, queue + 45 + 25 * n), actor=slow) for n in range(3)]
    scenario = sstypes.Scenario(
        traffic={
            "slow": sstypes.Traffic(flows=[], trips=trips, engine="SUMO")
        },  # SMARTS' engine skips trips.
        ego_missions=[sstypes.Mission(route(n % 3, 10 + 15 * (n // 3))) for n in range(num_agents)],
    )
    sstudio.gen_scenario(scenario, folder)
