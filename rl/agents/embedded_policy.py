"""TD7's policy, whose actor reads a learned embedding of the state."""

from typing import Any

from torch import Tensor

from rl.agents.off_policy import BoundedPolicy
from rl.core import checks
from rl.core.errors import ConfigError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.embeddings import BesideEmbeddings, Embeddings
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor
from rl.nets.target import Target


def refuse_images(encoder: Preprocessor) -> None:
    if encoder.images:
        raise ConfigError("agent td7 embeds vectors, and it would see images. Try agent=sac or agent=td3.")


class EmbeddedPolicy(BoundedPolicy):
    """Exploration uses the live actor. With policy checkpoints, evaluation uses the `kept` copy."""

    def __init__(
        self, spec: EnvSpec, nets: tuple[Net, Net], size: int, deviation: float, normalize: bool
    ) -> None:
        super().__init__("td7", spec, normalize)
        refuse_images(self.encoder)
        self._deviation = checks.number("exploration_noise", deviation, 0)
        sizes = self.encoder.size, self.scaler.size
        self.actor, self.embeddings = (
            BesideEmbeddings(nets[0], *sizes, size, 1),
            Embeddings(nets[1], *sizes, size),
        )
        self.fixed = Target(self.embeddings)  # The actor and critics read this copy, one period behind.
        self.kept: Target | None = None

    def act(self, step: Tensors, carry: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        parts: Any = self.kept.net if noise is None and self.kept else (self.encoder, self.fixed, self.actor)
        encoder, embeddings, actor = parts[0], parts[1], parts[2]
        features = encoder(step)
        actions = actor(features, embeddings(features)).tanh()
        if noise is not None:
            actions = self.explored((actions + self._deviation * noise).clamp(-1, 1), noise)
        return actions, carry
