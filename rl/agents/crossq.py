"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks."""

from typing import Any

import torch
from torch import Tensor

from rl.agents.off_policy import action_values
from rl.agents.sac import SAC
from rl.core import checks
from rl.core.changes import Key
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.factory import with_layers
from rl.nets.mlp import Net


class CrossQ(SAC):
    """conf/agent/crossq.yaml explains the arguments."""

    takes_lap = True

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        normalization: str = "batch",
        policy_delay: int = 3,
        learning_rate: float = 1e-3,
        critic_net: Net | None = None,
        **kwargs: Any,
    ) -> None:
        if "tau" in kwargs:
            raise ArgumentError("tau moves target networks, and CrossQ has none. Leave it out.")
        net, critic_net = (
            with_layers(each, normalization=normalization) for each in (net, critic_net or net)
        )
        super().__init__(spec, net, learning_rate=learning_rate, critic_net=critic_net, **kwargs)
        del self.target_critics
        self.policy_delay = checks.whole("policy_delay", policy_delay)
        for optimizer in (self.critic_optimizer, self.actor_optimizer):
            optimizer.adjust(betas=(0.5, 0.999))

    def changeable_keys(self) -> dict[str, Key]:
        return {name: key for name, key in super().changeable_keys().items() if name != "tau"}

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        # In one batch, so that the statistics are those of both the stored actions and the policy's.
        features = torch.cat([self.policy.encoder(batch.observations), next_features])
        both = action_values(self.critics, features, torch.cat([batch.actions, next_actions]))
        values, next_values = both.chunk(2, 1)
        return self.squared_td_loss(batch, values, next_values.amin(0) + bonuses)

    def update_targets(self) -> None:
        """There are none."""
