"""Transitions, returns and priorities from `Windows`. `length` is the number of steps to learn from."""

import torch
from torch import Tensor

from rl.core.rows import FINAL, Tensors, Transitions, Windows
from rl.ops.returns import n_step_returns

_PEAK_SHARE = 0.9  # Of a window's priority, as in R2D2. The rest is its mean error.


def transitions(windows: Windows, n_step: int, gamma: float) -> Transitions:
    """Each agent's n-step transitions, [time * batch, agent, ...].

    A masked transition is padded with a copy of a valid one, so that it biases no batch statistic. Its weight
    is 0, and the other weights are scaled up to compensate.
    """
    length, count, agents = len(windows.valid) - n_step, *windows.valid.shape[1:]

    def ahead(field: Tensor) -> Tensor:
        return torch.stack([field[step : step + length] for step in range(n_step)])

    unbroken = ahead(windows.valid & ~windows.starts)  # n_step_returns ignores this for the first step.
    rewards, discounts, steps = n_step_returns(
        ahead(windows.rewards), unbroken, ahead(windows.continues), gamma
    )
    valid = windows.valid[:length].flatten(0, 1)
    now = _padded_indices(valid)
    later = now + (steps.flatten()[now] - 1) * (count * agents)

    def at(field: Tensor, places: Tensor) -> Tensor:
        return field.flatten(0, 2).index_select(0, places).unflatten(0, valid.shape)

    fields = {name: field for name, field in windows.observations.items() if not name.startswith("state")}
    # A separate learner's agent may have no step at all, and its infos are then NaN.
    fields |= {
        name: field.where(valid.any(), 0.0) for name, field in fields.items() if name.startswith("info.")
    }
    following = next_fields(fields)
    return Transitions(
        {name: at(fields[name], now) for name in following},
        at(windows.actions, now),
        at(rewards, now),
        at(discounts, now),
        {name: at(field, later) for name, field in following.items()},
        windows.weights.repeat(length, 1) * valid / valid.float().mean().clamp_min(1 / valid.numel()),
    )


def _padded_indices(valid: Tensor) -> Tensor:
    """For each sample, the flat index of the agent's latest valid sample up to there.

    Where there is none, the index is of the agent's last valid sample, or else of any agent's.
    """
    numbers = torch.arange(1, valid.numel() + 1, device=valid.device).view_as(valid)
    found = (numbers * valid).cummax(0).values
    found = found.where(found > 0, found[-1:])
    return (found.where(found > 0, found.max()) - 1).clamp_min(0).flatten()


def next_fields(fields: Tensors) -> Tensors:
    """Each transition's next fields: the rows from 1 on, replaced by their `final` fields if present."""
    following = {name: field[1:] for name, field in fields.items() if name.partition(".")[0] != FINAL}
    for name, field in following.items():
        if (final := fields.get(f"{FINAL}.{name}")) is not None:
            known = fields[FINAL][1:].view(*field.shape[:3], *[1] * (field.ndim - 3))
            following[name] = final[1:] if name.startswith("info.") else final[1:].where(known, field)
    return following


def lambda_returns(
    rewards: Tensor, next_values: Tensor, discounts: Tensor, follows: Tensor, n_step: int, lam: float
) -> Tensor:
    """Lambda-returns that look at most `n_step` steps ahead, so the last `n_step - 1` entries have none.

        G_t = r_t + d_t ((1 - lam) V_t+1 + lam G_t+1)

    Where `follows` is false, the return bootstraps from V_t+1 alone.
    """
    returns = rewards + discounts * next_values
    for _ in range(n_step - 1):
        length = len(returns) - 1
        values = next_values[:length]
        later = values.lerp(returns[1:], lam).where(follows[:length], values)
        returns = rewards[:length] + discounts[:length] * later
    return returns


def window_priorities(td_errors: Tensor, valid: Tensor) -> Tensor:
    """[batch, 1], from errors [time, batch, agent] (Kapturowski et al., 2019)."""
    sizes = td_errors.abs().where(valid, 0.0)
    mean = sizes.sum((0, 2)) / valid.sum((0, 2)).clamp_min(1)
    return mean.lerp(sizes.amax((0, 2)), _PEAK_SHARE).unsqueeze(-1)
