"""Running statistics for observations and rewards. They change only between rounds."""

import torch
from torch import Tensor, nn

from rl.core.rows import Tensors, valid_or_timed_out, valid_transitions
from rl.ops.returns import running_returns
from rl.system.distributed import all_reduce_amax, all_reduce_sum

CLIP = 10.0


class Moments(nn.Module):
    """The mean and variance of everything that any rank has seen so far, in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def add(self, values: Tensor, valid: Tensor) -> None:
        """`values` is [sample, *shape]. Samples where `valid` is false may hold anything."""
        valid = valid.view(-1, *[1] * self.mean.ndim)
        count = all_reduce_sum(valid.sum())
        values = values.double().where(valid, 0.0)
        mean = all_reduce_sum(values.sum(0)) / count.clamp_min(1)
        variance = all_reduce_sum((values - mean).where(valid, 0.0).square().sum(0)) / count.clamp_min(1)
        self.count.add_(count)
        share, shift = count / self.count.clamp_min(1), mean - self.mean
        self.variance.lerp_(variance, share).add_(shift.square() * share * (1 - share))
        self.mean.add_(shift * share)

    def scale(self) -> Tensor:
        return (self.variance + 1e-8).rsqrt().float()


class Range(nn.Module):
    """The minimum and maximum of all values added on this rank."""

    ends: Tensor

    def __init__(self, least: float = torch.inf, most: float = -torch.inf) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([least, most]))

    def add(self, values: Tensor) -> Tensor:
        """Widens the range to cover `values`, and returns `values`."""
        self.ends.copy_(torch.stack([self.ends[0].minimum(values.min()), self.ends[1].maximum(values.max())]))
        return values


class RewardNormalizer(nn.Module):
    """Divides rewards by the deviation of their discounted running sum."""

    returns: Tensor
    fresh_on_warm_start = ("returns",)

    def __init__(self, shape: tuple[int, ...], gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self.moments = Moments(())
        self.register_buffer("returns", torch.zeros(shape))

    def forward(self, rows: Tensors) -> Tensor:
        """The rewards of the rows' transitions, scaled by statistics that include them."""
        valid = valid_transitions(rows)
        rewards = rows["rewards"][1:].where(valid, 0.0)
        returns = running_returns(rewards, rows["first"][:-1], self.returns, self._gamma)
        self.returns.copy_(returns[-1])
        self.moments.add(returns.flatten(), valid.flatten())
        # One sample has no spread, and equal samples none either: leave those rewards alone.
        scale = self.moments.scale().where(self.moments.variance > 0, 1.0)
        return (rewards * scale).clamp(-CLIP, CLIP)


class ReturnScale(nn.Module):
    """The `divisor` of rewards that gives their discounted running sums a deviation of 1.

    It is larger if a sum would otherwise have passed `most`. Like a value, a sum goes on after a time-out.
    """

    returns: Tensor
    peak: Tensor
    divisor: Tensor
    fresh_on_warm_start = ("returns",)

    def __init__(self, shape: tuple[int, ...], gamma: float, most: float) -> None:
        super().__init__()
        self.gamma, self._most = gamma, most
        self.moments = Moments(())
        self.register_buffer("returns", torch.zeros(shape))
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("divisor", torch.ones(()))

    @property
    def is_blank(self) -> bool:
        return not self.moments.count

    def observe(self, rows: Tensors) -> None:
        valid = valid_or_timed_out(rows)
        latest = self.returns[: valid.shape[1]]  # A dataset's rows have one sub-env.
        rewards, gammas = rows["rewards"][1:].where(valid, 0.0), torch.where(valid, self.gamma, 1.0)
        returns = running_returns(rewards, rows["terminated"][:-1], latest, gammas)
        latest.copy_(returns[-1])
        self.moments.add(returns.flatten(), valid.flatten())
        self.peak.clamp_(min=all_reduce_amax(returns.abs().amax()))
        divisor = self.moments.variance.sqrt().float().maximum(self.peak / self._most)
        self.divisor.copy_(divisor.where(self.peak > 0, 1.0))
