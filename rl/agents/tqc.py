"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics give quantiles of the return.

With Z [critic, batch, agent, quantile], the targets pool all critics' quantiles and drop the highest:

    z           = the lowest critics * (quantiles - dropped) of Z_target(s', a')
    y_j         = r + d (z_j - alpha log pi(a'|s'))
    critic loss = the quantile Huber loss of Z(s, a) against y
    actor loss  = mean(alpha log pi(a|s) - mean(Z(s, a)))
"""

from typing import Any

import torch
from torch import Tensor, nn

from rl.agents.sac import SAC
from rl.core import checks
from rl.core.changes import Key
from rl.core.checks import Count, checked
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.ops.distributional import quantile_losses


class TQC(SAC):
    """conf/agent/tqc.yaml explains the arguments."""

    @checked
    def __init__(
        self, spec: EnvSpec, net: Net, quantiles: Count = 25, dropped: int = 2, **kwargs: Any
    ) -> None:
        self.quantiles = quantiles
        self.dropped = self._checked_drop("dropped", dropped)
        super().__init__(spec, net, **kwargs)

    def build_critics(self, net: Net, count: int) -> nn.Module:
        return net(self.encoder_for_critics.size + self.policy.scaler.size, self.quantiles, copies=count)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        next_features, next_actions, bonuses = self.next_actions(batch, noise)
        with torch.no_grad():
            next_quantiles = self.target_critics(torch.cat([next_features, next_actions], -1))
            pooled = next_quantiles.movedim(0, -2).flatten(-2).sort().values
            kept = pooled[..., : len(next_quantiles) * (self.quantiles - self.dropped)] + bonuses.unsqueeze(
                -1
            )
            targets = batch.rewards.unsqueeze(-1) + batch.discounts.unsqueeze(-1) * kept
        quantiles = self.critics(torch.cat([self.encoder_for_critics(batch.observations), batch.actions], -1))
        losses = quantile_losses(quantiles, targets).mean((0, -1))
        return (batch.weights * losses).mean(), {"td_errors": losses.detach(), "q": quantiles.detach().mean()}

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        values: Tensor = self.critics(torch.cat([features, actions], -1))
        return values.mean((0, -1))

    def _checked_drop(self, name: str, dropped: Any) -> int:
        if checks.whole(name, dropped, least=0) >= self.quantiles:
            raise ArgumentError(
                f"{name} is {dropped}, which leaves none of agent.quantiles={self.quantiles}. Lower it."
            )
        return int(dropped)

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | {"dropped": Key(check=self._checked_drop)}
