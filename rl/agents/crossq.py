"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks.

One pass of the critics over [2 * batch, agent] gives both Q(s, a) and Q(s', a'):

    y = r + d (min_i Q_i(s', a') - alpha log pi(a'|s'))         no gradient flows through y
"""

from typing import Any

import torch
from torch import Tensor

from rl.agents.off_policy import action_values
from rl.agents.sac import SAC
from rl.core.changes import Key
from rl.core.checks import Count, Positive, checked
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.factory import with_layers
from rl.nets.mlp import Net


class CrossQ(SAC):
    """conf/agent/crossq.yaml explains the arguments."""

    takes_lap = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        normalization: str = "batch",
        policy_delay: Count = 3,
        learning_rate: Positive = 1e-3,
        critic_net: Net | None = None,
        **kwargs: Any,
    ) -> None:
        if "tau" in kwargs:
            raise ArgumentError("tau moves target networks, and CrossQ has none. Leave it out.")
        if kwargs.get("memory"):
            raise ArgumentError(
                "memory needs windows of correlated steps, which would spoil CrossQ's batch statistics. "
                "Use agent=sac, tqc or droq."
            )
        net, critic_net = (
            with_layers(each, normalization=normalization) for each in (net, critic_net or net)
        )
        super().__init__(spec, net, learning_rate=learning_rate, critic_net=critic_net, **kwargs)
        del self.target_critics
        self.policy_delay = policy_delay
        for optimizer in (self.critic_optimizer, self.actor_optimizer):
            optimizer.adjust(betas=(0.5, 0.999))

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        # One pass, so that the batch statistics cover both the stored actions and the policy's actions.
        features = torch.cat([self.encoder_for_critics(batch.observations), next_features])
        both = action_values(self.critics, features, torch.cat([batch.actions, next_actions]))
        values, next_values = both.chunk(2, 1)
        return self.squared_td_loss(batch, values, next_values.amin(0) + bonuses)

    def update_targets(self) -> None:
        """CrossQ has no target networks."""

    def changeable_keys(self) -> dict[str, Key]:
        return {name: key for name, key in super().changeable_keys().items() if name != "tau"}
