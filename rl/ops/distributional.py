"""Returns as distributions: by their quantiles, or by probabilities on fixed atoms."""

import torch
from torch import Tensor

from rl.ops.losses import huber
from rl.system.distributed import all_reduce_amax

_ROOM = 0.5  # What a widening adds beyond the return that did not fit, as a share of the span up to it.


def quantile_losses(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The quantile Huber loss (Dabney et al., 2018) of each of `quantiles` [..., n], as [..., n].

    Each is a mean over the `targets` [..., m]. QR-DQN sums them, and TQC takes their mean.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    errors = targets.unsqueeze(-1) - quantiles.unsqueeze(-2)
    return (torch.where(errors < 0, 1 - levels, levels) * huber(errors)).mean(-2)


def categorical_projection(probabilities: Tensor, values: Tensor, atoms: Tensor) -> Tensor:
    """The mass at `values` [..., n], moved to the evenly spaced `atoms` (Bellemare et al., 2017).

    Each atom takes a share that falls from 1 at its own place to 0 at its neighbours', so a value that lies
    on an atom loses nothing. What lies past the ends goes to the ends.
    """
    count = len(atoms)
    places = ((values - atoms[0]) / (atoms[-1] - atoms[0]) * (count - 1)).clamp(0, count - 1)
    if places.is_cpu:  # Far less work, but a GPU would add these in any order, and so round differently.
        below = places.detach().where(~places.isnan(), 0.0).floor().clamp_max(count - 2)
        lower, upper = probabilities * (1 - (places - below)), probabilities * (places - below)
        atom, zeros = below.long().expand_as(lower), lower.new_zeros(*lower.shape[:-1], count)
        return zeros.scatter_add(-1, atom, lower).scatter_add(-1, atom + 1, upper)
    shares = (1 - (places.unsqueeze(-1) - torch.arange(count, device=atoms.device)).abs()).clamp_min(0)
    return (probabilities.unsqueeze(-1) * shares).sum(-2)  # No matrix product, which `precision` may round.


def widened_atoms(atoms: Tensor, probabilities: Tensor, values: Tensor) -> Tensor:
    """`atoms`, stretched if a target with this mass at `values` [..., n] does not fit them.

    A target does not fit if it reaches past an end, and its mean is at that end or past it. Its tails
    alone say nothing: an untrained network has mass everywhere. A stretch keeps the actions' order.
    """
    least, most, means = atoms[0], atoms[-1], (probabilities * values).sum(-1)
    margin, rounding = 0.02 * (most - least), 1e-4 * (most - least)
    above = (means > most - margin) & (values[..., -1] > most + rounding)
    below = (means < least + margin) & (values[..., 0] < least - rounding)
    spans = torch.stack([most - means, means - least]).maximum(most - least)
    spans = all_reduce_amax(spans.where(torch.stack([below, above]), 0.0).flatten(1).amax(1))
    down, up = ((1 + _ROOM) * spans - (most - least)).clamp_min(0).unbind()
    places = torch.arange(len(atoms), device=atoms.device) / (len(atoms) - 1)
    return atoms + places * up - (1 - places) * down
