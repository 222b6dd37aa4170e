import copy

import pytest
import torch
from hypothesis import given, settings, strategies
from torch import nn, optim

from rl.accel.flat import FlatStep
from rl.accel.optimizer import Optimizer
from tests.commands import SMALL, refusal, train
from tests.training.test_repeatability import assert_resumes_exactly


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


class Halved(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] /= 2
        return super().step(closure)


FLAT = [
    (optim.Adam, {"betas": (0.5, 0.9), "weight_decay": 0.1}),
    (optim.AdamW, {"weight_decay": 0.3}),
    (optim.RMSprop, {"alpha": 0.8, "weight_decay": 0.1}),
    (optim.RAdam, {}),
    (optim.RAdam, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
]
AS_WRITTEN = [
    (optim.Adam, {"amsgrad": True}),
    (optim.AdamW, {"maximize": True}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (optim.NAdam, {}),
    (optim.Adafactor, {}),
    (Halved, {}),
]


class Awkward(nn.Module):
    """Tied weights, a layer that is frozen at times, one that is used at times, and one that never is."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.rare, self.unused = (nn.Linear(3, 3) for _ in range(5))
        self.tied.weight = self.first.weight

    def forward(self, x, frozen, rare):
        self.frozen.requires_grad_(not frozen)
        x = self.frozen(self.tied(self.first(x).tanh()))
        return (self.rare(x) if rare else x).square().mean()


@pytest.mark.parametrize(("kind", "keys"), FLAT + AS_WRITTEN)
@settings(max_examples=8)
@given(strategies.lists(strategies.tuples(*[strategies.booleans()] * 3), min_size=2, max_size=8))
def test_any_class_steps_as_it_does_alone_also_across_a_checkpoint(kind, keys, steps):
    def built():
        optimizer = Optimizer(ours.parameters(), 0.01)
        optimizer.choose(kind, keys)
        return optimizer

    torch.manual_seed(0)
    ours = Awkward()
    theirs = copy.deepcopy(ours)
    optimizer, other = built(), kind(theirs.parameters(), **keys)
    for frozen, rare, resumes in steps:
        inputs = torch.randn(5, 3)
        optimizer.minimize(ours(inputs, frozen, rare))
        other.param_groups[0]["lr"] = 0.01
        other.zero_grad()
        theirs(inputs, frozen, rare).backward()
        other.step()
        if resumes:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), built()
            optimizer.load_state_dict(state)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert isinstance(optimizer._stepper, FlatStep) == ((kind, keys) in FLAT)


def test_two_optimizers_both_change_a_parameter_that_they_share():
    shared = nn.Parameter(torch.zeros(()))
    both = [Optimizer([nn.Parameter(torch.zeros(2)), shared], rate) for rate in (0.1, 0.01)]
    for _ in range(3):
        for optimizer in both:
            optimizer.minimize(-shared)  # Under a constant gradient, Adam's step is its rate.
    assert shared.item() == pytest.approx(0.33)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        (*SMALL["sac"], "optimizer._target_=torch.optim.NAdam", "optimizer.betas=[0.5,0.9]"),
        (*SMALL["ppo"], "optimizer=sgd", "optimizer.momentum=0.9"),
    ],
)
def test_a_chosen_optimizer_resumes_exactly(overrides):
    assert_resumes_exactly(*overrides, "agent.learning_rate_schedule=linear")


def test_the_group_and_its_keys_reach_the_agent():
    choices = ((), ("optimizer=adam",), ("optimizer=adamw",), ("optimizer.betas=[0.5,0.9]",))
    own, adam, *others = (
        train(str(n), *SMALL["td3"], "total_steps=100", *choice)["weights_sha256"]
        for n, choice in enumerate(choices)
    )
    assert own == adam
    assert len({own, *others}) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.1", "The rate is agent.learning_rate"),
        ("optimizer.momentum=0.9", "momentum"),
        ("optimizer._target_=torch.optim.LBFGS", "several times"),
        ("optimizer._target_=torch.nn.Linear", "must name a torch.optim.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_serve_is_refused(override, message):
    assert message in refusal(train, "run", *SMALL["ppo"], override)


def test_a_class_keeps_the_ratios_between_its_groups_rates():
    class Grouped(optim.SGD):
        def __init__(self, parameters, lr):
            super().__init__([{"params": parameters[:1]}, {"params": parameters[1:], "lr": lr / 10}], lr)

    parameters = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizer = Optimizer(parameters, 1.0, "linear")
    optimizer.choose(Grouped, {})
    optimizer.learning_rate.set(0.5)
    optimizer.minimize(-sum(parameters))
    assert [parameter.item() for parameter in parameters] == pytest.approx([0.5, 0.05])


def test_radam_follows_torchs_past_the_steps_that_it_does_not_rectify():
    ours, theirs = (nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    flat, reference = Optimizer([ours], 0.1, kind="radam"), optim.RAdam([theirs], 0.1)
    for _ in range(30):
        flat.minimize(ours.sin().sum())
        reference.zero_grad()
        theirs.sin().sum().backward()
        reference.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
