"""Wrappers for PettingZoo's parallel envs."""

import copy
from typing import Any

from gymnasium.wrappers.utils import create_zero_array
from pettingzoo.utils.wrappers import BaseParallelWrapper

from rl.envs.teams import RepeatedInfo

_KEEP_REFERENCES = ("pettingzoo.utils.wrappers.delay_observation", "pettingzoo.utils.wrappers.frame_skip")


class AlwaysPresent(BaseParallelWrapper):  # type: ignore[misc]
    """Keeps all of `possible_agents` acting until the episode ends, so that each learns from all its rewards.

    An absent agent's actions are ignored. It sees its last observation, or zeros before its first.
    """

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        everyone = list(self.env.possible_agents)
        self._seen = {agent: create_zero_array(self.observation_space(agent)) for agent in everyone}
        self._seen |= observations
        self._infos: dict[Any, Any] = {agent: {} for agent in everyone} | infos
        self._acting = list(self.env.agents)
        self.agents = list(dict.fromkeys(everyone + self._acting))
        return dict(self._seen), dict(self._infos)

    def step(self, actions: dict[Any, Any]) -> Any:
        acted, everyone = self._acting, self.agents
        seen, rewards, terminated, truncated, infos = self.env.step({a: actions[a] for a in acted})
        self._acting = [a for a in self.env.agents if not (terminated.get(a) or truncated.get(a))]
        self._seen |= seen
        self._infos = {agent: RepeatedInfo(info or {}) for agent, info in self._infos.items()} | infos
        ended = not self._acting
        # Absent agents might have earned more, so they are truncated if any acting agent was.
        cut = {agent: bool(truncated.get(agent) and not terminated.get(agent)) for agent in acted}
        cut = dict.fromkeys(everyone, any(cut.values())) | cut
        self.agents = [] if ended else list(dict.fromkeys(everyone + self._acting))
        return (
            dict(self._seen),
            dict.fromkeys(everyone, 0.0) | rewards,
            {agent: ended and not cut[agent] for agent in everyone},
            {agent: ended and cut[agent] for agent in everyone},
            dict(self._infos),
        )


class _Copies(BaseParallelWrapper):  # type: ignore[misc]
    """Copies observations and actions, for an env that reuses or writes into them."""

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return copy.deepcopy(observations), infos

    def step(self, actions: dict[Any, Any]) -> Any:
        observations, *rest = self.env.step(copy.deepcopy(actions))
        return copy.deepcopy(observations), *rest


def with_team_copies(env: Any) -> Any:
    """Puts `_Copies` inside each PettingZoo wrapper that keeps an observation or repeats an action."""
    layer = env
    while isinstance(layer, BaseParallelWrapper):
        keeps = any(kind.__module__ in _KEEP_REFERENCES for kind in type(layer).__mro__)
        if keeps and not isinstance(layer.env, _Copies):
            layer.env = _Copies(layer.env)
        layer = layer.env
    return env
