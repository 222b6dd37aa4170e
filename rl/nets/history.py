"""The memory of SAC and TD3, whose outputs follow an observation's features into a network."""

from typing import Any

import torch
from torch import Tensor, nn

from rl.core.errors import ConfigError
from rl.core.rows import Tensors, Windows
from rl.core.spec import EnvSpec
from rl.nets.memory import MemoryNet, build_memory
from rl.nets.mlp import MLP, Net
from rl.nets.preprocessor import Preprocessor
from rl.nets.recurrent import refuse_changes, replay


class RecurrentPreprocessor(Preprocessor):
    """Its features are the observation's, and then the `memory` outputs that a batch holds as a field."""

    def __init__(
        self, spec: EnvSpec, normalize: bool, agent_id: bool, memory: int, critic: bool = False
    ) -> None:
        super().__init__(spec, normalize, agent_id, critic=critic)
        self.field, self.memory_size = "memory.critic" if critic else "memory", memory
        self.size += memory

    def observed(self, fields: Tensors) -> Tensor:
        """The observation's features alone."""
        return super().forward(fields)

    def forward(self, fields: Tensors) -> Tensor:
        if self.field not in fields:
            raise ConfigError(
                "With agent.memory, features include the memory's outputs, which these fields lack. In a "
                "policy's act, call self.recall(step, carry). In a loss, pass a batch's observations."
            )
        refuse_changes(fields)
        return torch.cat([self.observed(fields), fields[self.field]], -1)


class WithHistory(nn.Module):
    """`net`, with a memory of each observation and the action before it. `forward` runs only `net`.

    The two are one module, so that they share an optimiser and a target. The memory reads its inputs through
    a linear layer, or through a network of `make` if they have images.
    """

    def __init__(
        self,
        net: nn.Module,
        make: Net,
        encoder: RecurrentPreprocessor,
        actions: int,
        memory_net: MemoryNet | None,
    ) -> None:
        super().__init__()
        size = encoder.memory_size
        inputs = encoder.size - size + actions
        self.net = net
        self.embed = make(inputs, size) if encoder.images else MLP(inputs, size, hidden=[])
        self.cell = build_memory(memory_net, size)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.net(features)
        return outputs

    def replayed(
        self, windows: Windows, encoder: Any, actions: Tensor, burn_in: int, carries: Tensor | None
    ) -> Tensors:
        """As `replay`. `actions` has the one before each row. At a start, that belongs to the final one."""

        def features(fields: Tensors) -> Tensor:
            return torch.cat([encoder.observed(fields), fields["action"]], -1)

        before = {"action": actions.masked_fill(windows.starts.unsqueeze(-1), 0), "final.action": actions}
        windows = windows._replace(observations=windows.observations | before)
        return replay(self.cell, self.embed, features, windows, burn_in, carries)


def history_of(net: nn.Module) -> WithHistory:
    """`net` is an actor, the critics or a `Target` of them."""
    found = next((module for module in net.modules() if isinstance(module, WithHistory)), None)
    if found is None:
        raise ConfigError(
            "With agent.memory, the actor and the critics hold their memories, and one of them was replaced. "
            "Choose them with net and critic_net, or replace policy.actor.net and critics.net."
        )
    return found
