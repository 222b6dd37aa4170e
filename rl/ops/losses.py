"""Losses for each sample, and the weighted statistics that reduce them.

With several ranks the statistics cover all their samples, so that the mean of the ranks' gradients is the
gradient of the joined batch.
"""

import torch
from torch import Tensor

from rl.system.distributed import all_reduce_mean, all_reduce_sum


def mask_weights(weights: Tensor) -> Tensor:
    """Weights that sum to 1, so that `x @ weights` is a weighted mean. All 0 if the weights are."""
    return weights / all_reduce_mean(weights.sum()).clamp_min(1e-8)


def standardized(values: Tensor, valid: Tensor) -> Tensor:
    """Shifted and scaled by the mean and sample deviation of the entries where `valid` is 1."""
    count = all_reduce_sum(valid.sum()).clamp_min_(1)
    centred = values - all_reduce_sum(values.dot(valid)) / count
    deviation = all_reduce_sum(centred.square().dot(valid)).div_(count.sub_(1).clamp_min_(1)).sqrt_()
    return centred.div_(deviation.add_(1e-8))


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """PPO's objective min(r A, clip(r, 1 - clip_range, 1 + clip_range) A), to be maximised."""
    # This equals min(r A, A + |A| clip_range), whose backward pass is a third as long.
    ceilings = torch.addcmul(advantages, advantages.abs(), clip_range)
    gains = ratios * advantages
    return gains.where(gains <= ceilings, ceilings)


def huber(errors: Tensor) -> Tensor:
    return torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")


def explained_variance(values: Tensor, returns: Tensor, valid: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    errors, weights = returns - values, valid / valid.sum().clamp_min(1e-8)
    residual = (errors - errors @ weights).square() @ weights
    return 1 - residual / ((returns - returns @ weights).square() @ weights).clamp_min(1e-8)
