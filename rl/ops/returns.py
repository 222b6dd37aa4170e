"""Returns and advantages. Time is the first axis; entry t describes rows t and t+1."""

import torch
from torch import Tensor


def advantages(
    rewards: Tensor, values: Tensor, valid: Tensor, continues: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates. `values` has one more row than the other arguments.

        delta_t = r_t + gamma V_t+1 - V_t
        A_t     = delta_t + gamma lam A_t+1

    A termination (`continues` false) drops the bootstrap. A time-out keeps it, and the invalid
    transition that follows cuts the trace. Masked entries may hold anything, NaN too.
    """
    deltas = rewards + gamma * values[1:].where(continues, 0.0) - values[:-1]
    decays = ((valid & continues) * (gamma * lam)).to(deltas.dtype)
    return _carried(deltas.where(valid, 0.0), decays[:-1], backwards=True)


def _carried(sums: Tensor, decays: Tensor, backwards: bool) -> Tensor:
    """Adds to each row, in place, its neighbour's total times the decay between the two.

    Each pass doubles the rows that a total covers, so T rows take log2(T) passes and not T.
    """
    span = 1
    while span < len(sums):
        early, late = sums[:-span], sums[span:]
        (early if backwards else late).add_(decays * (late if backwards else early))
        decays, span = decays[:-span] * decays[span:], 2 * span
    return sums


def q_lambda(
    rewards: Tensor, best_values: Tensor, valid: Tensor, continues: Tensor, gamma: float, lam: float
) -> Tensor:
    """Peng's Q(lambda) targets, from each row's highest Q. They are 0 where `valid` is false."""
    gains = advantages(rewards, best_values, valid, continues, gamma, lam)
    return gains + best_values[:-1].where(valid, 0.0)


def running_returns(rewards: Tensor, restarts: Tensor, before: Tensor, gamma: float | Tensor) -> Tensor:
    """The discounted sum of past rewards, which starts anew at an entry where `restarts` is set."""
    result, decays = rewards.clone(), (~restarts * gamma).to(rewards.dtype)
    result[0].addcmul_(decays[0], before)
    return _carried(result, decays[1:], backwards=False)


def n_step_returns(
    rewards: Tensor, valid: Tensor, continues: Tensor, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For windows that start with a valid transition: summed rewards, discounts and lengths.

    A window stops before its first invalid transition and after a termination.
    """
    follows = torch.cat([torch.ones_like(valid[:1]), valid[1:] & continues[:-1]])
    inside = (~follows).cumsum(0) == 0
    lengths = inside.sum(0)
    powers = gamma ** torch.arange(len(rewards), device=rewards.device, dtype=rewards.dtype)
    total = (rewards.where(inside, 0.0) * powers.view(-1, *[1] * lengths.ndim)).sum(0)
    terminated = (inside & ~continues).any(0)
    return total, gamma ** lengths.to(rewards.dtype) * ~terminated, lengths
