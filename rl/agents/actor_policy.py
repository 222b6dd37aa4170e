"""The base of SAC's and TD3's policies: an encoder and an actor, with or without a memory."""

import torch
from torch import Tensor, nn

from rl.core.agent import Policy
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.nets.actions import BoxScaler, ChoiceScaler
from rl.nets.history import RecurrentPreprocessor, WithHistory, history_of
from rl.nets.memory import MemoryNet
from rl.nets.memory import step as memory_step
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor


class ActorPolicy(Policy):
    """A subclass sets `scaler`, `coded_size`, and `actor` from `build_actor`.

    Its `act` calls `recall` and `carried`. With memory, the carry has the memory's own under `actor`, and the
    last action under `action`.
    """

    actor: nn.Module
    scaler: BoxScaler | ChoiceScaler
    coded_size: int  # The number of values that `coded` gives for one action.

    def __init__(self, spec: EnvSpec, normalize: bool, agent_id: bool = False, memory: int = 0) -> None:
        super().__init__()
        self.encoder = (
            RecurrentPreprocessor(spec, normalize, agent_id, memory)
            if memory
            else Preprocessor(spec, normalize, agent_id)
        )

    def build_actor(self, net: Net, outputs: int, memory_net: MemoryNet | None = None) -> nn.Module:
        actor = net(self.encoder.size, outputs)
        if isinstance(self.encoder, RecurrentPreprocessor):
            return WithHistory(actor, net, self.encoder, self.coded_size, memory_net)
        return actor

    def coded(self, actions: Tensor) -> Tensor:
        """Actions as a memory reads them."""
        return actions

    def initial_carry(self, shape: tuple[int, ...]) -> Tensors:
        if not isinstance(self.encoder, RecurrentPreprocessor):
            return {}
        sizes = {"actor": history_of(self.actor).cell.carry_size, "action": self.coded_size}
        return {name: self.encoder.ids.new_zeros(*shape, size) for name, size in sizes.items()}

    def recall(self, step: Tensors, carry: Tensors) -> tuple[Tensor, Tensors]:
        """The actor's features, and the carry once the memory has read this step."""
        if not isinstance(self.encoder, RecurrentPreprocessor):
            return self.encoder.forward(step), carry
        features, history = self.encoder.observed(step), history_of(self.actor)
        inputs = history.embed(torch.cat([features, carry["action"]], -1))
        outputs, kept = memory_step(history.cell, inputs, carry["actor"])
        return torch.cat([features, outputs], -1), carry | {"actor": kept}

    def carried(self, carry: Tensors, actions: Tensor) -> Tensors:
        """The carry once these actions are taken."""
        if not isinstance(self.encoder, RecurrentPreprocessor):
            return carry
        return carry | {"action": self.coded(actions)}

    def overruled(self, carry: Tensors, env_actions: Tensor) -> Tensors:
        return self.carried(carry, self.scaler.inverse(env_actions))
