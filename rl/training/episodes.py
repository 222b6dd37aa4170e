"""Summing a round's rewards and steps by episode, without leaving the device."""

import numpy as np
import torch
from torch import Tensor

from rl.core.outcomes import SUCCESS_ONCE_RATE, SUCCESS_RATE
from rl.core.rows import Tensors, real_steps
from rl.ops.teams import team_metrics

EPISODE_FIELDS = ("rewards", "terminated", "truncated", "first", "alive")  # What `episode_sums` reads.


def episode_sums(
    rows: Tensors, running: Tensor, whole: Tensor | None, is_team: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns a vector of sums, and `running` and `whole` as they are after the round.

    The vector has the total return, length and team metrics of the episodes that ended, then the number of
    real steps, then the number of those episodes.

    `running` is [env, 2 + agents]: each open episode's return, length and returns by agent. With staggered
    envs, `whole` is [env], and marks the envs whose shortened first episode is over.
    """
    real = real_steps(rows)[..., 0]
    ended = (rows["terminated"][1:] | rows["truncated"][1:]).all(-1)
    gains = torch.stack([rows["rewards"][1:].mean(-1) * real, real], -1).double()
    if is_team:
        gains = torch.cat([gains, rows["rewards"][1:] * real.unsqueeze(-1)], -1)
    # An episode's sum is the running sum at its end less that at the boundary before it.
    sums = torch.cat([torch.zeros_like(gains[:1]), running + gains.cumsum(0)])
    times = torch.arange(1, len(sums), device=gains.device).unsqueeze(-1)
    boundaries = ((ended | rows["first"][1:, :, 0]) * times).cummax(0).values
    bases = torch.cat([sums[:1], sums.gather(0, boundaries.unsqueeze(-1).expand_as(gains))])
    totals = sums[1:] - bases[:-1]
    if whole is not None:
        ended, whole = _counted(ended, whole), whole | ended.any(0)
    slots = list(map(str, range(totals.shape[-1] - 2)))
    columns = [totals[..., 0], totals[..., 1], *team_metrics(slots, totals[..., 2:]).values()]
    finished = (torch.stack(columns, -1) * ended.unsqueeze(-1)).sum((0, 1))
    return torch.cat([finished, torch.stack([real.sum(), ended.sum()])]), sums[-1] - bases[-1], whole


def _counted(ended: Tensor, whole: Tensor) -> Tensor:
    """No first episode counts, even one that ended before its cut, or short ones would be favoured."""
    return ended & (whole | (ended.cumsum(0) > 1))


def outcome_sums(
    rows: Tensors, outcomes: Tensors, highest: Tensor | None, whole: Tensor | None
) -> tuple[Tensors, Tensor | None]:
    """Returns each outcome's [total, count] over the episodes that ended, and `highest` after the round.

    `outcomes` are a batched env's `Reports`. `highest` is [env, agent]: each open episode's highest success
    flag. It is None until the env has given a flag. `whole` is as in `episode_sums`.
    """
    ended = (rows["terminated"][1:] | rows["truncated"][1:]).all(-1)
    if highest is not None:
        flags = outcomes.get(SUCCESS_RATE, torch.zeros_like(rows["rewards"][1:])).double()
        boundaries = (ended | rows["first"][1:, :, 0]).unsqueeze(-1).double()
        # Each episode is lifted above the earlier ones, so that one running maximum serves them all.
        lifts = 2 * (boundaries.cumsum(0) - boundaries)
        so_far = (flags.masked_fill(flags != flags, 0).clamp(0, 1) + lifts).cummax(0).values
        so_far = so_far.maximum(highest) - lifts
        outcomes, highest = outcomes | {SUCCESS_ONCE_RATE: so_far}, so_far[-1] * (1 - boundaries[-1])
    counted, sums = ended if whole is None else _counted(ended, whole), {}
    for name, by_agent in outcomes.items():
        values = by_agent.double().mean(-1)
        known = counted & values.isfinite()
        sums[name] = torch.stack([values.masked_fill(~known, 0).sum(), known.double().sum()])
    return sums, highest


def quiet_steps(arrays: dict[str, np.ndarray], sums: np.ndarray) -> int:
    """A fast path for the usual off-policy round: one step, in which no episode starts or ends.

    Adds such a round to the running `sums`, and returns its env steps. Returns 0 for any other round.
    """
    if len(arrays["first"]) != 2 or "alive" in arrays:
        return 0
    if b"\1" in arrays["first"].tobytes() + arrays["terminated"].tobytes() + arrays["truncated"].tobytes():
        return 0
    if len(sums) == 1:  # Python's floats take a fifth of the time of NumPy's arithmetic.
        sums[0, 0], sums[0, 1] = sums.item(0) + arrays["rewards"].item(1), sums.item(1) + 1
        return 1
    sums[:, :1] += arrays["rewards"][1]
    sums[:, 1] += 1
    return len(sums)
