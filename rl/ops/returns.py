"""Returns and advantages. Time is the first axis; entry t describes rows t and t+1."""

from collections.abc import Sequence

import torch
from torch import Tensor


def advantages(
    rewards: Tensor, values: Tensor, valid: Tensor, continues: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates. `values` has one more row than the others.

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
    inside = follows.cumprod(0).bool()
    lengths = inside.sum(0)
    powers = gamma ** torch.arange(len(rewards), device=rewards.device, dtype=rewards.dtype)
    total = (rewards.where(inside, 0.0) * powers.view(-1, *[1] * lengths.ndim)).sum(0)
    terminated = (inside & ~continues).any(0)
    return total, gamma ** lengths.to(rewards.dtype) * ~terminated, lengths


def shared_rewards(rewards: Tensor, alive: Tensor, share: float) -> Tensor:
    """Rows of rewards, each moved that share of the way to the mean of the agents who acted in its step."""
    acted = alive.roll(1, 0)
    means = rewards.where(acted, 0.0).sum(-1, keepdim=True) / acted.sum(-1, keepdim=True).clamp_min(1)
    return rewards.lerp(means, share).where(acted, rewards)


def team_metrics(agents: Sequence[str], returns: Tensor) -> dict[str, Tensor]:
    """For each episode, from its `returns` [..., agent]. Empty without a team.

    Equality is one less the Gini index (Perolat et al., 2017). It divides by the sum of the returns'
    sizes, so that it stays between 0 and 1 when some are negative.
    """
    if not agents:
        return {}
    gaps = (returns.unsqueeze(-1) - returns.unsqueeze(-2)).abs().sum((-2, -1))
    equality = 1 - gaps / (2 * len(agents) * returns.abs().sum(-1)).clamp_min(1e-12)
    metrics = dict(zip((f"return/{agent}" for agent in agents), returns.unbind(-1), strict=True))
    return metrics | {"collective_return": returns.sum(-1), "equality": equality}
