"""Returns as distributions: by their quantiles, or by probabilities on fixed atoms."""

import torch
from torch import Tensor

from rl.ops.losses import huber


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
    shares = (1 - (places.unsqueeze(-1) - torch.arange(count, device=atoms.device)).abs()).clamp_min(0)
    return (probabilities.unsqueeze(-1) * shares).sum(-2)  # No matrix product, which `precision` may round.
