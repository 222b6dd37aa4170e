"""The policy that `bc` and `iql` fit to a dataset's actions."""

import torch
from torch import Tensor

from rl.agents.on_policy import StochasticPolicy
from rl.core.agent import Policy
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.actions import NEVER, GaussianHead
from rl.nets.mlp import Net

_LEAST_LOG_STD = -4.0


class ClonedPolicy(StochasticPolicy):
    """PPO's policy, with each bounded mean squashed by tanh as in SAC and TD3."""

    annotations = Policy.annotations  # No loss here needs the acting weights' log-probabilities.

    def __init__(self, agent: str, spec: EnvSpec, net: Net, normalize: bool, action_masks: bool) -> None:
        super().__init__(agent, spec, net, normalize, 0.0, action_masks)
        self._gaussians = [module for module in self.head.modules() if isinstance(module, GaussianHead)]
        for head in self._gaussians:
            head.squash()

    def log_probs(self, observations: Tensors, actions: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(a|s) and the entropy, each [batch, agent]. An action that the mask forbids gets 0.

        No weights make such an action likely, so its gradient would push the other logits down without end.
        """
        log_probs, entropies = self.log_prob_and_entropy(self.encoder(observations), actions, observations)
        return log_probs if self.mask is None else log_probs.where(log_probs > NEVER / 2, 0.0), entropies

    @torch.no_grad()
    def floor_deviations(self) -> None:
        """Call it after a step. A constant part of the actions would otherwise drown the others' gradient."""
        for head in self._gaussians:
            head.log_stds.clamp_(min=_LEAST_LOG_STD)
