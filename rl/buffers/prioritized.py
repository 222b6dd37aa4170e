"""Prioritized experience replay (Schaul et al., 2016), the proportional kind."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.buffers.ring import Ring
from rl.buffers.sum_trees import SumTrees
from rl.compile.accelerator import as_block
from rl.core.agent import Accelerate, Needs, Progress
from rl.core.checks import Count, Positive, Share, checked
from rl.core.errors import ConfigError, TrainingError
from rl.core.rows import Tensors
from rl.core.spec import EnvSpec
from rl.ops.schedules import ramp
from rl.state.random_streams import restore_generator


class PrioritizedBuffer:
    """Samples in proportion to (|TD error| + epsilon)^alpha, over all sub-envs together."""

    @checked
    def __init__(
        self,
        spec: EnvSpec,
        needs: Needs,
        device: torch.device,
        seed: int,
        capacity: Count | None = None,
        storage: str = "auto",
        alpha: Share = 0.6,
        beta: Share = 0.4,
        final_beta: Share = 1.0,
        epsilon: Positive = 1e-6,
    ) -> None:
        if needs.on_policy:
            raise ConfigError(
                "buffer=per cannot serve an on-policy agent, which learns from all of its newest "
                "rollout and has nothing to prioritize. Use buffer=uniform, or an agent such as sac or dqn."
            )
        self._alpha = alpha
        self._betas = beta, final_beta
        self._epsilon = epsilon
        self._batch_size = needs.batch_size
        self.rollout: Tensors = {}
        self.steps_added = 0
        self.ring = ring = Ring(spec, needs, device, capacity, storage)
        self.device = ring.device
        self.trees = SumTrees(spec.num_envs, ring.length, ring.device)
        self._generator = torch.Generator(ring.device).manual_seed(seed)
        self._highest = torch.ones((), dtype=torch.float64, device=ring.device)
        self._beta = torch.full((), self._betas[0], dtype=torch.float64, device=ring.device)
        self._accelerated: Callable[[Tensors], tuple[Tensor, Tensor]] = self._store

    def add(self, rows: Tensors, progress: Progress) -> None:
        self.rollout = rows
        self.steps_added += progress.new_steps
        self._beta.fill_(ramp(*self._betas, progress.after))
        self.trees.assign(*(self._accelerated if self.ring.prepare(rows) else self._store)(rows))

    def _store(self, rows: Tensors) -> tuple[Tensor, Tensor]:
        """Returns the slots, and their priorities."""
        slots, _, is_valid = self.ring.add(rows)
        return slots, is_valid * self._highest

    def set_gamma(self, gamma: float) -> None:
        self.ring.set_gamma(gamma)

    def set_n_step(self, n_step: int) -> None:
        self.ring.set_n_step(n_step)

    def sample(self) -> tuple[Any, Tensor]:
        uniforms = torch.rand(
            self._batch_size, dtype=torch.float64, generator=self._generator, device=self.device
        )
        return self._draw(uniforms)

    def _draw(self, uniforms: Tensor) -> tuple[Any, Tensor]:
        slots, priorities = self.trees.find(uniforms)
        # (N * P)^-beta over its largest value in the batch; N and the total cancel.
        if priorities.is_cpu:  # For a few hundred numbers, NumPy takes a third of torch's time.
            values = priorities.numpy()[:, None]
            weights = torch.from_numpy(((values.min() / values) ** self._beta.item()).astype(np.float32))
        else:
            weights = ((priorities.min() / priorities) ** self._beta).float().unsqueeze(-1)
        return self.ring.gather(slots, weights), slots

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None:
        """`td_errors` is [batch, agent]. Call this before the next `add`, while the slots hold."""
        if td_errors is None or td_errors.shape[:1] != slots.shape:
            found = "none" if td_errors is None else f"shape {list(td_errors.shape)}"
            raise ConfigError(
                f"buffer=per needs a TD error for each of the batch's {len(slots)} transitions, and got "
                f'{found}. Return them among the loss\'s metrics, as "td_errors".'
            )
        if td_errors.ndim != 2:
            td_errors = td_errors.reshape(len(slots), -1)
        if self.device.type != "cpu":
            self._prioritize_on_device(slots, td_errors)
            return
        errors = np.abs(td_errors.numpy(force=True), dtype=np.float64).max(-1)
        if not math.isfinite(largest := errors.max()):
            raise TrainingError(
                "A TD error is not finite, so training has diverged. Try a lower agent.learning_rate."
            )
        if (highest := (largest + self._epsilon) ** self._alpha) > self._highest.item():
            self._highest.fill_(highest)
        self.trees.assign(slots, torch.from_numpy((errors + self._epsilon) ** self._alpha))

    def _prioritize_on_device(self, slots: Tensor, td_errors: Tensor) -> None:
        # Checking for NaN would stall the device. A NaN error also makes the loss NaN, which stops the run.
        errors = td_errors.abs().amax(-1).double().nan_to_num(0.0, 0.0)
        priorities = (errors + self._epsilon) ** self._alpha
        self._highest.clamp_min_(priorities.max())
        self.trees.assign(slots, priorities)

    def accelerate(self, wrap: Accelerate) -> None:
        """On a GPU the trees are hundreds of tiny kernels, so a CUDA graph gains most there."""
        self._accelerated = as_block(wrap, self._store)
        if self.device.type == "cuda":
            self.trees.assign = wrap(self.trees.assign)  # type: ignore[method-assign]
            self._draw = wrap(self._draw)  # type: ignore[method-assign]
            self._prioritize_on_device = wrap(self._prioritize_on_device)  # type: ignore[method-assign]

    def state_dict(self) -> dict[str, Any]:
        ring = self.ring.state_dict()
        return {
            "steps_added": self.steps_added,
            "ring": ring,
            "priorities": self.trees.leaves()[:, : len(ring["fields"]["valid"]) // self.ring.num_envs],
            "highest": self._highest,
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_added = state["steps_added"]
        self.ring.load_state_dict(state["ring"])
        # Rebuilt, since loading may resize the ring.
        self.trees = SumTrees(self.ring.num_envs, self.ring.length, self.device)
        self.trees.load_leaves(state["priorities"])
        self._highest.copy_(state["highest"])
        restore_generator(self._generator, state["generator"])


class LossAdjustedBuffer(PrioritizedBuffer):
    """LAP (Fujimoto et al., 2020): TD errors under 1 count as 1. The agent's loss is then a Huber loss."""

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None:
        super().update_priorities(slots, None if td_errors is None else td_errors.abs().clamp_min(1))
