"""mpe2's `simple_spread`, batched in torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import softplus

from rl.core import checks
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.envs.batched import TorchEnv

_DT, _DAMPING, _THRUST, _TOUCH, _CONTACT_FORCE, _CONTACT_MARGIN = 0.1, 0.25, 5.0, 0.3, 100.0, 1e-3


class SimpleSpread(TorchEnv):
    """N agents should cover N landmarks without touching one another. The arguments are mpe2's."""

    def __init__(
        self, N: int = 3, local_ratio: float = 0.5, max_cycles: int = 25, continuous_actions: bool = False
    ) -> None:
        self._count = count = checks.whole("kwargs.N", N)
        self._local = checks.number("kwargs.local_ratio", local_ratio, 0, 1)
        self._continuous = checks.flag("kwargs.continuous_actions", continuous_actions)
        self.max_episode_steps = checks.whole("kwargs.max_cycles", max_cycles)
        self.agents, self.num_uniforms = tuple(f"agent_{number}" for number in range(count)), 4 * count
        self.observation_space = spaces.Box(-np.inf, np.inf, (6 * count,))
        self.state_space = spaces.Box(-np.inf, np.inf, (6 * count**2,))
        self.action_space = spaces.Box(0, 1, (5,)) if continuous_actions else spaces.Discrete(5)
        self._pushes = _THRUST * torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
        self._others = torch.tensor(np.nonzero(1 - np.eye(count))[1].copy())

    def start(self, uniforms: Tensor) -> Tensors:
        positions, landmarks = (2 * uniforms - 1).reshape(-1, 2, self._count, 2).unbind(1)
        return {"positions": positions, "velocities": torch.zeros_like(positions), "landmarks": landmarks}

    def _to_others(self, positions: Tensor) -> Tensor:
        """The offsets from each agent to the others, [env, agent, other agent, 2]."""
        others = positions.index_select(1, self._others).unflatten(1, (self._count, self._count - 1))
        return others - positions.unsqueeze(2)

    def advance(self, state: Tensors, actions: Tensor, uniforms: Tensor) -> tuple[Tensors, Tensor, Tensor]:
        offsets = self._to_others(state["positions"])
        distances = _lengths(offsets).unsqueeze(-1)
        overlaps = softplus(_TOUCH - distances, beta=1 / _CONTACT_MARGIN)
        forces = actions.clamp(0, 1) @ self._pushes if self._continuous else self._pushes[actions]
        forces = forces - _CONTACT_FORCE * (offsets * (overlaps / distances.clamp_min(1e-12))).sum(2)
        positions = state["positions"] + _DT * state["velocities"]
        velocities = (1 - _DAMPING) * state["velocities"] + _DT * forces

        uncovered = _lengths(state["landmarks"].unsqueeze(1) - positions.unsqueeze(2)).amin(1).sum(-1, True)
        collisions = (_lengths(self._to_others(positions)) < _TOUCH).sum(-1)
        rewards = -(1 - self._local) * uncovered - self._local * collisions
        after = {"positions": positions, "velocities": velocities, "landmarks": state["landmarks"]}
        return after, rewards, torch.zeros_like(rewards[:, 0], dtype=torch.bool)

    def observe(self, state: Tensors) -> Tensor:
        positions = state["positions"]
        landmarks = (state["landmarks"].unsqueeze(1) - positions.unsqueeze(2)).flatten(2)
        others = self._to_others(positions).flatten(2)
        silence = torch.zeros_like(others)  # The communication channel, which this scenario leaves empty.
        return torch.cat([state["velocities"], positions, landmarks, others, silence], -1)

    def global_state(self, state: Tensors, observations: Tensor) -> Tensor:
        return observations.flatten(1)


def _lengths(vectors: Tensor) -> Tensor:
    x, y = vectors.unbind(-1)
    return torch.addcmul(x.square(), y, y).sqrt()


def batched_mpe(scenario: str, kwargs: Mapping[str, Any] | None = None) -> SimpleSpread:
    instead = "Use vec=subproc."
    if scenario not in ("simple_spread", "simple_spread_v4"):
        raise ConfigError(
            f"Of mpe's scenarios only simple_spread is batched for vec=gpu, not {scenario}. {instead}"
        )
    arguments = {name: value for name, value in (kwargs or {}).items() if name != "render_mode"}
    for unknown in arguments.keys() - {"N", "local_ratio", "max_cycles", "continuous_actions"}:
        raise ConfigError(f"The batched simple_spread of vec=gpu has no env.kwargs.{unknown}. {instead}")
    return SimpleSpread(**arguments)
