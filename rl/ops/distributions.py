"""Action distributions as plain functions; `torch.distributions` objects cost more than the maths.

The last axis holds an action's parts. Log-probabilities and entropies are summed over it.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def gaussian_log_probs(means: Tensor, log_stds: Tensor, actions: Tensor) -> Tensor:
    noise = (means - actions) * log_stds.neg().exp()
    return -torch.addcmul(log_stds + _LOG_SQRT_2PI, noise, noise, value=0.5).sum(-1)


def gaussian_entropies(log_stds: Tensor) -> Tensor:
    return (log_stds + (0.5 + _LOG_SQRT_2PI)).sum(-1)


def gaussian_kl(old_means: Tensor, old_log_stds: Tensor, means: Tensor, log_stds: Tensor) -> Tensor:
    """KL(old || new)."""
    shifts, log_ratios = (old_means - means) * log_stds.neg().exp(), 2 * (old_log_stds - log_stds)
    return 0.5 * (shifts.square() + (log_ratios.expm1() - log_ratios)).sum(-1)


def squashed_gaussian(means: Tensor, log_stds: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh of a Gaussian sample, and its log-probability."""
    raw = torch.addcmul(means, log_stds.exp(), noise)
    # log(1 - tanh(x)^2), written so that it stays finite where tanh rounds to 1.
    log_slopes = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * noise.square() - _LOG_SQRT_2PI - log_stds - log_slopes).sum(-1)


def categorical(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies for logits [..., part, choice] and actions [..., part]."""
    logs = logits.log_softmax(-1)
    return logs.gather(-1, actions.unsqueeze(-1)).sum((-2, -1)), -(logs.exp() * logs).sum((-2, -1))


def categorical_kl(old_logs: Tensor, logs: Tensor) -> Tensor:
    """KL(old || new), for log-probabilities [..., choice] of all parts side by side."""
    # The sum of p (q/p - 1 - log q/p). Unlike that of -p log q/p, it stays exact as q nears p.
    log_ratios = (logs - old_logs).clamp_max(80)
    return (old_logs.exp() * (log_ratios.expm1() - log_ratios)).sum(-1)


def gumbel(uniforms: Tensor) -> Tensor:
    """Noise that makes `argmax(logits + noise)` a categorical sample."""
    return -(-uniforms.clamp_min(1e-20).log()).log()


def repeated(noise: Tensor, longest: int, generator: Generator) -> Tensor:
    """Noise [time, ..., part] in which each draw stays for k steps. P(k) ~ 1 / k^2, for k up to `longest`."""
    steps, device = len(noise), noise.device
    chances = torch.arange(1, longest + 1, device=device) ** -2.0
    # Their running sums. A GPU's `cumsum` of floats may round otherwise each time.
    bounds = chances[:steps].expand(min(longest - 1, steps), -1).tril().sum(-1) / chances.sum()
    uniforms = torch.rand(*noise.shape[:-1], 1, generator=generator, device=device)
    ends = (1 + torch.bucketize(uniforms, bounds)).cumsum(0).clamp_max(steps)
    is_new = ends.new_zeros(steps + 1, *ends.shape[1:]).scatter_(0, ends, 1)[:-1]
    return noise.gather(0, is_new.cumsum(0).expand_as(noise))
