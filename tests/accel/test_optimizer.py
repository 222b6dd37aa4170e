import copy

import pytest
import torch

from rl.accel.optimizer import Optimizer


@pytest.mark.parametrize(
    ("kind", "reference"), [("adam", torch.optim.Adam), ("rmsprop", torch.optim.RMSprop)]
)
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_it_takes_the_steps_of_torch_optim(kind, reference, max_norm):
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours.parameters(), 0.01, "linear", max_norm, kind, 1e-3)
    other = reference(theirs.parameters(), eps=1e-3)
    for step, inputs in enumerate(torch.randn(20, 5, 3)):
        optimizer.learning_rate.set(step / 20)
        norm = optimizer.minimize(ours(inputs).square().sum())
        other.param_groups[0]["lr"] = 0.01 * (1 - step / 20)
        other.zero_grad()
        theirs(inputs).square().sum().backward()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or 1e9))
        other.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
