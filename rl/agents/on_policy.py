"""What PPO and A2C share: a stochastic policy, and the way from rows to a batch with advantages."""

import torch
from torch import Generator, Tensor, nn

from rl.core import checks
from rl.core.agent import Policy
from rl.core.rows import Tensors, valid_transitions
from rl.core.spec import EnvSpec
from rl.nets.actions import stochastic_head
from rl.nets.encoder import Encoder
from rl.nets.mlp import Net
from rl.nets.normalizers import RewardNormalizer
from rl.ops import losses, returns


class StochasticPolicy(Policy):
    def __init__(
        self, agent: str, spec: EnvSpec, net: Net, normalize_observations: bool, log_std_init: float
    ) -> None:
        super().__init__()
        self.encoder = Encoder(spec, checks.flag("normalize_observations", normalize_observations))
        self.head = stochastic_head(agent, spec.action_space, checks.number("log_std_init", log_std_init))
        self.actor = net(self.encoder.size, self.head.size, output_gain=0.01)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> Tensor:
        return self.head.noise(shape, generator)

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.head.actions(self.actor.forward(self.encoder.forward(step)), noise), carry

    def env_actions(self, actions: Tensor) -> Tensor:
        return self.head.scaler.forward(actions)

    def judged(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities, and the entropies."""
        return self.head.judged(self.actor.forward(features), actions)

    def annotations(self, rows: Tensors) -> Tensors:
        # The learner could not work these out: under policy lag its weights have moved on.
        return {"log_probs": self.judged(self.encoder(rows), rows["actions"])[0]}


class Advantages(nn.Module):
    """Turns a round's rows into a flat batch, and updates the normalisers on the way."""

    def __init__(self, spec: EnvSpec, gamma: float, gae_lambda: float, normalize_rewards: bool) -> None:
        super().__init__()
        self._gamma = checks.number("gamma", gamma, 0, 1)
        self._lambda = checks.number("gae_lambda", gae_lambda, 0, 1)
        self.normalizer = None
        if checks.flag("normalize_rewards", normalize_rewards):
            self.normalizer = RewardNormalizer((spec.num_envs, spec.num_agents), self._gamma)

    @torch.no_grad()
    def forward(self, rows: Tensors, encoder: Encoder, critic: nn.Module) -> tuple[Tensors, Tensors]:
        """The batch, [sample, ...], and metrics. Masked samples hold zeros, and `valid` is 0 there."""
        encoder.observe(rows)
        features = encoder(rows)
        values = critic(features).squeeze(-1)
        valid = valid_transitions(rows)
        rewards = rows["rewards"][1:] if self.normalizer is None else self.normalizer(rows)
        advantages = returns.advantages(
            rewards, values, valid, ~rows["terminated"][1:], self._gamma, self._lambda
        )
        values = values[:-1].where(valid, 0.0)
        batch = {
            "features": features[:-1].where(valid.unsqueeze(-1), 0.0),
            "actions": rows["actions"][:-1].where(valid.unsqueeze(-1), 0),
            "log_probs": rows["log_probs"][:-1].where(valid, 0.0),
            "advantages": advantages,
            "returns": advantages + values,
            "valid": valid.float(),
        }
        batch = {name: field.flatten(0, 2) for name, field in batch.items()}
        fit = losses.explained_variance(values.flatten(), batch["returns"], losses.shares(batch["valid"]))
        return batch, {"explained_variance": fit}
