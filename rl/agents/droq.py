"""Dropout Q-functions (Hiraoka et al., 2022): SAC with many critic updates for each env step.

The critics have dropout and layer normalisation, and dropout stays on in their targets. The critics' loss is
SAC's. The actor takes the critics' mean, where SAC takes the minimum:

    actor loss = mean(alpha log pi(a|s) - mean_i Q_i(s, a))
"""

from typing import Any

from torch import Tensor

from rl.agents.off_policy import action_values
from rl.agents.sac import SAC
from rl.core.changes import Key
from rl.core.checks import Count, Positive, between, checked
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.factory import with_layers
from rl.nets.layers import DropoutRate, stochastic
from rl.nets.mlp import Net


class DroQ(SAC):
    """conf/agent/droq.yaml explains the arguments. Dropout makes two critics act like a large ensemble."""

    takes_lap = True
    delays_targets = False

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        dropout: float = 0.01,
        normalization: str = "layer",
        replay_ratio: Positive = 20.0,
        policy_delay: Count = 20,
        critic_net: Net | None = None,
        **kwargs: Any,
    ) -> None:
        critic_net = with_layers(critic_net or net, dropout=dropout, normalization=normalization)
        super().__init__(spec, net, replay_ratio=replay_ratio, critic_net=critic_net, **kwargs)
        self.policy_delay = policy_delay
        self._dropout_rate = DropoutRate(dropout, self.critics, self.target_critics)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with stochastic(self.target_critics):
            return super().critic_loss(batch, noise)

    def actor_values(self, features: Tensor, actions: Tensor) -> Tensor:
        with stochastic(self.critics):
            return action_values(self.critics, features, actions).mean(0)

    def changeable_keys(self) -> dict[str, Key]:
        key = Key([(self._dropout_rate, "rate")], between(0, 0.99))
        return super().changeable_keys() | ({"dropout": key} if self._dropout_rate.layers else {})
