"""Several passes in minibatches over a round's batch, as PPO and PQN make them."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.compile.accelerator import Scan, as_scan
from rl.core.agent import Accelerate, Agent
from rl.core.errors import ArgumentError, ConfigError
from rl.core.rows import Tensors, detached, mean_metrics, mean_of_stacks
from rl.core.spec import EnvSpec
from rl.ops.schedules import AdaptiveRate
from rl.system import distributed


def minibatch_count(spec: EnvSpec, rollout_steps: int, minibatch_size: int) -> int:
    """The number of minibatches in an epoch."""
    samples = rollout_steps * spec.num_envs * spec.num_agents
    if minibatch_size > samples:
        raise ArgumentError(
            f"minibatch_size is {minibatch_size}, but a rollout has only {samples} samples ({rollout_steps} "
            f"steps x {spec.num_envs} envs). Lower it, or raise agent.rollout_steps or vec.num_envs."
        )
    return math.ceil(samples / minibatch_size)


def minibatch_size_for(spec: EnvSpec, rollout_steps: int, count: int, least: int) -> int:
    """The size of the smallest of `count` minibatches, which must be at least `least`."""
    samples = rollout_steps * spec.num_envs * spec.num_agents
    if samples // count < least:
        raise ArgumentError(
            f"num_minibatches is {count}, but a rollout has only {samples} samples ({rollout_steps} steps x "
            f"{spec.num_envs} envs). Lower it, or raise agent.rollout_steps or vec.num_envs."
        )
    return samples // count


class EpochAgent(Agent):
    """A subclass sets these attributes and writes `loss`. Its `learn` hands a batch to `learn_epochs`."""

    optimizer: Optimizer
    epochs: int
    minibatches: int
    target_kl: float | None = None  # A minibatch whose `kl` metric exceeds 1.5 times this ends the round.
    desired_kl: float  # What an `AdaptiveRate` keeps the `kl` metric near.

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A minibatch's loss and its metrics."""
        raise NotImplementedError

    def update(self, batch: Tensors) -> Tensors:
        loss, metrics = self.loss(dict(batch))
        if isinstance(rate := getattr(self.optimizer, "learning_rate", None), AdaptiveRate):
            if "kl" not in metrics:
                raise ConfigError("An adaptive learning rate follows the metric `kl`. Return it from `loss`.")
            rate.follow(distributed.all_reduce_mean(metrics["kl"].detach()), self.desired_kl)
        return detached({**metrics, "grad_norm": self.optimizer.minimize(loss)})

    def learn_epochs(self, batch: Tensors) -> tuple[Tensors, int]:
        """Each epoch visits every sample or sequence once, in minibatches whose sizes differ by at most one.

        The batch must have the field `valid`. Returns the mean metrics and the number of updates.
        """
        size, device = len(batch["valid"]), batch["valid"].device
        orders: Iterable[Tensor] = (torch.randperm(size, device=device) for _ in range(self.epochs))
        if self.target_kl is None:  # Without early stopping, `compile` can run all minibatches in one call.
            orders = list(orders)
            if isinstance(scan := self._scan_step, Scan) and not size % self.minibatches:
                places = torch.cat(orders).view(self.epochs * self.minibatches, -1)
                if scanned := scan((), [places], batch):
                    return mean_of_stacks(scanned[1]), len(places)
        updates = []
        for minibatch in self._minibatches(batch, orders):
            updates.append(self.update(minibatch))
            if (
                self.target_kl is not None
                and distributed.all_reduce_mean(updates[-1]["kl"]).item() > 1.5 * self.target_kl
            ):
                break
        return mean_metrics(updates), len(updates)

    def _minibatches(self, batch: Tensors, orders: Iterable[Tensor]) -> Iterator[Tensors]:
        for order in orders:
            parts = [field.index_select(0, order).tensor_split(self.minibatches) for field in batch.values()]
            for fields in zip(*parts, strict=True):
                yield dict(zip(batch, fields, strict=True))

    def _scan_step(self, carry: tuple[()], places: list[Tensor], batch: Tensors) -> tuple[tuple[()], Tensors]:
        """The update on one minibatch. Under `compile`, a scan over all minibatches replaces this method."""
        return carry, self.update({name: field.index_select(0, places[0]) for name, field in batch.items()})

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        vars(self)["_scan_step"] = as_scan(wrap, self._scan_step) or self._scan_step
