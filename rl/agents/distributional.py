"""The base of QR-DQN and Rainbow, which learn the distribution of each action's return."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl.agents.dqn import DQN
from rl.agents.epsilon_greedy import dueling_values
from rl.core.checks import (
    Flag,
    checked,
)
from rl.core.errors import ArgumentError
from rl.core.rows import Transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import discrete_choices
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode


class ReturnDistributions(nn.Module):
    """A Q-network with `size` outputs for each action's return. `mean` reduces the outputs to Q."""

    @checked
    def __init__(self, net: Net, inputs: int, actions: int, size: int, dueling: Flag) -> None:
        super().__init__()
        self._size, self._dueling = size, dueling
        self.net = net(inputs, (dueling + actions) * size)

    def outputs(self, features: Tensor) -> Tensor:
        """[..., action, size]."""
        outputs: Tensor = self.net(features).unflatten(-1, (-1, self._size))
        return dueling_values(outputs, -2) if self._dueling else outputs

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def forward(self, features: Tensor) -> Tensor:
        return self.mean(self.outputs(features))


class DistributionalDQN(DQN):
    """`head(net, inputs, actions)` must build `ReturnDistributions`."""

    def __init__(self, spec: EnvSpec, net: Net, head: Net, **kwargs: Any) -> None:
        if "loss" in kwargs:
            raise ArgumentError(
                "loss is DQN's. An agent that learns distributions has its own, so leave it out."
            )
        discrete_choices(type(self).__name__.lower(), spec.action_space)
        self._head = head
        super().__init__(spec, net, **kwargs)

    def q_net(self, net: Net) -> Net:
        return partial(self._head, super().q_net(net))

    def outputs_now_and_next(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """The outputs for (s, a), and the target network's for (s', a'). Each is [batch, agent, size]."""
        q: Any = self.policy.q
        target: Any = self.target.net
        with torch.no_grad(), evaluation_mode(q), self.while_bootstrapping():
            next_outputs = target.outputs(self.features(batch.next_observations, for_target=True))
            preferences = q(self.features(batch.next_observations)) if self.double_q else q.mean(next_outputs)
            choices = self.policy.best(preferences, batch.next_observations)
        return _at_actions(q.outputs(self.features(batch.observations)), batch.actions), _at_actions(
            next_outputs, choices
        )


def _at_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    return outputs.gather(-2, actions.unsqueeze(-1).expand(*actions.shape, outputs.shape[-1])).squeeze(-2)
