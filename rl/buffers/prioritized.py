"""Prioritized experience replay (Schaul et al., 2016), the proportional kind."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl.buffers.ring import Ring
from rl.buffers.sum_trees import SumTrees
from rl.compile.accelerator import Accelerator, as_block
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
        self.device, self._learner = ring.device, device
        self.trees = SumTrees(spec.num_envs, ring.length, ring.device)
        self._generator = torch.Generator(ring.device).manual_seed(seed)
        self._highest = torch.ones((), dtype=torch.float64, device=ring.device)
        self._beta = torch.full((), self._betas[0], dtype=torch.float64, device=ring.device)
        self._has_diverged = torch.zeros((), dtype=torch.bool, device=ring.device)
        self._accelerated: Callable[[Tensors], None] = self._store

    def add(self, rows: Tensors, progress: Progress) -> None:
        self.begin_round(progress)
        self.rollout = rows
        self.steps_added += progress.new_steps
        (self._accelerated if self.ring.prepare(rows) else self._store)(rows)

    def begin_round(self, progress: Progress) -> None:
        """A dataset's buffer needs this too, though it gets no rows."""
        if self.device.type == "cpu":  # Reading would stall a GPU, where the next checkpoint does it.
            self._refuse_divergence()
        self._beta.fill_(ramp(*self._betas, progress.after))

    def _store(self, rows: Tensors) -> None:
        slots, _, is_valid = self.ring.add(rows)
        self._assign(slots, is_valid * self._highest)

    def _assign(self, slots: Tensor, priorities: Tensor) -> None:
        self.trees.assign(slots, priorities)

    def _find(self, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        return self.trees.find(uniforms)

    def _refuse_divergence(self) -> None:
        if self._has_diverged.item():
            raise TrainingError(
                "A TD error is not finite, so training has diverged. Try a lower agent.learning_rate."
            )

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
        slots, priorities = self._find(uniforms)
        # (N * P)^-beta over its largest value in the batch; N and the total cancel.
        weights = ((priorities.min() / priorities) ** self._beta).float().unsqueeze(-1)
        return self.ring.gather(slots, weights), slots

    def update_priorities(self, slots: Tensor, td_errors: Tensor | None) -> None:
        """`td_errors` is [batch, agent]. Call this before the next `add`, while the slots hold."""
        if td_errors is None or td_errors.shape[:1] != slots.shape:
            found = "none" if td_errors is None else f"shape {list(td_errors.shape)}"
            raise ConfigError(
                f"buffer=per needs a TD error for each of the batch's {len(slots)} transitions, and got "
                f'{found}. Return them among the loss\'s metrics, as "td_errors", or use buffer=uniform.'
            )
        self._prioritize(slots, td_errors.detach().reshape(len(slots), -1).to(self.device))

    def _prioritize(self, slots: Tensor, td_errors: Tensor) -> None:
        errors = td_errors.abs().amax(-1).double()
        is_finite = errors < math.inf
        self._has_diverged.logical_or_(~is_finite.all())
        priorities = (errors.where(is_finite, 0.0) + self._epsilon) ** self._alpha
        self._highest.clamp_min_(priorities.max())
        self._assign(slots, priorities)

    def accelerate(self, wrap: Accelerate) -> None:
        """The trees are hundreds of tiny operations, so they gain most from compiling."""
        self._accelerated = as_block(wrap, self._store)
        vars(self).update(_draw=as_block(wrap, self._draw), _prioritize=as_block(wrap, self._prioritize))
        if self.device != self._learner and getattr(wrap, "capture", False):
            on_host = Accelerator(compiles=True)  # No CUDA graph can hold them. C++ gives them the same bits.
            vars(self).update(_find=as_block(on_host, self._find), _assign=as_block(on_host, self._assign))

    def state_dict(self) -> dict[str, Any]:
        self._refuse_divergence()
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
