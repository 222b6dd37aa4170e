"""Gradient, clipping and the optimiser's step, on one flat vector.

`torch.optim` spends most of a small network's update in Python, and importing it costs over a second.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl.core import checks
from rl.ops.schedules import Schedule
from rl.system import distributed

_ADAM_DECAYS, _RMSPROP_DECAY = (0.9, 0.999), 0.99


class Optimizer(nn.Module):
    """Adam or RMSprop, as `torch.optim` defines them. The parameters become views of one vector."""

    counts: Tensor
    means: Tensor
    squares: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float,
        schedule: str = "constant",
        max_grad_norm: float | None = None,
        kind: str = "adam",
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__()
        self.learning_rate = Schedule("learning_rate", learning_rate, schedule)
        self._max_norm = checks.optional_positive("max_grad_norm", max_grad_norm)
        self._kind = checks.one_of("optimizer", kind, ("adam", "rmsprop"))
        self._epsilon = epsilon
        self._trained = list(parameters)
        self._flat = torch.cat([parameter.detach().flatten() for parameter in self._trained])
        pieces = self._flat.split([parameter.numel() for parameter in self._trained])
        for parameter, piece in zip(self._trained, pieces, strict=True):
            parameter.data = piece.view_as(parameter)
        self._decays = torch.tensor(_ADAM_DECAYS)
        self.register_buffer("counts", torch.zeros(2))
        self.register_buffer("means", torch.zeros_like(self._flat))
        self.register_buffer("squares", torch.zeros_like(self._flat))

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step, on the mean gradient of all ranks. Returns its norm before clipping."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = distributed.all_reduce_mean(torch.cat([part.flatten() for part in gradients]))
        norm: Tensor = torch.linalg.vector_norm(gradient)
        if self._max_norm is not None:
            gradient.div_(norm.div(self._max_norm).clamp_min_(1.0))
        if self._kind == "rmsprop":
            direction, squares = gradient, self.squares.lerp_(gradient.square(), 1 - _RMSPROP_DECAY)
        else:
            # Adam's bias-corrected moments are weighted means, which can be kept as such: the newest
            # gradient's share is one over the decayed count of gradients.
            first, second = self.counts.mul_(self._decays).add_(1).reciprocal().unbind()
            direction = self.means.lerp_(gradient, first)
            squares = self.squares.lerp_(gradient.square_(), second)
        spread = squares.sqrt().add_(self._epsilon)
        self._flat.addcmul_(torch.div(direction, spread), self.learning_rate.value, value=-1)
        return norm
