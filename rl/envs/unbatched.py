"""Makes a batched team into one PettingZoo env, so that its rules also serve the CPU backends."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

from rl.core import checks
from rl.envs.batched import TorchEnv

_RENDERED_CELL = 16  # Pixels.


class Unbatched(ParallelEnv):  # type: ignore[misc]
    """`rules` must have `agents` and array observations. Rendering needs a global state that is an image."""

    def __init__(self, rules: TorchEnv, render_mode: str | None = None) -> None:
        self._rules, self._random = rules, np.random.default_rng()
        self.metadata = {
            "name": type(rules).__name__.lower(),
            "render_modes": ["rgb_array"],
            "render_fps": 10,
        }
        self.render_mode = render_mode and checks.one_of("render_mode", render_mode, ["rgb_array"])
        self.possible_agents = list(rules.agents)
        self.agents: list[str] = []
        self.observation_spaces = {agent: copy.deepcopy(rules.observation_space) for agent in rules.agents}
        self.action_spaces = {agent: copy.deepcopy(rules.action_space) for agent in rules.agents}
        joined = batch_space(rules.observation_space, len(rules.agents))
        self.state_space = joined if rules.state_space is None else rules.state_space

    def observation_space(self, agent: str) -> Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space[Any]:
        return self.action_spaces[agent]

    def _uniforms(self) -> torch.Tensor:
        return torch.from_numpy(self._random.random((1, self._rules.num_uniforms), np.float32))

    def _observed(self) -> dict[str, Any]:
        self._observations = self._rules.observe(self._state)
        return dict(zip(self.possible_agents, self._observations[0].numpy(), strict=True))

    @torch.inference_mode()
    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self._state, self._clock = self._rules.start(self._uniforms()), 0
        self.agents = self.possible_agents[:]
        return self._observed(), {agent: {} for agent in self.agents}

    @torch.inference_mode()
    def step(self, actions: dict[str, Any]) -> Any:
        agents = self.agents
        batch = torch.from_numpy(np.array([[actions[agent] for agent in agents]]))
        self._state, rewards, ended, *infos = self._rules.advance(self._state, batch, self._uniforms())
        self._clock += 1
        terminated, truncated = bool(ended), self._clock == self._rules.max_episode_steps
        self.agents = [] if terminated or truncated else agents
        flags = dict.fromkeys(agents, terminated), dict.fromkeys(agents, truncated)
        earned = dict(zip(agents, rewards[0].tolist(), strict=True))
        return self._observed(), earned, *flags, self._by_agent(infos[0] if infos else {})

    def _by_agent(self, infos: dict[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
        """An info with no agent axis goes to every agent."""
        agents = self.possible_agents
        found: dict[str, dict[str, Any]] = {agent: {} for agent in agents}
        for key, batch in infos.items():
            values = batch[0].numpy().copy()
            for slot, agent in enumerate(agents):
                found[agent][key] = values[slot] if values.shape[:1] == (len(agents),) else values[()]
        return found

    @torch.inference_mode()
    def state(self) -> np.ndarray:
        return np.asarray(self._rules.global_state(self._state, self._observations)[0])

    def render(self) -> np.ndarray | None:
        return self.state().repeat(_RENDERED_CELL, 0).repeat(_RENDERED_CELL, 1) if self.render_mode else None
