"""The on-policy agents' value function, and how their batches hold features."""

from collections.abc import Sequence

from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.core.rows import Tensors, final_observations
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet
from rl.nets.mlp import Net, Widths
from rl.nets.normalizers import Moments
from rl.nets.preprocessor import Preprocessor, beside_state, critics_encoder, forward_in_chunks, joined
from rl.nets.recurrent import MemoryHead


def as_fields(name: str, segments: Sequence[Tensor]) -> Tensors:
    """An encoder's segments as fields of a batch."""
    return {f"{name}.{place}" if place else name: segment for place, segment in enumerate(segments)}


def features(batch: Tensors, names: tuple[str, ...] = ("features",)) -> Tensor:
    """The preprocessed observations of an on-policy batch, [..., feature]."""
    return joined(_segments(batch, names))


def _segments(batch: Tensors, names: tuple[str, ...]) -> list[Tensor]:
    return [field for name, field in batch.items() if name.partition(".")[0] in names]


class Critic(nn.Module):
    """V(s), from the policy's features and, given a `state` encoder, from the team's global state.

    If it sees other entries than the actor, it has an `encoder` of its own, and reads `critic_features`.
    With `normalize`, the network learns returns that are standardised by their running moments.
    """

    carry: Tensor
    fresh_on_warm_start = ("carry",)

    def __init__(
        self,
        spec: EnvSpec,
        net: Net,
        encoder: Preprocessor,
        state: Preprocessor | None = None,
        memory: int = 0,
        normalize: bool = False,
        memory_net: MemoryNet | None = None,
        memory_head: Widths = (),
    ) -> None:
        super().__init__()
        if state is not None and spec.team is None:
            raise ConfigError("A central critic needs a team's global state. For one agent, use agent=ppo.")
        self.encoder = critics_encoder(spec, encoder)
        self._features = "features" if self.encoder is None else "critic_features"
        encoder = self.encoder or encoder
        inputs, options = encoder.size + (state.size if state else 0), beside_state(encoder, state)
        self.state = state
        self.net = net(inputs, memory or 1, output_gain=1.0, **options)
        self.memory = MemoryHead(memory, 1, 1.0, memory_net, memory_head) if memory else None
        if self.memory is not None:  # Acting needs no values, so this memory stays with the learner.
            self.register_buffer("carry", self.memory.empty((spec.num_envs, spec.num_agents)))
        self.moments = Moments(()) if normalize else None

    def forward(self, batch: Tensors) -> Tensor:
        """Values in the units of `targets`."""
        outputs = self.net(features(batch, (self._features, "state")))
        if self.memory is not None:
            outputs, _ = self.memory.forward(outputs, batch["carry.critic"][:, 0], batch["starts"], axis=1)
        return outputs.squeeze(-1)

    def over_round(self, rows: Tensors, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """Each row's value, and `inputs` plus the fields that `forward` needs. Call this once a round."""
        if self.encoder is not None:
            self.encoder.observe(rows)
            inputs = inputs | as_fields(self._features, self.encoder.segments(rows))
        if self.state is not None:
            self.state.observe(rows)
            states = [segment.expand(*rows["first"].shape, -1) for segment in self.state.segments(rows)]
            inputs = inputs | as_fields("state", states)
        outputs = forward_in_chunks(self.net, _segments(inputs, (self._features, "state")))
        if self.memory is not None:
            outputs, carries = self.memory.forward(outputs, self.carry, inputs["starts"], axis=0)
            inputs = inputs | {"carry.critic": carries[:-1]}
            # The next round begins with this round's last row.
            self.carry.copy_(carries[-2].masked_fill(inputs["starts"][-1].unsqueeze(-1), 0))
        return self._in_reward_units(outputs), inputs

    def final_values(self, rows: Tensors, inputs: Tensors, encoder: Preprocessor) -> Tensor:
        """The values of the `final` observations from row 1 on, given the `inputs` from `over_round`."""
        outputs = forward_in_chunks(self.net, (self.encoder or encoder).segments(final_observations(rows)))
        if self.memory is not None:
            outputs, _ = self.memory.step(outputs, inputs["carry.critic"][1:])
        return self._in_reward_units(outputs)

    def _in_reward_units(self, outputs: Tensor) -> Tensor:
        values = outputs.squeeze(-1)
        return values if self.moments is None else values / self.moments.scale() + self.moments.mean.float()

    def targets(self, returns: Tensor, valid: Tensor) -> Tensor:
        if self.moments is None:
            return returns
        self.moments.add(returns.flatten(), valid.flatten())
        return (returns - self.moments.mean.float()) * self.moments.scale() * valid
