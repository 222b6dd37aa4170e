"""Soft actor-critic for Discrete actions (Christodoulou, 2019), which `agent=sac` builds for them.

Q is [critic, batch, agent, action], so SAC's expectations over actions become exact sums:

    y          = r + d (sum_a pi(a|s') mean_i Q_target,i(s', a) + alpha (H(pi(.|s')) - H_target))
    actor loss = mean(sum_a pi(a|s) (alpha log pi(a|s) - min_i Q_i(s, a)))
"""

import math
from typing import Any

import torch
from torch import Generator, Tensor, nn

from rl.agents.actor_policy import ActorPolicy
from rl.agents.sac import SAC
from rl.core.checks import Flag, Whole, checked
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import NEVER, ChoiceScaler, action_mask, discrete_choices
from rl.nets.memory import MemoryNet
from rl.nets.mlp import Net
from rl.nets.modes import evaluation_mode
from rl.ops.distributions import gumbel

_ENTROPY_SHARE = 0.3  # The default target, as a share of the most entropy there can be.


class SoftmaxPolicy(ActorPolicy):
    warming_up: Tensor
    fresh_on_warm_start = ("warming_up",)

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        normalize_observations: Flag,
        agent_id: Flag = False,
        memory: Whole = 0,
        memory_net: MemoryNet | None = None,
    ) -> None:
        super().__init__(spec, normalize_observations, agent_id, memory)
        self.choices = self.coded_size = discrete_choices("sac", spec.action_space)
        self.scaler, self.mask = ChoiceScaler(spec.action_space), action_mask(spec, True)
        self.actor = self.build_actor(net, self.choices, memory_net)
        self.register_buffer("warming_up", torch.tensor(True))

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return gumbel(torch.rand(*shape, self.choices, generator=generator, device=generator.device))

    def allowed(self, logits: Tensor, observations: Tensors) -> Tensor:
        return logits if self.mask is None else logits.where(self.mask.forward(observations), NEVER)

    def log_probs(self, features: Tensor, observations: Tensors) -> Tensor:
        return self.allowed(self.actor(features), observations).log_softmax(-1)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features, carry = self.recall(step, carry)
        logits = self.actor(features)
        if noise is not None:
            logits = logits * ~self.warming_up + noise
        actions = self.allowed(logits, step).argmax(-1, keepdim=True)
        return actions, self.carried(carry, actions)

    def coded(self, actions: Tensor) -> Tensor:
        return (actions == torch.arange(self.choices, device=actions.device)).float()

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.scaler.forward(actions)


class DiscreteSAC(SAC):
    """The critics value every action at once, so both losses are exact means over the actions.

    The target departs from the paper twice. It uses the critics' mean, since their minimum keeps the policy
    away from unseen states, and so from Acrobot's goal. And with a learned temperature its entropy bonus is
    centred, since a bonus that is always positive pays LunarLander to hover in place of landing.
    """

    policy: Any
    policy_class: Any = SoftmaxPolicy
    takes_lap = True
    as_published = False  # Set it for the paper's target.
    fresh_on_warm_start = (*SAC.fresh_on_warm_start, "entropy_share")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.default_entropy = self.target_entropy == DiscreteSAC.usual_entropy(self)
        self.register_buffer("entropy_share", torch.tensor(_ENTROPY_SHARE, dtype=torch.float64))
        self.register_load_state_dict_pre_hook(_keep_the_defaults)

    def usual_entropy(self) -> float:
        return _ENTROPY_SHARE * math.log(self.policy.choices)

    def build_critics(self, net: Net, count: int) -> nn.Module:
        return net(self.encoder_for_critics.size, self.policy.choices, copies=count)

    def noise(self, actions: Tensor) -> Tensor:
        return actions.new_zeros(())

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        with torch.no_grad(), evaluation_mode(self.policy):
            features = self.policy.encoder(batch.next_observations)
            logs = self.policy.log_probs(features, batch.next_observations)
            probabilities = logs.exp()
            each = self.target_critics(self.features_for_critics(batch.next_observations, features))
            next_values = (probabilities * (each.amin(0) if self.as_published else each.mean(0))).sum(-1)
            bonuses = -(probabilities * logs).sum(-1)
            if self.learn_temperature and not self.as_published:
                bonuses = bonuses - self._reachable_entropy(batch.next_observations)
            next_values += self.log_temperature.exp() * bonuses
        values = self.critics(self.encoder_for_critics(batch.observations))
        taken = batch.actions.expand(len(values), -1, -1, -1)
        return self.squared_td_loss(batch, values.gather(-1, taken).squeeze(-1), next_values)

    def actor_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        features, temperature = self.policy.encoder(batch.observations), self.log_temperature.detach().exp()
        logs = self.policy.log_probs(features, batch.observations)
        with torch.no_grad():
            values = self.critics(self.features_for_critics(batch.observations, features)).amin(0)
        entropy = -(logs.exp() * logs).sum(-1).mean()
        loss = -temperature * entropy - (logs.exp() * values).sum(-1).mean()
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": temperature}
        if self.learn_temperature:
            loss = loss + self.log_temperature * (
                entropy.detach() - self._reachable_entropy(batch.observations)
            )
        return loss, metrics

    def _reachable_entropy(self, observations: Tensors) -> Tensor | float:
        """A mask lowers the most entropy there can be, and the target in proportion."""
        if self.policy.mask is None or self.policy.choices == 1:
            return self.target_entropy
        most = self.policy.mask(observations).sum(-1).float().log().mean()
        return most * (self.target_entropy / math.log(self.policy.choices))


def _keep_the_defaults(agent: DiscreteSAC, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A resumed run keeps the default target entropy that it began with."""
    share = state.get(f"{prefix}entropy_share")
    if agent.default_entropy and share is not None:
        vars(agent)["target_entropy"] = share.item() * math.log(agent.policy.choices)
