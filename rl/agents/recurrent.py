"""`agent.memory` for SAC and TD3. The actor and the critics each have a memory (Ni et al., 2022).

Both memories run over windows of replay before the losses, which then get ordinary `Transitions`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rl.agents.off_policy import ActorCritic
from rl.core.rows import Tensors, Windows
from rl.core.spec import EnvSpec
from rl.nets.history import RecurrentPreprocessor, WithHistory, history_of
from rl.nets.memory import MemoryNet
from rl.nets.mlp import Net
from rl.nets.preprocessor import Preprocessor, critics_encoder
from rl.nets.recurrent import idle_burn_in, sealed, with_windows
from rl.ops.windows import transitions, window_priorities


class RecurrentActorCritic(ActorCritic):
    """An `ActorCritic` that has memory if its policy has. The subclass's constructor calls two methods."""

    @property
    def _has_memory(self) -> bool:
        return isinstance(self.critic_preprocessor, RecurrentPreprocessor)

    def encoder_of_critics(self, spec: EnvSpec, normalize: bool) -> Preprocessor | None:
        """The value of `critic_preprocessor`."""
        encoder = self.policy.encoder
        if isinstance(encoder, RecurrentPreprocessor):
            return RecurrentPreprocessor(spec, normalize, False, encoder.memory_size, critic=True)
        return critics_encoder(spec, encoder)

    def add_memory(self, net: Net, memory_net: MemoryNet | None, sequence_length: int, burn_in: int) -> None:
        """Gives `critics` a memory, and asks for windows. Call this before their target is made."""
        encoder: Any = self.critic_preprocessor
        actions, memory = self.policy.coded_size, history_of(self.policy.actor).cell
        self.critics = WithHistory(self.critics, net, encoder, actions, memory_net)
        needs = with_windows(self.needs, memory, "actor", sequence_length, burn_in)
        self.needs = needs._replace(carry_size=needs.carry_size + actions)
        vars(self)["update"] = self.update_on_windows

    def learn_from(self, batch: Any, number: int) -> tuple[Tensor | None, Tensors]:
        if not self._has_memory:
            return super().learn_from(batch, number)
        noise = self.noise(batch.actions[: self.needs.window].flatten(0, 1))
        return self.update(batch, noise, number % self.policy_delay == 0)

    def remembered(self, windows: Windows) -> Windows:
        """The windows after their burn-in, with the outputs of each memory and of its target as fields."""
        fields, burn_in = windows.observations, self.needs.burn_in
        # The action before each row. A policy's subclass may have changed it after it went into the carry.
        carried = fields["carry.action"]
        taken = self.policy.coded(windows.actions[:-1]).where(windows.stored[:-1].unsqueeze(-1), carried[1:])
        taken = torch.cat([carried[:1], taken])

        def of_actor(actor: nn.Module) -> Tensors:
            inputs = self.policy.encoder, carried, burn_in, fields.get("carry.actor")
            return history_of(actor).replayed(windows, *inputs)

        def of_critics(critics: nn.Module) -> Tensors:  # They never acted, so no carry of theirs is stored.
            return history_of(critics).replayed(windows, self.critic_preprocessor, taken, burn_in, None)

        found = {"": of_actor(self.policy.actor), ".critic": of_critics(self.critics)}
        with torch.no_grad():
            found[".critic.target"] = of_critics(self.target_critics)
            if hasattr(self, "target_actor"):
                found[".target"] = of_actor(self.get_submodule("target_actor"))
        windows = windows.since(burn_in)
        kept = {name: field for name, field in windows.observations.items() if name != "carry.actor"}
        outputs = {name + role: field for role, each in found.items() for name, field in each.items()}
        return windows._replace(observations=kept | outputs)

    def update_on_windows(
        self, windows: Windows, noise: Tensor, with_actor: bool = True
    ) -> tuple[Tensor | None, Tensors]:
        """Replaces `update` with memory. The next observations get the targets' memories, if any."""
        windows, needs = self.remembered(windows), self.needs
        batch = transitions(windows, needs.n_step, needs.gamma)
        later = batch.next_observations
        later |= {n: later.get(f"{n}.target", later[n]).detach() for n in ("memory", "memory.critic")}
        for fields in (batch.observations, later):
            sealed(fields)
        td_errors, metrics = type(self).update(self, batch, noise, with_actor)
        if td_errors is None:
            return None, metrics
        valid = windows.valid[: needs.window]
        return window_priorities(td_errors.reshape(valid.shape), valid), metrics

    def idle_keys(self) -> dict[str, str]:
        idle = (
            {} if self._has_memory else dict.fromkeys(("sequence_length", "burn_in"), "with agent.memory=0")
        )
        return super().idle_keys() | idle | idle_burn_in(self.needs)
