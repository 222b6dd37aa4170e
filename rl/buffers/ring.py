"""The ring: the newest rows of every sub-env, each observation stored once.

Slot `row * num_envs + env` holds one row of one sub-env, so the slot `num_envs` further on holds
that sub-env's next row.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.buffers.memory import home, large_zeros, slot_bytes
from rl.core import checks
from rl.core.agent import Needs
from rl.core.errors import ArgumentError
from rl.core.rows import Tensors, Transitions, valid_transitions
from rl.core.spec import EnvSpec
from rl.ops.returns import n_step_returns

_DEFAULT_CAPACITY = 1_000_000


class Ring:
    def __init__(
        self, spec: EnvSpec, needs: Needs, learner: torch.device, capacity: int | None, storage: str
    ) -> None:
        capacity = checks.whole("capacity", _DEFAULT_CAPACITY if capacity is None else capacity)
        self.num_envs, self._needs, self._learner = spec.num_envs, needs, learner
        self.length = math.ceil(capacity / spec.num_envs) + 1  # The newest row starts no transition.
        self.size = self.length * spec.num_envs
        for least, what in (
            (needs.batch_size, f"a batch (agent.batch_size={needs.batch_size})"),
            ((needs.n_step + 1) * spec.num_envs, f"a window of agent.n_step={needs.n_step} in every sub-env"),
            (needs.rollout_steps * spec.num_envs, f"a round of agent.rollout_steps={needs.rollout_steps}"),
        ):
            if capacity < least:
                raise ArgumentError(f"capacity is {capacity}, too small for {what}. Use at least {least}.")
        self.device = home(self.size * slot_bytes(spec), capacity, learner, storage)
        self._observations = list(spec.observation_fields)
        self.fields: Tensors = {}  # Allocated on first use, when the actions' shape is known.
        self._arrays: dict[str, np.ndarray] = {}  # The same memory, when it is the host's.
        self._allocate("valid", torch.empty(0, spec.num_agents, dtype=torch.bool, device=self.device))
        self._ones = torch.ones(needs.batch_size, 1, device=self.device)
        self._offsets = torch.arange(needs.n_step, device=self.device).unsqueeze(-1) * spec.num_envs
        # As tensors, since torch converts a Python number anew in every operation.
        self._stride, self._gamma, self._zero = (
            torch.tensor(number, device=self.device) for number in (self.num_envs, needs.gamma, 0.0)
        )
        self._head = 0  # Counts on for ever; the newest row is `_head % length`.

    def _allocate(self, name: str, like: Tensor) -> None:
        self.fields[name] = large_zeros((self.size, *like.shape[1:]), like.dtype, self.device)
        if self.device.type == "cpu":
            self._arrays[name] = self.fields[name].numpy()

    def add(self, rows: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """Store a round, whose row 0 repeats the newest row and gives it its action.

        Returns the slots written, and whether each held and now holds the start of a transition.
        """
        start, count = self._head * self.num_envs, len(rows["first"]) * self.num_envs
        slots = torch.arange(start, start + count, device=self.device) % self.size
        held = self.fields["valid"][slots].any(-1)
        kept = {name: rows[name] for name in (*self._observations, "actions")}
        # What a transition earns is stored with its start; the newest row has none yet.
        for name, values in (
            ("valid", valid_transitions(rows)),
            ("rewards", rows["rewards"][1:]),
            ("continues", ~rows["terminated"][1:]),
        ):
            kept[name] = torch.cat([values, torch.zeros_like(values[:1])])
        for name, values in kept.items():
            values = values.flatten(0, 1).to(self.device)
            if name not in self.fields:
                self._allocate(name, values)
            self.fields[name].index_copy_(0, slots, values)
        self._head += len(rows["first"]) - 1
        return slots, held, kept["valid"].flatten(0, 1).any(-1).to(self.device)

    def gather(self, slots: Tensor, weights: Tensor | None = None) -> Transitions:
        """The n-step transitions that start at these slots, on the learner's device."""
        if self._needs.n_step == 1:
            rewards, continues = self._read(slots, "rewards", "continues")
            discounts, ends = torch.where(continues, self._gamma, self._zero), slots + self._stride
        else:
            window = self._read(slots + self._offsets, "rewards", "valid", "continues")
            rewards, discounts, lengths = n_step_returns(window[0], window[1], window[2], self._needs.gamma)
            ends = slots.addcmul(lengths[:, 0], self._stride)
        actions, *observations = self._read(slots, "actions", *self._observations)
        batch = Transitions(
            dict(zip(self._observations, observations, strict=True)),
            actions,
            rewards,
            discounts,
            dict(zip(self._observations, self._read(ends, *self._observations), strict=True)),
            self._ones if weights is None else weights,
        )
        return batch if self.device == self._learner else _moved(batch, self._learner)

    def _read(self, slots: Tensor, *names: str) -> list[Tensor]:
        """Slots past the end wrap around. On a CPU, NumPy does this in half of torch's time."""
        if self._arrays:
            places = slots.numpy()
            return [torch.from_numpy(self._arrays[name].take(places, 0, mode="wrap")) for name in names]
        slots = slots % self.size
        return [self.fields[name][slots] for name in names]

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled part, not copies."""
        filled = min(self._head + 1, self.length) * self.num_envs
        return {"head": self._head, "fields": {name: values[:filled] for name, values in self.fields.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head = state["head"]
        for name, values in state["fields"].items():
            if name not in self.fields:
                self._allocate(name, values)
            self.fields[name][: len(values)] = values


def _moved(batch: Transitions, device: torch.device) -> Transitions:
    return Transitions._make(
        {name: leaf.to(device) for name, leaf in part.items()} if isinstance(part, dict) else part.to(device)
        for part in batch
    )
