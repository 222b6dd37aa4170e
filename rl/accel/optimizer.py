"""Gradient, clipping and the optimiser's step, on one flat vector.

`torch.optim` spends most of a small network's update in Python, and importing it costs over a second.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rl.core import checks
from rl.ops.schedules import Schedule

_BETA1, _BETA2, _RMSPROP_DECAY = 0.9, 0.999, 0.99


class Optimizer(nn.Module):
    """Adam or RMSprop, as `torch.optim` defines them. The parameters become views of one vector."""

    steps: Tensor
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
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))
        self.register_buffer("means", torch.zeros_like(self._flat))
        self.register_buffer("squares", torch.zeros_like(self._flat))

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step. Returns the gradient's norm before clipping."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])
        norm: Tensor = torch.linalg.vector_norm(gradient)
        if self._max_norm is not None:
            gradient.mul_((self._max_norm / (norm + 1e-6)).clamp_max(1.0))
        squares, rate = self.squares, self.learning_rate.value
        if self._kind == "rmsprop":
            squares.lerp_(gradient.square(), 1 - _RMSPROP_DECAY)
            self._flat.sub_(gradient.div_(squares.sqrt().add_(self._epsilon)).mul_(rate))
            return norm
        steps = self.steps.add_(1)
        means = self.means.lerp_(gradient, 1 - _BETA1)
        squares.lerp_(gradient.square_(), 1 - _BETA2)
        spread = (squares / (1 - _BETA2**steps)).sqrt_().add_(self._epsilon)
        self._flat.addcdiv_(means * (rate / (1 - _BETA1**steps)), spread, value=-1)
        return norm
