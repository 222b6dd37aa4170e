"""The base of the replay agents' policies for Box actions."""

import math

import torch
from torch import Generator, Tensor

from rl.agents.actor_policy import ActorPolicy
from rl.core.checks import Flag, Whole, checked
from rl.core.spec import EnvSpec
from rl.nets.actions import BoxScaler, bounded_box


class BoundedPolicy(ActorPolicy):
    """A policy with actions in [-1, 1], which explores uniformly until `warming_up` is cleared."""

    scaler: BoxScaler
    warming_up: Tensor
    fresh_on_warm_start = ("warming_up",)

    @checked
    def __init__(
        self,
        agent: str,
        spec: EnvSpec,
        normalize_observations: Flag,
        agent_id: Flag = False,
        memory: Whole = 0,
    ) -> None:
        space = bounded_box(agent, spec.action_space)
        super().__init__(spec, normalize_observations, agent_id, memory)
        self.scaler = BoxScaler(space)
        self.coded_size = self.scaler.size
        self.register_buffer("warming_up", torch.tensor(True))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.scaler.size, generator=generator, device=generator.device)

    def explored(self, actions: Tensor, noise: Tensor) -> Tensor:
        """`actions`, or while warming up, uniform ones made from the same Gaussian noise."""
        return torch.where(self.warming_up, torch.erf(noise / math.sqrt(2)), actions)

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)
