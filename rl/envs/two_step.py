"""The QMIX paper's two-step game (Rashid et al., 2018), whose best play no sum of utilities can express."""

from typing import Any

from gymnasium import spaces
from pettingzoo import ParallelEnv

_PAYOFFS = {1: ((7, 7), (7, 7)), 2: ((0, 1), (1, 8))}


class TwoStepGame(ParallelEnv):  # type: ignore[misc]
    """The first agent's first action picks one of two matrix games. Both agents get that game's payoff."""

    def __init__(self) -> None:
        self.metadata = {"name": "two_step", "render_modes": []}
        self.possible_agents = ["first", "second"]
        self.agents: list[str] = []
        self._stages, self._choices = spaces.Discrete(3), spaces.Discrete(2)

    def observation_space(self, agent: str) -> Any:
        return self._stages

    def action_space(self, agent: str) -> Any:
        return self._choices

    def _for_both(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents, self._stage = self.possible_agents[:], 0
        return self._for_both(0), self._for_both({})

    def step(self, actions: dict[str, Any]) -> Any:
        if over := self._stage > 0:
            self.agents, reward = [], _PAYOFFS[self._stage][actions["first"]][actions["second"]]
        else:
            self._stage, reward = 1 + actions["first"], 0
        return tuple(map(self._for_both, (self._stage, float(reward), over, False, {})))
