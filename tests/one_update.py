"""One update of PPO and of SAC on a fixed batch. Under torchrun each rank takes a part of it."""

import sys
from functools import partial

import torch

from rl.agents.ppo import PPO
from rl.agents.sac import SAC
from rl.compile.accelerator import Accelerator
from rl.core.rows import Transitions
from rl.core.spec import EnvSpec
from rl.nets import MLP
from rl.nets.normalizers import Moments
from rl.system import distributed, ranks
from tests.probes import UNIT


def states(part, wrap):
    """Adam's first moment after one step is the gradient itself."""
    torch.manual_seed(0)
    ppo, sac = (
        kind(EnvSpec(UNIT, UNIT), partial(MLP, hidden=[8]), max_grad_norm=None) for kind in (PPO, SAC)
    )
    a, b, c, d, e, f, g = torch.randn(7, 16, 1, 1)[:, part]
    valid, moments = (
        torch.tensor([0.0] * 5 + [1] * 11)[part],
        Moments(()),
    )  # The parts differ in their weight.
    batch = {"features": a[:, 0], "actions": b[:, 0], "log_probs": -1 - c.flatten() ** 2, "valid": valid}
    wrap(ppo.update)(batch | {"advantages": d.flatten(), "returns": e.flatten()})
    replayed = Transitions(
        {"observation": a}, b.tanh(), c[:, 0], d[:, 0].sigmoid(), {"observation": e}, d[:, 0].abs()
    )
    sac.update(replayed, torch.stack([f, g]))
    moments.add(a.flatten(), valid.bool())
    return [{n: v for n, v in own.state_dict().items() if torch.is_tensor(v)} for own in (ppo, sac, moments)]


if __name__ == "__main__":
    with distributed.process_group(60):
        own = slice(8 * ranks.rank(), 8 * ranks.rank() + 8)
        torch.save(
            [states(own, Accelerator(traced)) for traced in (False, True)], f"{sys.argv[1]}{ranks.rank()}"
        )
