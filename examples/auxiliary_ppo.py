"""PPO with an auxiliary head and loss, whose coefficient is annealed and logged:

python train.py --config-dir examples env=cartpole agent._target_=auxiliary_ppo.AuxiliaryPPO
"""

from typing import Any

from torch import Tensor, nn

from rl.agents.ppo import PPO
from rl.core.agent import Buffer, Progress
from rl.core.rows import Tensors


class AuxiliaryPPO(PPO):
    """A head on the actor's outputs predicts the return, so they must also carry the state's value."""

    def __init__(self, auxiliary_coef: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first_coef = self.coef = auxiliary_coef
        self.head = nn.Linear(self.policy.head.size, 1)

    def learn(self, buffer: Buffer, progress: Progress) -> Tensors:
        self.coef = self.first_coef * (1 - progress.before)
        return super().learn(buffer, progress)

    def loss(self, batch: Tensors) -> tuple[Tensor, dict[str, Any]]:
        loss, metrics = super().loss(batch)
        errors = self.head(self.policy.actor(batch["features"])).squeeze(-1) - batch["returns"]
        auxiliary = (errors.square() * batch["valid"]).sum() / batch["valid"].sum().clamp_min(1)
        metrics |= {"auxiliary_loss": auxiliary, "auxiliary_coef": self.coef}
        return loss + self.coef * auxiliary, metrics
