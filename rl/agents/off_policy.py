"""What the replay agents share: when to update, and for Box actions, how to start exploring."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Generator, Tensor, nn

from rl.core import checks
from rl.core.agent import Buffer, Needs, Policy, Progress
from rl.core.spaces import is_bounded
from rl.core.spec import EnvSpec
from rl.nets.actions import BoxScaler, refuse_actions
from rl.nets.preprocessor import Preprocessor


class UpdateSchedule(nn.Module):
    """Hands out `replay_ratio` updates for every env step, however many envs take those steps."""

    def __init__(
        self,
        rollout_steps: int,
        replay_ratio: float,
        learning_starts: int,
        batch_size: int,
        n_step: int,
        gamma: float,
    ) -> None:
        super().__init__()
        self.needs = Needs(
            on_policy=False,
            rollout_steps=checks.whole("rollout_steps", rollout_steps),
            updates_per_step=checks.positive("replay_ratio", replay_ratio),
            batch_size=checks.whole("batch_size", batch_size),
            n_step=checks.whole("n_step", n_step),
            gamma=checks.number("gamma", gamma, 0, 1),
        )
        self.learning_starts = checks.whole("learning_starts", learning_starts, least=0)
        self.updates = 0
        self._steps = 0  # Env steps that have earned updates.

    def due(self, buffer: Buffer, progress: Progress) -> Iterator[int]:
        """The numbers, counted from 1 over the run, of the updates that this round has earned."""
        self._steps += min(max(buffer.steps_added - self.learning_starts, 0), progress.new_steps)
        while self.updates + 1 <= self._steps * self.needs.updates_per_step + 1e-9:
            self.updates += 1
            yield self.updates

    def get_extra_state(self) -> dict[str, int]:
        return {"updates": self.updates, "steps": self._steps}

    def set_extra_state(self, state: Any) -> None:
        self.updates, self._steps = state["updates"], state["steps"]


class BoundedPolicy(Policy):
    """A policy with actions in [-1, 1], which explores uniformly until `warming_up` is cleared."""

    warming_up: Tensor

    def __init__(self, agent: str, spec: EnvSpec, normalize_observations: bool) -> None:
        super().__init__()
        space = spec.action_space
        if not isinstance(space, spaces.Box) or not is_bounded(space).all():
            others = "agent=dqn or agent=ppo" if isinstance(space, spaces.Discrete) else "agent=ppo"
            raise refuse_actions(agent, space, "a Box with finite bounds", f"Try {others}.")
        self.encoder = Preprocessor(spec, checks.flag("normalize_observations", normalize_observations))
        self.scaler = BoxScaler(space)
        self.register_buffer("warming_up", torch.tensor(True))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.scaler.size, generator=generator, device=generator.device)

    def explored(self, actions: Tensor, noise: Tensor) -> Tensor:
        """`actions`, or while warming up, uniform ones made from the same Gaussian noise."""
        return torch.where(self.warming_up, torch.erf(noise / math.sqrt(2)), actions)

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)


def action_values(critics: nn.Module, features: Tensor, actions: Tensor) -> Tensor:
    """[critic, batch, agent]."""
    values: Tensor = critics.forward(torch.cat([features, actions], -1))
    return values.squeeze(-1)


Replay = UpdateSchedule  # Its name in release 0.1.
