"""Level-based foraging (Christianos et al., 2020), as a team."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from pettingzoo import ParallelEnv

from rl.core.errors import needs_extra
from rl.envs.gym import make_gym

with needs_extra("env=lbf", "lbf"):
    import lbforaging  # noqa: F401  It registers the ids.


class Foraging(ParallelEnv):  # type: ignore[misc]
    """The package reports its time limit as a termination. Here it is a truncation, which bootstraps."""

    def __init__(self, id: str, kwargs: Mapping[str, Any] | None = None) -> None:
        game: Any = make_gym(id, kwargs).unwrapped
        self.game, self.max_episode_steps = game, game._max_episode_steps
        self.metadata = {"name": id, "render_modes": []}
        self.possible_agents = [f"player_{number}" for number in range(len(game.players))]
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space[Any]:
        return self.game.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Space[Any]:
        return self.game.action_space[self.possible_agents.index(agent)]

    def _by_agent(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        for player in self.game.players:
            player.position = None  # Otherwise the last episode's positions would limit the new ones.
        observations, _ = self.game.reset(seed=seed)
        self.agents = self.possible_agents[:]
        return self._by_agent(observations), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        agents = self.agents
        observations, rewards, over, _, _ = self.game.step([int(actions[agent]) for agent in agents])
        eaten = not self.game.field.any()
        self.agents = [] if over else agents
        flags = dict.fromkeys(agents, eaten), dict.fromkeys(agents, bool(over) and not eaten)
        infos = {agent: {"is_success": eaten} for agent in agents}
        return self._by_agent(observations), self._by_agent(rewards), *flags, infos
