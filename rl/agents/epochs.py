"""Several passes in minibatches over a round's batch, as PPO and PQN make them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rl.accel.optimizer import Optimizer
from rl.compile.accelerator import Scan, as_scan
from rl.core.agent import Accelerate, Agent
from rl.core.rows import Tensors, detached, mean_metrics, mean_of_stacks
from rl.system import distributed


class EpochAgent(Agent):
    """A subclass sets these attributes and writes `loss`. Its `learn` hands a batch to `learn_epochs`."""

    optimizer: Optimizer
    epochs: int
    minibatches: int
    target_kl: float | None = None  # If set, a minibatch's `kl` metric well past it ends the round's updates.

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """A minibatch's loss and its metrics."""
        raise NotImplementedError

    def learn_epochs(self, batch: Tensors) -> tuple[Tensors, int]:
        """Every sample, or sequence, once an epoch, in minibatches whose sizes differ by at most one.

        The batch has `valid`. Returns the mean metrics and the number of updates.
        """
        size, device = len(batch["valid"]), batch["valid"].device
        orders: Iterable[Tensor] = (torch.randperm(size, device=device) for _ in range(self.epochs))
        if self.target_kl is None:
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
        """One minibatch. `compile` puts a scan over all of them in its place."""
        return carry, self.update({name: field.index_select(0, places[0]) for name, field in batch.items()})

    def accelerate(self, wrap: Accelerate) -> None:
        super().accelerate(wrap)
        vars(self)["_scan_step"] = as_scan(wrap, self._scan_step) or self._scan_step

    def update(self, batch: Tensors) -> Tensors:
        loss, metrics = self.loss(dict(batch))
        return detached({**metrics, "grad_norm": self.optimizer.minimize(loss)})
