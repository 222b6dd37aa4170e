"""State in plain attributes comes back from a checkpoint, or is named."""

import collections
import copy
import dataclasses
import enum
import itertools
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given, settings, strategies
from torch import nn

from rl.runs import archive
from rl.state.attributes import Attributes

CALLS = 0


@dataclasses.dataclass(slots=True)
class Count:
    n: int = 0


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Stepping(torch.optim.SGD):
    t = 0

    def step(self):
        self.t += 1
        self.param_groups[0]["lr"] = 1 / self.t
        super().step()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


class Learner(nn.Module):
    """Each method changes one kind of state, and returns a number that depends on it."""

    rounds = 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.moments, self.counts = nn.Linear(1, 1), RunningMeanStd(), [Count()]
        self.multiplier = torch.zeros(1, requires_grad=True)
        self.optimizers = [torch.optim.Adam([self.multiplier], 0.1), Stepping(self.net.parameters())]
        self.helper = types.SimpleNamespace(net=copy.deepcopy(self.net), owner=self)
        self.table, self.late, self.phase = {"recent": collections.deque(maxlen=2)}, None, Phase.EARLY
        self.streams = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.register_buffer("loose", torch.zeros(()), persistent=False)

    def statistics(self):
        self.moments.update(np.array([self.moments.count, 1]))
        return self.moments.mean

    def leaf_tensor(self):
        return descend(self.optimizers[0], (self.multiplier - 1).square())

    def optimizers_counter(self):
        return descend(self.optimizers[1], self.net(torch.ones(1)).abs())

    def module_in_a_helper(self):
        return self.helper.net.weight.detach().mul_(2).item()

    def objects(self):
        self.counts.append(Count(len(self.counts)))
        self.counts[0].n += 1
        phase, self.phase = self.phase, Phase.LATE
        return sum(count.n for count in self.counts) + phase.value

    def nested_containers(self):
        self.table["recent"].append(sum(self.table["recent"]) + np.float32(1))
        self.table.setdefault("seen", collections.defaultdict(list))[
            bytes([len(self.table["recent"])])
        ].append(1)
        self.table.setdefault("visits", collections.Counter())[b"cell", 1] += 1
        return sum(self.table["recent"]) + len(self.table["seen"][b"\2"]) + self.table["visits"].total()

    def made_late(self):
        self.late = self.late or collections.deque(maxlen=2)
        self.late.append(len(self.late) + sum(self.late))
        return sum(self.late)

    def generators(self):
        return (
            self.streams[0].random()
            + self.streams[1].random()
            + torch.rand((), generator=self.streams[2]).item()
        )

    def loose_buffer(self):
        return self.loose.add_(1).item()

    def iterator(self):
        self.late = self.late or itertools.count()
        return next(self.late)

    def late_optimizer(self):
        self.late = self.late or torch.optim.Adam(self.net.parameters())
        return descend(self.late, self.net(torch.ones(1)).abs())

    def class_attribute(self):
        Learner.rounds += 1

    def global_variable(self):
        global CALLS
        CALLS += 1


def resumed(learner, attributes):
    """A new learner from a checkpoint of this one, and what it lacks."""
    parts = {
        "weights": learner.state_dict(),
        "changes": attributes.changes(),
        "unsaved": attributes.unsaved(),
    }
    archive.write(Path("checkpoint"), parts)
    saved, new = archive.read(Path("checkpoint")), Learner()
    own = Attributes(new)
    new.load_state_dict(saved["weights"])
    return new, own.load(saved["changes"]) + saved["unsaved"]


@pytest.mark.parametrize(
    "method",
    [
        *("statistics", "leaf_tensor", "optimizers_counter", "module_in_a_helper", "objects"),
        *("nested_containers", "made_late", "generators", "loose_buffer"),
    ],
)
def test_it_goes_on_as_if_never_stopped(method):
    learner = Learner()
    attributes = Attributes(learner)
    before = [getattr(learner, method)() for _ in range(3)]
    new, lost = resumed(learner, attributes)
    after = [getattr(learner, method)() for _ in range(3)]
    assert (lost, [getattr(new, method)() for _ in range(3)]) == ([], after)
    assert after != before


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("iterator", "late (a count)"),
        ("late_optimizer", "late"),
        ("class_attribute", "class attribute Learner.rounds"),
        ("global_variable", f"global variable {__name__}.CALLS"),
    ],
)
def test_what_does_not_come_back_is_named_and_left_alone(method, name):
    learner = Learner()
    attributes = Attributes(learner)
    getattr(learner, method)()
    new, lost = resumed(learner, attributes)
    assert name in lost
    assert new.late is None


KEYS = strategies.one_of(strategies.integers(), strategies.text(), strategies.binary(), strategies.none())
VALUES = strategies.recursive(
    KEYS | strategies.floats(allow_nan=False) | strategies.frozensets(KEYS) | strategies.sets(KEYS),
    lambda inner: (
        strategies.lists(inner) | strategies.tuples(inner, inner) | strategies.dictionaries(KEYS, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(VALUES, VALUES)
def test_any_plain_value_replaces_any_other(first, later):
    one, other = (types.SimpleNamespace(value=copy.deepcopy(first)) for _ in range(2))
    attributes = Attributes(one)
    one.value = later
    archive.write(Path("checkpoint"), {"changes": attributes.changes()})
    assert Attributes(other).load(archive.read(Path("checkpoint"))["changes"]) == []
    assert other.value == later
