"""Quantile regression DQN (Dabney et al., 2018).

The network gives N quantiles Z_i(s, a) [batch, agent, N], at the levels tau_i = (i + 1/2) / N:

    y_j  = r + d Z_target,j(s', a')         with a' and d as in DQN
    loss = sum_i mean_j |tau_i - [y_j < Z_i]| huber(y_j - Z_i(s, a))
"""

from functools import partial
from typing import Any

from torch import Tensor

from rl.agents.distributional import DistributionalDQN, ReturnDistributions
from rl.core.checks import Count, Flag, checked
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.ops.distributional import quantile_losses


class QRDQN(DistributionalDQN):
    """conf/agent/qrdqn.yaml explains the arguments, and has the paper's values for those of `DQN`."""

    @checked
    def __init__(
        self, spec: EnvSpec, net: Net, quantiles: Count = 200, dueling: Flag = False, **kwargs: Any
    ) -> None:
        super().__init__(spec, net, partial(ReturnDistributions, size=quantiles, dueling=dueling), **kwargs)
        self.optimizer.adjust(eps=0.01 / self.needs.batch_size)

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        quantiles, next_quantiles = self.outputs_now_and_next(batch)
        targets = batch.rewards.unsqueeze(-1) + batch.discounts.unsqueeze(-1) * next_quantiles
        losses = quantile_losses(quantiles, targets)
        loss = (batch.weights * losses.sum(-1)).mean()
        return loss, {"td_errors": losses.detach().mean(-1), "q": quantiles.detach().mean()}
