"""Uniform replay; for an on-policy agent, just the newest rollout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.buffers.ring import Ring
from rl.compile.accelerator import as_block
from rl.core.agent import Accelerate, Needs, Progress
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.state.random_streams import restore_generator


class UniformBuffer:
    """Samples every stored transition with the same probability, and never a masked row.

    It keeps the transitions' slots in a queue, oldest first, so that a draw needs no retry.
    """

    def __init__(
        self,
        spec: EnvSpec,
        needs: Needs,
        device: torch.device,
        seed: int,
        capacity: int | None = None,
        storage: str = "auto",
    ) -> None:
        self.rollout: Tensors = {}
        self.steps_added = 0
        self._needs, self.device = needs, device
        if needs.on_policy:
            return
        self.ring = ring = Ring(spec, needs, device, capacity, storage)
        self.device = ring.device
        self._generator = torch.Generator(ring.device).manual_seed(seed)
        # The entry past the end takes the writes of masked rows.
        self._queue = torch.zeros(ring.size + 1, dtype=torch.int64, device=ring.device)
        self._oldest = torch.zeros((), dtype=torch.int64, device=ring.device)
        self._count = torch.zeros_like(self._oldest)
        self.storing: Callable[[Tensors], None] = self._store

    def add(self, rows: Tensors, progress: Progress) -> None:
        self.rollout = rows
        self.steps_added += progress.new_steps
        if not self._needs.on_policy:
            (self.storing if self.ring.prepare(rows) else self._store)(rows)

    def _store(self, rows: Tensors) -> None:
        slots, was_valid, is_valid = self.ring.add(rows)
        places = (self._oldest + self._count - 1 + is_valid.cumsum(0)) % self.ring.size
        self._queue.index_copy_(0, places.where(is_valid, self.ring.size), slots * is_valid)
        dropped = was_valid.sum()
        self._oldest.add_(dropped)
        self._count.add_(is_valid.sum() - dropped)

    def set_gamma(self, gamma: float) -> None:
        self.ring.set_gamma(gamma)

    def set_n_step(self, n_step: int) -> None:
        self.ring.set_n_step(n_step)

    def sample(self) -> tuple[Any, Tensor]:
        draws = torch.randint(2**62, (self._needs.batch_size,), generator=self._generator, device=self.device)
        return self._draw(draws)

    def _draw(self, draws: Tensor) -> tuple[Any, Tensor]:
        places = (draws % self._count + self._oldest) % self.ring.size
        slots = self._queue.index_select(0, places)
        return self.ring.gather(slots), slots

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None:
        """Uniform replay has none."""

    def accelerate(self, wrap: Accelerate) -> None:
        if not self._needs.on_policy:
            self.storing, self._draw = as_block(wrap, self._store), as_block(wrap, self._draw)  # type: ignore[method-assign]

    def state_dict(self) -> dict[str, Any]:
        if self._needs.on_policy:
            return {"steps_added": self.steps_added}
        ring = self.ring.state_dict()
        return {
            "steps_added": self.steps_added,
            "ring": ring,
            "queue": self._queue[: len(ring["fields"]["valid"])],
            "oldest": self._oldest,
            "count": self._count,
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_added = state["steps_added"]
        if not self._needs.on_policy:
            self.ring.load_state_dict(state["ring"])
            self._queue = self._queue[: self.ring.size + 1]  # Loading may shrink the ring.
            self._queue[: len(state["queue"])] = state["queue"]
            self._oldest.copy_(state["oldest"])
            self._count.copy_(state["count"])
            restore_generator(self._generator, state["generator"])
