"""Layers that agents ask their networks for. Each takes [batch, size], or [copies, batch, size]."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl.compile.tracing import SCHEDULED

_EPSILON = 1e-5


def _shape(size: int, copies: int | None) -> tuple[int, ...]:
    return (copies, 1, size) if copies else (size,)


def initialize(layer: nn.Module, function: Callable[[Any], object]) -> None:
    """Calls `function(layer)` now, and at the end of each later `layer.reset_parameters()`.

    A loop over `modules()` reaches a layer after its network, and would give it torch's initialisation.
    """
    with torch.no_grad():
        function(layer)
    vars(layer)["reset_parameters"] = partial(_reset, layer, function)


@torch.no_grad()
def _reset(layer: Any, function: Callable[[Any], object]) -> None:
    type(layer).reset_parameters(layer)
    function(layer)


def orthogonal(layer: Any, gain: float) -> None:
    """Orthogonal weights and zero biases."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def reset_layers(net: nn.Module) -> None:
    """Calls `reset_parameters` on all modules inside `net`."""
    for module in net.modules():
        if module is not net and callable(reset := getattr(module, "reset_parameters", None)):
            reset()


class LayerNorm(nn.Module):
    def __init__(self, size: int, copies: int | None = None) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(_shape(size, copies)))
        self.bias = nn.Parameter(torch.zeros(_shape(size, copies)))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gain)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addcmul(self.bias, nn.functional.layer_norm(inputs, inputs.shape[-1:]), self.gain)


class BatchNorm(LayerNorm):
    """Batch normalisation (Ioffe and Szegedy, 2015), for each of the `copies` alone.

    The running statistics are plain means at first. Moving from 0 and 1, they would long misread an offset.
    """

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor
    has_modes = True

    def __init__(self, size: int, copies: int | None = None, momentum: float = 0.01) -> None:
        super().__init__(size, copies)
        self.momentum = momentum
        self.register_buffer("running_mean", torch.zeros_like(self.gain))
        self.register_buffer("running_var", torch.ones_like(self.gain))
        self.register_buffer("batches", torch.tensor(0))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self.batches.zero_()

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            scale = self.gain * (self.running_var + _EPSILON).rsqrt()
            return (inputs - self.running_mean) * scale + self.bias
        outputs, mean, variance = _OverBatch.apply(inputs, self.gain, self.bias)
        count, share = inputs.shape[-2], self.batches.add_(1).float().reciprocal().clamp_min(self.momentum)
        self.running_mean.lerp_(mean, share)
        self.running_var.lerp_(variance * (count / max(count - 1, 1)), share)
        return outputs


