"""Dropout Q-functions (Hiraoka et al., 2022): SAC with many critic updates for each env step."""

from typing import Any

from torch import Tensor

from rl.agents.off_policy import action_values
from rl.agents.sac import SAC
from rl.core import checks
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.factory import with_layers
from rl.nets.layers import stochastic
from rl.nets.mlp import Net


class DroQ(SAC):
    """conf/agent/droq.yaml explains the arguments. With dropout, two critics act as many would."""

    takes_lap = True

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        dropout: float = 0.01,
        normalization: str = "layer",
        replay_ratio: float = 20.0,
        policy_delay: int = 20,
        critic_net: Net | None = None,
        **kwargs: Any,
    ) -> None:
        critic_net = with_layers(critic_net or net, dropout=dropout, normalization=normalization)
        super().__init__(spec, net, replay_ratio=replay_ratio, critic_net=critic_net, **kwargs)
        self.policy_delay = checks.whole("policy_delay", policy_delay)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with stochastic(self.target_critics):
            return super().critic_loss(batch, noise)

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        with stochastic(self.critics):
            return action_values(self.critics, features, actions).mean(0)

    def update(
        self, batch: Transitions, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        result = super().update(batch, noise, with_actor)
        if not with_actor:  # The targets follow every step of the critics.
            self.update_targets()
        return result
