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
    result = deltas.where(valid, 0.0)
    decays = ((valid & continues) * (gamma * lam)).to(result.dtype).unbind()
    rows = result.unbind()
    for t in range(len(rows) - 2, -1, -1):
        rows[t].addcmul_(decays[t], rows[t + 1])
    return result


def q_lambda(
    rewards: Tensor, best_values: Tensor, valid: Tensor, continues: Tensor, gamma: float, lam: float
) -> Tensor:
    """Peng's Q(lambda) targets, from each row's highest Q. They are 0 where `valid` is false."""
    gains = advantages(rewards, best_values, valid, continues, gamma, lam)
    return gains + best_values[:-1].where(valid, 0.0)


def running_returns(rewards: Tensor, restarts: Tensor, before: Tensor, gamma: float) -> Tensor:
    """The discounted sum of past rewards, which starts anew at an entry where `restarts` is set."""
    result = rewards.clone()
    for row, decay in zip(result.unbind(), (~restarts * gamma).to(result.dtype).unbind(), strict=True):
        before = row.addcmul_(decay, before)
    return result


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
