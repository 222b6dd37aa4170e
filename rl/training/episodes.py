"""Summing a round's rewards and steps by episode, without leaving the device."""

import numpy as np
import torch
from torch import Tensor

from rl.core.rows import Tensors, real_steps
from rl.ops.returns import team_metrics

MARKS = ("rewards", "terminated", "truncated", "first", "alive")  # The fields that it reads.


def episode_sums(
    rows: Tensors, running: Tensor, whole: Tensor | None, is_team: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ended episodes' summed returns, lengths and team metrics, then the counts of steps and episodes.

    `running` has each open episode's return, length and returns by agent. With staggered envs, `whole` marks
    those that are past their shortened episode. Both are also returned, as they are after the round.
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
        # No first episode counts, even one that ended before its cut, or short ones would be favoured.
        ended, whole = ended & (whole | (ended.cumsum(0) > 1)), whole | ended.any(0)
    slots = list(map(str, range(totals.shape[-1] - 2)))
    columns = [totals[..., 0], totals[..., 1], *team_metrics(slots, totals[..., 2:]).values()]
    finished = (torch.stack(columns, -1) * ended.unsqueeze(-1)).sum((0, 1))
    return torch.cat([finished, torch.stack([real.sum(), ended.sum()])]), sums[-1] - bases[-1], whole


def quiet_steps(arrays: dict[str, np.ndarray] | None, running: Tensor | None) -> int:
    """Adds the usual replay round to `running`: one step, and no episode starts or ends. Otherwise 0."""
    if arrays is None or running is None or len(arrays["first"]) != 2 or "alive" in arrays:
        return 0
    if b"\1" in arrays["first"].tobytes() + arrays["terminated"].tobytes() + arrays["truncated"].tobytes():
        return 0
    sums = running.numpy()
    sums[:, :1] += arrays["rewards"][1]
    sums[:, 1] += 1
    return len(sums)
