"""The ring: the newest rows of every sub-env, each observation stored once.

Slot `row * num_envs + env` holds one row of one sub-env, so the slot `num_envs` further on holds
that sub-env's next row.
"""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from rl.core import checks
from rl.core.agent import Needs
from rl.core.errors import ArgumentError
from rl.core.resources import usable_memory
from rl.core.rows import Tensors, Transitions, valid_transitions
from rl.core.spec import EnvSpec
from rl.ops.returns import n_step_returns

log = logging.getLogger(__name__)

_DEFAULT_CAPACITY = 1_000_000
_SMALL_FIELDS = 48  # Bytes a slot needs for its reward, flags and sampling, at most.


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
        self.device = _home(self.size * _slot_bytes(spec), capacity, learner, storage)
        self._observations = list(spec.observation_fields)
        self.fields: Tensors = {}  # Allocated on first use, when the actions' shape is known.
        self.valid = torch.zeros(self.size, spec.num_agents, dtype=torch.bool, device=self.device)
        self._ones = torch.ones(needs.batch_size, 1, device=self.device)
        self._offsets = torch.arange(needs.n_step, device=self.device).unsqueeze(-1) * spec.num_envs
        self._head = 0  # Counts on for ever; the newest row is `_head % length`.

    def _allocate(self, name: str, like: Tensor) -> None:
        # Not zeroed, so that the system hands out pages only as they are filled.
        self.fields[name] = torch.empty(self.size, *like.shape[1:], dtype=like.dtype, device=self.device)

    def add(self, rows: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """Store a round, whose row 0 repeats the newest row and gives it its action.

        Returns the slots written, and whether each held and now holds the start of a transition.
        """
        start, count = self._head * self.num_envs, len(rows["first"]) * self.num_envs
        slots = torch.arange(start, start + count, device=self.device) % self.size
        held = self.valid[slots].any(-1)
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
            if name != "valid" and name not in self.fields:
                self._allocate(name, values)
            self.fields.get(name, self.valid).index_copy_(0, slots, values)
        self._head += len(rows["first"]) - 1
        return slots, held, kept["valid"].flatten(0, 1).any(-1).to(self.device)

    def gather(self, slots: Tensor, weights: Tensor | None = None) -> Transitions:
        """The n-step transitions that start at these slots, on the learner's device."""
        fields, gamma = self.fields, self._needs.gamma
        if self._needs.n_step == 1:
            rewards = fields["rewards"].index_select(0, slots)
            discounts = fields["continues"].index_select(0, slots) * gamma
            ends = (slots + self.num_envs) % self.size
        else:
            window = (slots + self._offsets) % self.size
            rewards, discounts, lengths = n_step_returns(
                fields["rewards"][window], self.valid[window], fields["continues"][window], gamma
            )
            ends = (slots + lengths[:, 0] * self.num_envs) % self.size
        batch = Transitions(
            {name: fields[name].index_select(0, slots) for name in self._observations},
            fields["actions"].index_select(0, slots),
            rewards,
            discounts,
            {name: fields[name].index_select(0, ends) for name in self._observations},
            self._ones if weights is None else weights,
        )
        return batch if self.device == self._learner else _moved(batch, self._learner)

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled part, not copies."""
        filled = min(self._head + 1, self.length) * self.num_envs
        fields = {name: values[:filled] for name, values in self.fields.items()}
        return {"head": self._head, "valid": self.valid[:filled], "fields": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head = state["head"]
        for name, values in {**state["fields"], "valid": state["valid"]}.items():
            if name != "valid":
                self._allocate(name, values)
            self.fields.get(name, self.valid)[: len(values)] = values


def _moved(batch: Transitions, device: torch.device) -> Transitions:
    return Transitions._make(
        {name: leaf.to(device) for name, leaf in part.items()} if isinstance(part, dict) else part.to(device)
        for part in batch
    )


def _slot_bytes(spec: EnvSpec) -> int:
    observation = sum(
        math.prod(leaf.space.shape or ()) * spec.observation_dtypes[name].itemsize
        for name, leaf in spec.observation_fields.items()
    )
    return spec.num_agents * (observation + 4 * math.prod(spec.action_space.shape or (2,)) + _SMALL_FIELDS)


def _home(size: int, capacity: int, learner: torch.device, storage: str) -> torch.device:
    """The learner's device if the ring fits there, and otherwise the host."""
    checks.one_of("storage", storage, ("auto", "device", "host"))
    needs = f"capacity is {capacity:,}, which takes {size / 2**30:,.1f} GiB"
    if learner.type == "cuda" and storage != "host":
        free = torch.cuda.mem_get_info(learner)[0]
        if size <= 0.8 * free:  # The rest is for the networks and their activations.
            return learner
        if storage == "device":
            raise ArgumentError(f"{needs}; the GPU has {free / 2**30:.1f} GiB free. Use buffer.storage=host.")
        log.info("buffer.%s, so the buffer stays in host memory.", needs)
    elif storage != "host" and learner.type != "cpu":
        return learner
    if size > (free := usable_memory()):
        raise ArgumentError(
            f"{needs}, but only {free / 2**30:.1f} GiB of memory is free. "
            f"Lower it to under {int(capacity * free / size):,}."
        )
    return torch.device("cpu")
