"""The ring: the newest rows of every sub-env, each observation stored once.

Slot `row * num_envs + env` holds one row of one sub-env, so the slot `num_envs` further on holds
that sub-env's next row. A slot holds only the newest frame of a frame stack.
"""

import math
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from rl.buffers.frames import earlier_frames, frame_ages, newest_frames
from rl.buffers.memory import home, large_zeros, slot_bytes
from rl.compile.tracing import tracing
from rl.core.agent import Needs
from rl.core.checks import Count, checked, choice
from rl.core.errors import ArgumentError, ConfigError
from rl.core.rows import FINAL, Tensors, Transitions, Windows, extra_fields, mapped, valid_or_timed_out
from rl.core.spec import EnvSpec, FrameStack
from rl.ops.returns import n_step_returns
from rl.ops.windows import transitions

_DEFAULT_CAPACITY, _MOST_CAPACITY = 1_000_000, 10_000_000_000


class Ring:
    @checked
    def __init__(
        self,
        spec: EnvSpec,
        needs: Needs,
        learner: torch.device,
        capacity: Count | None,
        storage: Annotated[str, choice("auto", "device", "host")],
    ) -> None:
        capacity = capacity or _DEFAULT_CAPACITY
        self.num_envs, self._needs, self._learner = spec.num_envs, needs, learner
        self._capacity, self._observations = capacity, list(spec.observation_fields)
        self._use_stack(spec.frame_stack)
        self._is_team, states = spec.team is not None, list(spec.state_fields) if needs.state else []
        self._states = [] if spec.derived_state else states
        self._derived = (
            dict(zip(states, self._observations, strict=True)) if states and spec.derived_state else {}
        )
        self._note_fields([])
        span = needs.burn_in + max(needs.window, 1) + needs.n_step
        keys = f"{span} rows" if needs.window else f"agent.n_step={needs.n_step}"
        for least, what in (
            (needs.batch_size, f"a batch (agent.batch_size={needs.batch_size})"),
            (span * spec.num_envs, f"a window of {keys} in every sub-env"),
            (needs.rollout_steps * spec.num_envs, f"a round of agent.rollout_steps={needs.rollout_steps}"),
        ):
            if capacity < least:
                raise ArgumentError(f"capacity is {capacity}, too small for {what}. Use at least {least}.")
        self.device = home(self.size * slot_bytes(spec, needs), capacity, learner, storage)
        if capacity > _MOST_CAPACITY:
            raise ArgumentError(f"capacity is {capacity:,}, and the limit is {_MOST_CAPACITY:,}. Lower it.")
        self.fields: Tensors = {}  # Allocated on first use, when the actions' shape is known.
        self._arrays: dict[str, np.ndarray] = {}  # The same memory, when it is the host's.
        self._allocate("valid", torch.empty(0, spec.num_agents, dtype=torch.bool, device=self.device))
        self._ones = torch.ones(needs.batch_size, 1, device=self.device)
        self._offsets = torch.arange(needs.n_step, device=self.device).unsqueeze(-1) * spec.num_envs
        self._times = torch.arange(span, device=self.device).unsqueeze(-1) - needs.burn_in
        # As tensors, since torch converts a Python number anew in every operation.
        self._stride, self._gamma, self._zero = (
            torch.tensor(number, device=self.device) for number in (self.num_envs, needs.gamma, 0.0)
        )
        # The newest row's number over the whole run. Its place in the ring is `_head % length`.
        self._head = torch.zeros((), dtype=torch.int64, device=self.device)
        self._given: set[str] = set()
        self.gamma, self.n_step = needs.gamma, needs.n_step
        self._counted: Tensor | None = (
            None  # Once `n_step` has changed: which of the `_offsets` are within it.
        )

    def set_gamma(self, gamma: float) -> None:
        """The new gamma also applies to stored rows, since n-step returns are summed at sampling."""
        self.gamma = gamma
        self._gamma.fill_(gamma)

    def set_n_step(self, n_step: int) -> None:
        """Transitions keep the longest look-ahead so far and mask its end, so that no shape changes."""
        span = self._needs.burn_in + max(self._needs.window, 1) + n_step
        if self._capacity < (least := span * self.num_envs):
            raise ConfigError(f"agent.n_step cannot be {n_step} unless buffer.capacity is at least {least}.")
        if n_step != self.n_step:
            self.n_step = n_step
            self._times = torch.arange(span, device=self.device).unsqueeze(-1) - self._needs.burn_in
            self._look_ahead(n_step)

    def _look_ahead(self, least: int) -> None:
        steps = torch.arange(max(least, len(self._offsets)), device=self.device).view(-1, 1, 1)
        if self._counted is None or len(steps) > len(self._offsets):
            self._offsets, self._counted = steps[..., 0] * self.num_envs, steps < 0
        self._counted.copy_(steps < self.n_step)

    def _use_stack(self, stack: FrameStack | None) -> None:
        self._stack, self._history = stack, stack.size - 1 if stack else 0
        self._stacked = [name for name in self._observations if stack and name.startswith(stack.field)]
        # The newest row starts no transition, and the oldest `_history` rows only supply earlier frames.
        self.length = math.ceil(self._capacity / self.num_envs) + 1 + self._history
        self.size = self.length * self.num_envs

    def _note_fields(self, extras: list[str]) -> None:
        """Maps the batch's names to the ring's, for all fields but frame stacks, which are rebuilt."""
        self._extras = extras
        self._whole = {name: name for name in self._observations if name not in self._stacked}
        self._whole |= {name: name for name in self._states}
        self._whole |= {name: f"extra.{name}" for name in extras}

    def _allocate(self, name: str, like: Tensor) -> None:
        self.fields[name] = large_zeros((self.size, *like.shape[1:]), like.dtype, self.device)
        if self.device.type == "cpu":
            self._arrays[name] = self.fields[name].numpy()

    def prepare(self, rows: Tensors) -> bool:
        """The part of adding a round that cannot be compiled. Returns whether the fields are unchanged."""
        if rows.keys() == self._given:
            return True
        self._given = set(rows)
        if self._stack and not self._head:
            earlier = {name: earlier_frames(rows[name]) for name in self._stacked}
            self._write(self._slots(self._history), earlier)
            self._head += self._history
        self._note_fields([name for name in extra_fields(rows) if name not in self._needs.unstored])
        return False

    def add(self, rows: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """Store a round, whose row 0 repeats the newest row and gives it its action.

        Returns the slots written, and whether each held and now holds the start of a transition.
        """
        kept = {name: rows[name] for name in (*self._observations, *self._states, "actions")}
        if self._stack or self._is_team or self._needs.window:
            kept["first"] = rows["first"]
        kept |= {f"extra.{name}": rows[name] for name in self._extras}
        if FINAL in rows:
            kept |= {name: field for name, field in rows.items() if name.partition(".")[0] == FINAL}
        if self._stack:
            kept |= {name: newest_frames(rows[name]) for name in self._stacked}
        # What a transition earns is stored with its start; the newest row has none yet.
        for name, values in (("rewards", rows["rewards"][1:]), ("continues", ~rows["terminated"][1:])):
            kept[name] = torch.cat([values, torch.zeros_like(values[:1])])
        # The rows just past the newest are the oldest, whose earlier frames are now overwritten.
        valid = valid_or_timed_out(rows)
        valid = torch.cat([valid, valid.new_zeros(1 + self._history, *valid.shape[1:])])
        slots = self._slots(len(valid))
        was_valid = self.fields["valid"][slots].any(-1)
        self._write(slots, kept | {"valid": valid})
        self._head.add_(len(rows["first"]) - 1)
        return slots, was_valid, valid.flatten(0, 1).any(-1).to(self.device)

    def _slots(self, rows: int) -> Tensor:
        """The slots of this many rows, starting at the newest row."""
        return (
            torch.arange(rows * self.num_envs, device=self.device).addcmul_(self._head, self._stride)
            % self.size
        )

    def _write(self, slots: Tensor, rows: Tensors) -> None:
        for name, values in rows.items():
            values = values.flatten(0, 1).to(self.device)
            if name not in self.fields:
                self._allocate(name, values)
            field = self.fields[name]  # A resumed run's field may be float32 while new rows are float64.
            field.index_copy_(
                0, slots[: len(values)], values if values.dtype == field.dtype else values.to(field)
            )

    def gather(self, slots: Tensor, weights: Tensor | None = None) -> Any:
        """The `Transitions` or `Windows` that start at these slots, on the learner's device."""
        weights, needs = self._ones if weights is None else weights, self._needs
        batch: Any
        if needs.window:
            batch = self.windows(slots, weights)
        elif self._is_team:  # Each agent's return stops at its own last step.
            batch = transitions(self.windows(slots, weights), self.n_step, self.gamma)
        else:
            batch = self._transitions(slots, weights)
        return batch if self.device == self._learner else mapped(lambda part: part.to(self._learner), batch)

    @property
    def rows_held(self) -> tuple[Tensor, Tensor]:
        """The numbers of the oldest and the newest row, counted over the whole run."""
        return (self._head - (self.length - 1)).clamp_min(0) + self._history, self._head

    def rows_of(self, slots: Tensor) -> Tensor:
        """The row number of each slot, counted over the whole run."""
        return self._head - (self._head - slots // self._stride) % self.length

    def windows(self, slots: Tensor, weights: Tensor) -> Windows:
        drawn = self.rows_of(slots)
        wanted = drawn + self._times
        rows = wanted.clamp(*self.rows_held)
        stored, slots = (rows == wanted).unsqueeze(-1), slots.addcmul(rows - drawn, self._stride)
        fields = self._observed(slots)
        fields |= {name: fields[source].unsqueeze(2) for name, source in self._derived.items()}
        if FINAL in self.fields:
            finals = [name for name in self.fields if name.partition(".")[0] == FINAL]
            fields |= dict(zip(finals, self.read(slots, *finals), strict=True))
        *steps, valid, first = self.read(slots, "actions", "rewards", "continues", "valid", "first")
        first[1:] |= (stored > valid)[:-1]  # Memory also starts anew after a stored row with no step.
        return Windows._make((fields, *steps, valid & stored, first, stored, weights))

    def _transitions(self, slots: Tensor, weights: Tensor) -> Transitions:
        if len(self._offsets) == 1:
            rewards, continues = self.read(slots, "rewards", "continues")
            discounts, ends = torch.where(continues, self._gamma, self._zero), slots + self._stride
        else:
            window = self.read(slots + self._offsets, "rewards", "valid", "continues")
            if self._counted is not None:
                window[1] &= self._counted
            if FINAL in self.fields:  # The steps after a same-step time-out belong to the next episode.
                window[1][1:] &= ~self.read(slots + self._offsets[1:], FINAL)[0]
            rewards, discounts, lengths = n_step_returns(window[0], window[1], window[2], self.gamma)
            ends = slots.addcmul(lengths[:, 0], self._stride)
        (actions,) = self.read(slots, "actions")
        batch = Transitions(self._observed(slots), actions, rewards, discounts, self._observed(ends), weights)
        if FINAL in self.fields:
            self._use_finals(batch.next_observations, ends)
        return batch

    def _use_finals(self, observations: Tensors, slots: Tensor) -> None:
        known, *finals = self.read(slots, FINAL, *(f"{FINAL}.{name}" for name in self._observations))
        for name, final in zip(self._observations, finals, strict=True):
            observations[name] = final.where(
                known.view(*known.shape, *[1] * (final.ndim - 2)), observations[name]
            )
        for name in (name for name in self._extras if f"{FINAL}.{name}" in self.fields):
            (observations[name],) = self.read(slots, f"{FINAL}.{name}")

    def _observed(self, slots: Tensor) -> Tensors:
        fields = dict(zip(self._whole, self.read(slots, *self._whole.values()), strict=True))
        if self._stack:
            slots = slots.unsqueeze(-1)
            (firsts,) = self.read(
                slots - torch.arange(self._history, device=self.device) * self._stride, "first"
            )
            ages, shown = frame_ages(self._stack, firsts[..., 0])
            for name, frames in zip(
                self._stacked, self.read(slots - ages * self._stride, *self._stacked), strict=True
            ):
                if self._stack.zero_padded:
                    frames = frames * shown.view(*shown.shape, *[1] * (frames.ndim - shown.ndim))
                fields[name] = frames.transpose(shown.ndim - 1, shown.ndim)
        return fields

    def read(self, slots: Tensor, *names: str) -> list[Tensor]:
        """Slots past the end wrap around."""
        if slots.is_cpu and not tracing.get():
            return self._read_in_numpy(slots.numpy(), names)
        slots = slots % self.size
        return [self.fields[name][slots] for name in names]

    def _read_in_numpy(self, places: np.ndarray, names: tuple[str, ...]) -> list[Tensor]:
        """NumPy gathers in half of torch's time."""
        return [torch.from_numpy(self._arrays[name].take(places, 0, mode="wrap")) for name in names]

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled part, not copies."""
        head = int(self._head)
        filled = min(head + 1, self.length) * self.num_envs
        fields = {name: values[:filled] for name, values in self.fields.items()}
        return {"head": head, "fields": fields, "look_ahead": len(self._offsets)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head.fill_(state["head"])
        if state.get("look_ahead", 1) > len(self._offsets):  # Its length decides how the returns round.
            self._look_ahead(state["look_ahead"])
        if self._stack and self._head and "first" not in state["fields"]:
            self._use_stack(None)  # This checkpoint holds whole stacks, so keep storing whole stacks.
            self._allocate("valid", self.fields["valid"])
        for name, values in state["fields"].items():
            if name not in self.fields:
                self._allocate(name, values)
            self.fields[name][: len(values)] = values
        self._note_fields([name.removeprefix("extra.") for name in self.fields if name.startswith("extra.")])
