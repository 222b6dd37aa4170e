"""PPO with random network distillation (Burda et al., 2019), in its form with one value function:

python train.py --config-dir examples experiment=rnd
"""

from typing import Any

from torch import Tensor

from rl.agents.critic import features
from rl.agents.ppo import PPO
from rl.core.rows import Tensors
from rl.nets.normalizers import Moments
from rl.ops.losses import mask_weights


class RNDPPO(PPO):
    def __init__(self, spec: Any, net: Any, bonus_coef: float = 1.0, **kwargs: Any) -> None:
        super().__init__(spec, net, **kwargs)
        self.bonus_coef, self.moments, size = bonus_coef, Moments(()), self.policy.encoder.size
        self.random = net(size, 32, output_gain=1.0).requires_grad_(False)
        self.predictor = net(size, 32, output_gain=1.0)  # PPO's optimiser adopts it.

    def novelty(self, inputs: Tensor) -> Tensor:
        errors: Tensor = self.predictor(inputs) - self.random(inputs)  # Large where it has seen little.
        return errors.square().mean(-1)

    def samples(self, rows: Tensors) -> tuple[Tensors, Tensors]:
        novelty = self.novelty(self.policy.encoder(rows)).detach()  # [time, env, agent]
        self.moments.add(novelty.flatten(), ~rows["first"].flatten())
        bonus = self.bonus_coef * novelty * self.moments.scale()
        batch, metrics = super().samples(rows | {"rewards": rows["rewards"] + bonus})
        return batch, metrics | {"bonus": bonus.mean()}

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        loss, metrics = super().loss(batch)
        distillation = self.novelty(features(batch)).flatten() @ mask_weights(batch["valid"].flatten())
        return loss + distillation, metrics | {"distillation_loss": distillation}
