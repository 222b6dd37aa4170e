"""The policy of the agents that learn Q-values."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from rl.core.agent import Policy
from rl.core.checks import Flag, checked
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.actions import NEVER, ChoiceScaler, action_mask, discrete_choices
from rl.nets.memory import step as memory_step
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor
from rl.nets.recurrent import Remembered, memory_in


def dueling_values(outputs: Tensor, axis: int) -> Tensor:
    """Q = V + A - mean(A) (Wang et al., 2016). Along `axis`, `outputs` holds V and then each action's A."""
    values, advantages = outputs.narrow(axis, 0, 1), outputs.narrow(axis, 1, outputs.shape[axis] - 1)
    return values + advantages - advantages.mean(axis, keepdim=True)


class Dueling(nn.Module):
    """A Q-network with V and A as two heads on one network."""

    def __init__(self, net: Net, inputs: int, actions: int) -> None:
        super().__init__()
        self.net = net(inputs, 1 + actions)

    def forward(self, features: Tensor) -> Tensor:
        return dueling_values(self.net(features), -1)


class EpsilonGreedy(Policy):
    """Takes a uniformly random allowed action with probability `epsilon`, and otherwise argmax_a Q(s, a)."""

    epsilon: Tensor
    fresh_on_warm_start = ("epsilon",)

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        dueling: Flag,
        normalize_observations: Flag,
        action_masks: bool,
        agent_id: Flag = False,
    ) -> None:
        super().__init__()
        space = spec.action_space
        self._choices = discrete_choices("dqn", space)
        self.encoder = Preprocessor(spec, normalize_observations, agent_id)
        self.scaler, self.mask = ChoiceScaler(space), action_mask(spec, action_masks)
        sizes = self.encoder.size, self._choices
        self.q = Dueling(net, *sizes) if dueling else net(*sizes)
        self.register_buffer("epsilon", torch.tensor(1.0))
        self._memories = list(filter(None, [memory_in(self.q)]))  # In a list, so it is not registered twice.

    def initial_carry(self, shape: tuple[int, ...]) -> Tensors:
        if not self._memories:
            return {}
        return {"q": self.epsilon.new_zeros(*shape, self._memories[0].cell.carry_size)}

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return torch.rand(*shape, 2, generator=generator, device=generator.device)

    def best(self, values: Tensor, observations: Tensors) -> Tensor:
        """The allowed action with the highest value."""
        if self.mask is not None:
            values = values.where(self.mask.forward(observations), NEVER)
        return values.argmax(-1, keepdim=True)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features: Any = self.encoder.forward(step)
        for memory in self._memories:
            outputs, kept = memory_step(memory.cell, memory.gates(features), carry["q"])
            features, carry = Remembered(outputs), {"q": kept}
        actions = self.best(self.q(features), step)
        if noise is None:
            return actions, carry
        coin, pick = noise.split(1, -1)
        if self.mask is None:
            uniform = (pick * self._choices).long()
        else:
            ranks = self.mask.forward(step).cumsum(-1)
            uniform = (ranks <= (pick * ranks[..., -1:]).long()).sum(-1, keepdim=True)
        return torch.where(coin < self.epsilon, uniform, actions), carry

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)
