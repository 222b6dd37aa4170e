"""SMARTS itself, as it runs in the process that `rl.envs.smarts` starts for it."""

import contextlib
import os
import random
import subprocess
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import sumo
from smarts import sstudio
from smarts.core.agent_interface import AgentInterface, AgentType, NeighborhoodVehicles
from smarts.core.scenario import Scenario
from smarts.env.gymnasium.hiway_env_v1 import HiWayEnvV1
from smarts.sstudio import sstypes

_SIGHT = 50.0  # Metres within which an agent sees other cars.
_LEADS_TO = (0, 0, 1)  # In `lane_drop`, the two right lanes merge.
_MOST_VARIATIONS = 1000  # Of a scenario's traffic and missions, whose number grows as a factorial.


class Road:
    """One simulation. `agents` are the active cars, and `width` is the length of an observation."""

    def __init__(
        self,
        cleanup: contextlib.ExitStack,
        scenario: str,
        cars: list[str],
        width: int,
        limit: int,
        odometer: bool,
    ) -> None:
        _seed(0)
        if scenario == "lane_drop":
            scenario = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lane_drop"))
            _build_lane_drop(Path(scenario), len(cars))
        self._scenario, self._cars, self._width, self._odometer = scenario, cars, width, odometer
        self._interface = AgentInterface.from_type(
            AgentType.Laner,
            max_episode_steps=limit,
            neighborhood_vehicle_states=NeighborhoodVehicles(radius=_SIGHT),
        )
        self._simulation = cleanup.enter_context(contextlib.ExitStack())
        self._start()

    def _start(self) -> None:
        self._simulation.close()
        _seed(0)
        self._env = HiWayEnvV1(
            [self._scenario],
            dict.fromkeys(self._cars, self._interface),
            headless=True,
            observation_options="unformatted",
            action_options="unformatted",
        )
        self._simulation.callback(self._env.close)
        variations = Scenario.scenario_variations(
            [self._scenario], self._cars, shuffle_scenarios=False, circular=False
        )
        self._variations, self._used = list(islice(variations, _MOST_VARIATIONS)), False

    def reset(self, seed: int | None) -> Any:
        if seed is not None:  # SMARTS applies a seed only after its reset, so we seed first.
            if self._used:  # SMARTS' reset also keeps state from earlier episodes.
                self._start()
            _seed(seed)
        observations, _ = self._env.reset(options={"scenario": random.choice(self._variations)})
        self.agents, self._metres, self._used = list(observations), dict.fromkeys(self._cars, 0.0), True
        return self._observe(observations), {agent: {} for agent in self.agents}

    def _observe(self, observations: dict[str, Any]) -> dict[str, np.ndarray]:
        for agent, seen in observations.items():  # SMARTS' `distance_travelled` is of the last step alone.
            self._metres[agent] = self._odometer * self._metres[agent] + seen.distance_travelled
        return {
            agent: _features(seen, self._metres[agent], self._width) for agent, seen in observations.items()
        }

    def step(self, actions: dict[str, str]) -> Any:
        observations, rewards, done, _, _ = self._env.step(actions)
        self.agents = [agent for agent in observations if not done[agent]]
        while not self.agents and not done["__all__"]:  # Some cars have yet to enter the road.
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


def _seed(seed: int) -> None:
    """SMARTS draws from the global streams."""
    random.seed(seed)
    np.random.seed(seed)


def _only_out_of_time(events: Any) -> bool:
    others = (events.collisions, events.off_road, events.off_route, events.reached_goal)
    return bool(events.reached_max_episode_steps) and not any(others)


def _features(observation: Any, metres: float, width: int) -> np.ndarray:
    """The car's state in its lane, then each neighbour's: present, metres ahead and left, relative speed."""
    ego, features = observation.ego_vehicle_state, np.zeros(width, np.float32)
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
        # SMARTS' default engine skips trips.
        traffic={"slow": sstypes.Traffic(flows=[], trips=trips, engine="SUMO")},
        ego_missions=[sstypes.Mission(route(n % 3, 10 + 15 * (n // 3))) for n in range(num_agents)],
    )
    sstudio.gen_scenario(scenario, folder)
