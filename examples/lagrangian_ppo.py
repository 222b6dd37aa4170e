"""PPO-Lagrangian (Ray et al., 2019) seeks the most return for a limit on the mean step's info["cost"]:

python train.py --config-dir examples experiment=lagrangian
"""

from typing import Any

from torch import Tensor, nn, zeros

from rl.accel.optimizer import Optimizer
from rl.agents.critic import Critic
from rl.agents.ppo import PPO
from rl.core.rows import Tensors, real_steps, step_infos


class LagrangianPPO(PPO):
    info_keys = ("cost",)

    def __init__(self, spec: Any, net: Any, cost_limit: float, multiplier_rate: float, **kwargs: Any) -> None:
        super().__init__(spec, net, **kwargs)
        self.cost_critic = Critic(spec, net, self.policy.encoder, normalize=True)  # Trained by `loss`.
        self.cost_limit, self.multiplier = cost_limit, nn.Parameter(zeros(()))
        self.dual = Optimizer([self.multiplier], multiplier_rate)
        self.dual.adjust(betas=(0.0, 0.9))  # No momentum, which would carry it past the limit.

    def samples(self, rows: Tensors) -> tuple[Tensors, Tensors]:
        (batch, metrics), costs = super().samples(rows), step_infos(rows, "cost")
        self.dual.minimize(self.multiplier * (self.cost_limit - costs.sum() / real_steps(rows).sum()))
        weight = self.multiplier.detach().clamp_(min=0)  # It grows while the cost is above the limit.
        advantages, batch["cost_returns"] = self.advantages.of(costs, rows, self.policy, self.cost_critic)
        batch["advantages"] = (batch["advantages"] - weight * advantages) / (1 + weight)
        return batch, metrics | {"multiplier": weight}

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        loss, metrics = super().loss(batch)
        errors = (self.cost_critic(batch) - batch["cost_returns"]) * batch["valid"]
        cost_loss = errors.square().sum() / batch["valid"].sum().clamp_min(1)
        return loss + self.value_coef * cost_loss, metrics | {"cost_value_loss": cost_loss}