class _OverBatch(torch.autograd.Function):
    """Its gradient is written out, which takes fewer passes over the batch than autograd's."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = inputs.mean(-2).view_as(gain)
        variance = (inputs - mean).square().mean(-2).view_as(gain)
        scale = (variance + _EPSILON).rsqrt()
        ctx.save_for_backward(inputs, mean, scale, gain)
        ctx.mark_non_differentiable(mean, variance)
        return (inputs - mean) * (gain * scale) + bias, mean, variance

    @staticmethod
    def backward(ctx: Any, slopes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (inputs, mean, scale, gain), count = ctx.saved_tensors, slopes.shape[-2]
        of_bias = slopes.sum(-2).view_as(gain)
        of_gain = (slopes * (inputs - mean)).sum(-2).view_as(gain) * scale
        factors = of_bias / count, of_gain * scale / count, gain * scale
        return (slopes - factors[0] - (inputs - mean) * factors[1]) * factors[2], of_gain, of_bias


class BatchRenorm(BatchNorm):
    """Batch renormalisation (Ioffe, 2017). For its first `warm_up` batches it is batch normalisation."""

    def __init__(
        self,
        size: int,
        copies: int | None = None,
        momentum: float = 0.01,
        epsilon: float = 1e-3,
        warm_up: int = 100_000,
    ) -> None:
        super().__init__(size, copies, momentum)
        self.epsilon, self.warm_up = epsilon, warm_up

    def forward(self, inputs: Tensor) -> Tensor:
        deviation = (self.running_var + self.epsilon).sqrt()
        if not self.training:
            return torch.addcmul(self.bias, inputs - self.running_mean, self.gain / deviation)
        mean = inputs.mean(-2, keepdim=True)
        centred = inputs - mean
        variance = (centred * centred).sum(-2, keepdim=True) / max(inputs.shape[-2] - 1, 1)
        scale = (variance + self.epsilon).rsqrt()
        with torch.no_grad():
            corrects = self.batches > self.warm_up
            ratio = (scale * deviation).reciprocal().clamp(1 / 3, 3).where(corrects, 1.0)
            shift = ((mean - self.running_mean) / deviation).clamp(-5, 5) * corrects
            self.running_mean.lerp_(mean.view_as(self.running_mean), self.momentum)
            self.running_var.lerp_(variance.view_as(self.running_var), self.momentum)
            self.batches.add_(1)
        return torch.addcmul(self.bias + shift * self.gain, centred, scale * ratio * self.gain)


class WeightNoise(nn.Module):
    """Adds to a linear layer's outputs what factorised noise on its weights would (Fortunato et al., 2018).

    In training mode each pass draws its own noise. Evaluation mode has noise only in `given_noise`.
    """

    has_modes = True

    def __init__(self, inputs: int, outputs: int, scale: float, copies: int | None = None) -> None:
        super().__init__()
        self.size, self._sizes = inputs + outputs, [inputs, outputs]
        shape = (copies, inputs, outputs) if copies else (inputs, outputs)
        self._start = scale / inputs**0.5
        self.weight = nn.Parameter(torch.full(shape, self._start))
        self.bias = nn.Parameter(torch.full(_shape(outputs, copies), self._start))
        self.given: Tensor | None = None

    def reset_parameters(self) -> None:
        for parameter in (self.weight, self.bias):
            nn.init.constant_(parameter, self._start)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        if self.given is None and not self.training:
            return outputs
        noise = torch.randn(self.size, device=inputs.device) if self.given is None else self.given
        entering, leaving = (noise.sign() * noise.abs().sqrt()).split(self._sizes, -1)
        return torch.addcmul(outputs, (inputs * entering) @ self.weight + self.bias, leaving)


class NoisyLinear(nn.Linear):
    """A linear layer with `WeightNoise`, for users' networks."""

    def __init__(self, inputs: int, outputs: int, scale: float = 0.5) -> None:
        super().__init__(inputs, outputs)
        self.noise = WeightNoise(inputs, outputs, scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.noise.forward(inputs, super().forward(inputs))


def batch_norms(net: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics of their batches."""
    return [module for module in net.modules() if getattr(module, "running_mean", None) is not None]


def noisy_layers(net: nn.Module) -> list[WeightNoise]:
    return [module for module in net.modules() if isinstance(module, WeightNoise)]


@contextlib.contextmanager
def given_noise(layers: list[WeightNoise], noise: Tensor) -> Iterator[None]:
    """A context that sets each sample's noise. `noise` is Gaussian, [..., the sum of the layers' sizes]."""
    for layer, part in zip(
        layers, noise.flatten(0, -2).split([each.size for each in layers], -1), strict=False
    ):
        layer.given = part
    try:
        yield
    finally:
        for layer in layers:
            layer.given = None


def stochastic(net: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A context that turns on dropout and noisy layers, even in a target. Other layers keep their mode."""
    return _in_training_mode([m for m in net.modules() if isinstance(m, (nn.Dropout, WeightNoise))])


def batch_statistics(net: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A context in which `batch_norms` use the batch's own statistics, even in a target."""
    return _in_training_mode(batch_norms(net))


@contextlib.contextmanager
def _in_training_mode(layers: list[nn.Module]) -> Iterator[None]:
    resting = [module for module in layers if not module.training]
    for module in resting:
        vars(module)["training"] = True
    try:
        yield
    finally:
        for module in resting:
            vars(module)["training"] = False


class DropoutRate:
    """The rate of those dropout layers in `nets` that were built with it. It can be assigned."""

    def __init__(self, rate: float, *nets: nn.Module) -> None:
        every = (layer for net in nets for layer in net.modules())
        self.layers = [layer for layer in every if type(layer) is nn.Dropout and layer.p == rate]

    @property
    def rate(self) -> float:
        return self.layers[0].p

    @rate.setter
    def rate(self, rate: float) -> None:
        for layer in self.layers:
            vars(layer).setdefault("first_p", layer.p)
            layer.p, layer.__class__ = rate, _ChangingDropout


class _ChangingDropout(nn.Dropout):
    """Torch's dropout compiles only at a fixed rate, so at any other rate this draws its own mask."""

    first_p: float

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        if not hasattr(self, SCHEDULED) and self.p == self.first_p:
            return nn.functional.dropout(input, self.first_p)
        return input * (torch.rand_like(input) >= self.p) / (1 - self.p)
