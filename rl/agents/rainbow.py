"""Rainbow (Hessel et al., 2018): categorical returns, noisy layers, double and dueling Q-learning.

The network gives probabilities p(s, a) [batch, agent, atom] of the returns z, and Q = sum(p z):

    m    = p_target(s', a') at r + d z, projected onto z         with a' and d as in DQN
    loss = KL(m || p(s, a))

The atoms z widen when a target does not fit them. The buffer provides the n-step returns and priorities.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import torch
from torch import Generator, Tensor

from rl.agents.distributional import DistributionalDQN, ReturnDistributions
from rl.agents.dqn import EpsilonGreedy
from rl.core.checks import Flag, NotNegative, Number, at_least, checked
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions
from rl.core.spec import EnvSpec
from rl.nets.factory import with_layers
from rl.nets.layers import given_noise, noisy_layers, stochastic
from rl.nets.mlp import Net
from rl.ops.distributional import categorical_projection, widened_atoms


class Categorical(ReturnDistributions):
    """The outputs are logits of the `atoms`."""

    atoms: Tensor

    def __init__(self, net: Net, inputs: int, actions: int, atoms: Tensor, dueling: bool) -> None:
        super().__init__(net, inputs, actions, len(atoms), dueling)
        self.register_buffer("atoms", atoms)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.atoms).sum(-1)


class NoisyGreedy(EpsilonGreedy):
    """Explores by noise on the weights, drawn anew for each sub-env and step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._noisy = noisy_layers(self.q)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        size = sum(layer.size for layer in self._noisy)
        weights = torch.randn(*shape, size, generator=generator, device=generator.device)
        return torch.cat([super().noise(shape, generator), weights], -1)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        if noise is None or not self._noisy:
            return super().act(step, carry, noise)
        with given_noise(self._noisy, noise[..., 2:]):
            return super().act(step, carry, noise[..., :2])


class Rainbow(DistributionalDQN):
    """conf/agent/rainbow.yaml explains the arguments, and has the paper's values for those of `DQN`."""

    policy_class = NoisyGreedy

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        atoms: Annotated[int, at_least(2)] = 51,
        least_return: Number = -10.0,
        most_return: Number = 10.0,
        noise: NotNegative = 0.5,
        dueling: Flag = True,
        **kwargs: Any,
    ) -> None:
        if least_return >= most_return:
            raise ArgumentError(f"least_return must be under agent.most_return ({most_return}).")
        support = torch.linspace(least_return, most_return, atoms)
        head = partial(Categorical, atoms=support, dueling=dueling)
        super().__init__(spec, with_layers(net, noise=noise), head, **kwargs)
        if not self.final_epsilon and not noisy_layers(self.policy):
            raise ArgumentError(
                "noise and agent.final_epsilon are both 0, so it would never explore. Raise one."
            )
        self.optimizer.adjust(eps=1.5e-4)

    @contextlib.contextmanager
    def while_bootstrapping(self) -> Iterator[None]:
        with stochastic(self.policy.q), stochastic(self.target):
            yield

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        logits, next_logits = self.outputs_now_and_next(batch)
        atoms, log_probs, masses = (
            self.policy.q.get_buffer("atoms"),
            logits.log_softmax(-1),
            next_logits.softmax(-1),
        )
        next_returns = self.target.net.get_buffer("atoms")
        values = batch.rewards.unsqueeze(-1) + batch.discounts.unsqueeze(-1) * next_returns
        wide = widened_atoms(atoms, masses, values)
        targets = categorical_projection(masses, values, atoms)
        divergences = (targets * (targets.clamp_min(1e-30).log() - log_probs)).sum(-1)
        return (batch.weights * divergences).mean(), {
            "td_errors": divergences.detach(),
            "q": (log_probs.detach().exp() * atoms).sum(-1).mean(),
            "clipped_mass": (masses * ((values < atoms[0]) | (values > atoms[-1]))).sum(-1).mean(),
            "least_return": wide[0],
            "most_return": wide[-1],
            "atoms": wide,
        }

    def update(self, batch: Transitions) -> tuple[Tensor | None, Tensors]:
        """The `atoms` among the loss's metrics take effect after the step."""
        td_errors, metrics = super().update(batch)
        if "atoms" in metrics:
            self.policy.q.get_buffer("atoms").copy_(metrics.pop("atoms"))
        return td_errors, metrics

    def update_targets(self) -> None:
        """The target's atoms follow at the rate `tau`, like its weights, so that the two stay consistent."""
        atoms = self.target.net.get_buffer("atoms")
        moved = atoms.lerp(self.policy.q.get_buffer("atoms"), self.tau)
        super().update_targets()
        atoms.copy_(moved)
