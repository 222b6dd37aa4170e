"""The base of the replay agents' policies for Box actions."""

import math

import torch
from torch import Generator, Tensor

from rl.core.agent import Policy
from rl.core.checks import Flag, checked
from rl.core.spec import EnvSpec
from rl.nets.actions import BoxScaler, bounded_box
from rl.nets.preprocessor import Preprocessor


class BoundedPolicy(Policy):
    """A policy with actions in [-1, 1], which explores uniformly until `warming_up` is cleared."""

    warming_up: Tensor
    fresh_on_warm_start = ("warming_up",)

    @checked
    def __init__(
        self, agent: str, spec: EnvSpec, normalize_observations: Flag, agent_id: Flag = False
    ) -> None:
        super().__init__()
        space = bounded_box(agent, spec.action_space)
        self.encoder = Preprocessor(spec, normalize_observations, agent_id)
        self.scaler = BoxScaler(space)
        self.register_buffer("warming_up", torch.tensor(True))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.randn(*shape, self.scaler.size, generator=generator, device=generator.device)

    def explored(self, actions: Tensor, noise: Tensor) -> Tensor:
        """`actions`, or while warming up, uniform ones made from the same Gaussian noise."""
        return torch.where(self.warming_up, torch.erf(noise / math.sqrt(2)), actions)

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)
