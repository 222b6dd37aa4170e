"""A test of whether a network keeps the rows of a batch apart."""

import copy

import torch
from torch import nn

from rl.state.random_streams import global_streams_kept

_ROWS, _KEPT = 6, 2


def mixes_rows(net: nn.Module, inputs: int) -> bool:
    """Whether, in evaluation mode, one row's outputs change with the other rows.

    The test runs copies of the network and restores the random streams, so it changes no result.
    """
    generator = torch.Generator().manual_seed(0)
    batches = torch.rand(2, _ROWS, inputs, generator=generator, device="cpu")
    batches[1, _KEPT] = batches[0, _KEPT]
    try:
        one, other = (_outputs(net, batch) for batch in batches)
    except Exception:  # The network cannot be copied, or takes only the inputs that its env gives.
        return False
    changes = (one - other).abs().nan_to_num(0.0, 0.0).movedim(-2, 0).flatten(1).amax(1)
    rounding = 1e-6 * one[..., _KEPT, :].abs().nan_to_num(0.0, 0.0).max() + 1e-5 * changes.max()
    return bool(changes[_KEPT] > rounding)


@torch.no_grad()
def _outputs(net: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    with global_streams_kept():  # So that a network which always draws noise draws the same twice.
        trial, generator = copy.deepcopy(net).eval(), torch.Generator().manual_seed(1)
        for parameter in trial.parameters():
            if not parameter.any():  # A layer or gate that starts at 0 would hide what lies before it.
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator, device="cpu"))
            batch = batch.to(parameter.device)
        outputs: torch.Tensor = trial(batch)
        return outputs
