"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the batch's actions.

The critics' loss is TD3's. No gradient flows through lambda, which makes the loss free of the rewards' scale:

    lambda     = alpha / mean(|Q_1(s, pi(s))|)
    actor loss = -lambda mean(Q_1(s, pi(s))) + mean((pi(s) - a)^2)
"""

from typing import Any

from torch import Tensor

from rl.agents.off_policy import action_values
from rl.agents.td3 import TD3
from rl.core.changes import Key, plain_keys
from rl.core.checks import Count, Flag, NotNegative, Positive, checked
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import bounded_box
from rl.nets.mlp import Net


class TD3BC(TD3):
    """conf/agent/td3_bc.yaml explains the arguments."""

    offline = True

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        alpha: NotNegative = 2.5,
        rollout_steps: Count = 20,
        learning_rate: Positive = 3e-4,
        normalize_observations: Flag = True,
        **kwargs: Any,
    ) -> None:
        bounded_box("td3_bc", spec.action_space, others="agent=iql or agent=bc")
        kwargs |= {"learning_rate": learning_rate, "normalize_observations": normalize_observations}
        super().__init__(spec, net, rollout_steps=rollout_steps, **kwargs)
        self.alpha = alpha

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features = self.policy.encoder(batch.observations)
        actions = self.policy.actor(features).tanh()
        features = self.features_for_critics(batch.observations, features)
        values = action_values(self.critics, features, actions)[0]
        size = (batch.weights * values.detach().abs()).sum() / batch.weights.sum()
        weight = self.alpha / size.clamp_min(1e-8)
        cloning_loss = (batch.weights * (actions - batch.actions).square().mean(-1)).mean()
        return cloning_loss - weight * (batch.weights * values).mean(), {"cloning_loss": cloning_loss}

    def changeable_keys(self) -> dict[str, Key]:
        return super().changeable_keys() | plain_keys("alpha")
