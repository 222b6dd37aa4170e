"""highway-env, with one controlled vehicle or a team of them."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import Space
from pettingzoo import ParallelEnv

from rl.core import checks
from rl.core.errors import ArgumentError, needs_extra, suggestion

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with needs_extra("env=highway", "highway"):
    import highway_env  # noqa: F401  It registers its ids.


def make_highway(
    id: str = "highway-fast-v0",
    num_agents: int = 1,
    config: Mapping[str, Any] | None = None,
    render_mode: str | None = None,
) -> Any:
    """`config` overrides keys of the env's default config."""
    known = [name for name, spec in gymnasium.registry.items() if "highway_env" in str(spec.entry_point)]
    if id not in known:
        raise ArgumentError(f"id cannot be {id!r}. Choose from: {', '.join(known)}.")
    env: Any = gymnasium.make(id, render_mode=render_mode, disable_env_checker=True).unwrapped
    for key in (config or {}).keys() - env.config.keys():
        raise ArgumentError(f"config.{key} is no key of {id}. {suggestion(key, env.config)}")
    # A section is merged into its default, unless it names a new `type`.
    for key, value in (config or {}).items():
        merges = isinstance(value, dict) and isinstance(env.config[key], dict) and "type" not in value
        env.config[key] = env.config[key] | value if merges else value
    count = checks.whole("num_agents", num_agents)
    if count > 1 or env.config["action"]["type"] == "MultiAgentAction":
        env.config["controlled_vehicles"] = count
        for part in ("observation", "action"):
            if not env.config[part]["type"].startswith("MultiAgent"):
                env.config[part] = {"type": f"MultiAgent{part.title()}", f"{part}_config": env.config[part]}
    env.reset(seed=0)  # The env builds its spaces from its config at a reset.
    if len(env.controlled_vehicles) != count:
        raise ArgumentError(f"num_agents is {count}, and {id} controls {len(env.controlled_vehicles)}.")
    return Vehicles(env) if isinstance(env.action_space, gymnasium.spaces.Tuple) else env


class Vehicles(ParallelEnv):  # type: ignore[misc]
    """Each vehicle has a separate reward and termination. A crashed vehicle stays as an obstacle."""

    def __init__(self, env: Any) -> None:
        self._env, self.metadata, self.render_mode = env, env.metadata | {"name": "highway"}, env.render_mode
        self.possible_agents = [f"vehicle_{number}" for number in range(len(env.controlled_vehicles))]
        self.observation_spaces = dict(zip(self.possible_agents, env.observation_space, strict=True))
        self.action_spaces = dict(zip(self.possible_agents, env.action_space, strict=True))

    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, _ = self._env.reset(seed=seed)
        self.agents = self.possible_agents[:]
        self._actions: dict[str, Any] = {}
        return dict(zip(self.agents, observations, strict=True)), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        env, acting = self._env, self.agents
        self._actions |= actions  # The simulator also needs actions for the vehicles that have ended.
        seen, _, _, cut_off, _ = env.step(tuple(self._actions[agent] for agent in self.possible_agents))
        observations, rewards, terminated, vehicles = {}, {}, {}, env.controlled_vehicles
        # The simulator scores only its first vehicle, or all together. So each vehicle is scored while it is
        # set as the only controlled one.
        for agent, vehicle, observation in zip(self.possible_agents, vehicles, seen, strict=True):
            if agent in acting:
                env.controlled_vehicles, observations[agent] = [vehicle], observation
                rewards[agent] = float(env._reward(actions[agent]))
                terminated[agent] = bool(env._is_terminated())
        env.controlled_vehicles = vehicles
        self.agents = [agent for agent in acting if not (terminated[agent] or cut_off)]
        truncated = dict.fromkeys(acting, bool(cut_off))
        return observations, rewards, terminated, truncated, {agent: {} for agent in acting}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
