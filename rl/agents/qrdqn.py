"""Quantile regression DQN (Dabney et al., 2018)."""

from functools import partial
from typing import Any

from torch import Tensor

from rl.agents.distributional import DistributionalDQN, ReturnDistributions
from rl.core import checks
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.mlp import Net
from rl.ops.distributional import quantile_losses


class QRDQN(DistributionalDQN):
    """conf/agent/qrdqn.yaml explains the arguments, and has the paper's values for those of `DQN`."""

    def __init__(
        self, spec: EnvSpec, net: Net, quantiles: int = 200, dueling: bool = False, **kwargs: Any
    ) -> None:
        size = checks.whole("quantiles", quantiles)
        super().__init__(spec, net, partial(ReturnDistributions, size=size, dueling=dueling), **kwargs)
        self.optimizer.adjust(eps=0.01 / self.needs.batch_size)

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        quantiles, following = self.outputs_now_and_next(batch)
        targets = batch.rewards.unsqueeze(-1) + batch.discounts.unsqueeze(-1) * following
        losses = quantile_losses(quantiles, targets)
        loss = (batch.weights * losses.sum(-1)).mean()
        return loss, {"td_errors": losses.detach().mean(-1), "q": quantiles.detach().mean()}
