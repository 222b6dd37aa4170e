"""`compile` never changes what is computed: steps as people write them, traced and as written."""

import collections
import dataclasses
import functools
import itertools
import math
import random
import signal
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from rl.accel.optimizer import Optimizer
from rl.compile import graph, pure
from rl.compile.accelerator import Accelerator
from tests.compile.stand_ins import Interpreted

pytestmark = pytest.mark.usefixtures("trace_only")

SCALE = 1.0
SETTINGS = {"weights": [1.0, 2.0]}
CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 1.0


class Ramp:
    def __init__(self):
        self.step = 0

    @property
    def value(self):
        return min(self.step / 4, 1)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.full_like(gradient, SCALE)


class Learner(nn.Module):
    shared = 1.0

    def __init__(self, loss):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.0), nn.Linear(4, 1))
        self.optimizer = Optimizer(self.net.parameters(), 0.01, epsilon=1e-3)
        self.loss = types.MethodType(loss, self)
        self.coef, self.steps, self.mode, self.on = 1.0, 0, "square", False
        self.ramp, self.slotted, self.pair, self.array = Ramp(), Slotted(), (1.0, 2.0), np.ones(1, np.float32)
        self.tensor, self.history, self.recent = torch.ones(()), [], collections.deque([1.0], maxlen=1)
        self.active = {"a"}

    def update(self, inputs, weight):
        loss = self.loss(self.net(inputs), weight)
        self.optimizer.minimize(loss)
        return {"loss": loss.detach(), "coef": self.coef}


def counted(self, y, _):
    self.steps += 1
    return y.square().mean() * self.steps


def counted_globally(self, y, _):
    global CALLS
    CALLS += 1
    return y.square().mean() * CALLS


def remembered(self, y, _):
    self.history.append(y.detach().mean())
    return (y - sum(self.history)).square().mean()


def averaged(self, y, _):
    self.tensor = 0.5 * self.tensor + y.detach().mean()
    return (y - self.tensor).square().mean()


def caught(self, y, _):
    try:
        return y.square().mean() * self.tensor.item()
    except Exception:
        return y.mean()


def imported(self, y, _):
    from random import uniform

    return y.square().mean() * uniform(0, 2)


def closed_over():
    weight = 1.0

    def change(self, step):
        nonlocal weight
        weight = 1.0 + step

    return (lambda self, y, _: weight * y.square().mean()), change


def sets(name, value):
    def change(self, step):
        *owners, last = name.split(".")
        setattr(functools.reduce(getattr, owners, self), last, value(step))

    return change


def times(read):
    return lambda self, y, _: read(self) * y.square().mean()


def scales(self, step):
    globals()["SCALE"] = 1.0 + step


def unchanged(self, step):
    pass


late = sets("coef", lambda step: 1.0 if step < 5 else 0.1 * step)
counts = sets("steps", lambda step: step)
# Each has a loss, what changes before each update, and the note if it cannot be compiled.
CASES = {
    "late": (times(lambda self: self.coef), late, None),
    "numpy number": (
        times(lambda self: self.coef),
        sets("coef", lambda s: np.interp(s, [0, 9], [1, 0])),
        None,
    ),
    "int, then float": (times(lambda self: self.coef), sets("coef", lambda s: 1 if s < 3 else s / 7), None),
    "arithmetic": (times(lambda self: max(0.2, 1 - self.steps / 6) ** 2), counts, None),
    "branch": (lambda self, y, _: (y.abs() if self.steps > 4 else y * y).mean(), counts, None),
    "period": (lambda self, y, _: (y.abs() if self.steps % 3 == 0 else y * y).mean(), counts, None),
    "clamp": (lambda self, y, _: y.clamp(-self.coef, 0.5).square().mean(), late, None),
    "flag": (times(lambda self: 3 if self.on else 1), sets("on", lambda step: step % 2 == 1), None),
    "text": (
        lambda self, y, _: getattr(y, self.mode)().mean(),
        sets("mode", lambda step: "square" if step < 4 else "abs"),
        None,
    ),
    "argument": (lambda self, y, weight: weight * y.square().mean(), unchanged, None),
    "property": (times(lambda self: self.ramp.value), sets("ramp.step", lambda step: step), None),
    "slots": (times(lambda self: self.slotted.weight), sets("slotted.weight", float), None),
    "class": (times(lambda self: self.shared), lambda self, s: setattr(Learner, "shared", 1.0 + s), None),
    "new attribute": (
        times(lambda self: getattr(self, "extra", 1)),
        lambda self, step: step > 3 and setattr(self, "extra", 2),
        None,
    ),
    "global": (times(lambda self: SCALE), scales, None),
    "nested": (
        times(lambda self: SETTINGS["weights"][1]),
        lambda self, step: SETTINGS["weights"].__setitem__(1, 2.0 + step),
        None,
    ),
    "deque": (times(lambda self: self.recent[0]), lambda self, step: self.recent.append(1.0 + step), None),
    "set": (
        times(lambda self: 2 if "a" in self.active else 1),
        lambda self, step: step == 4 and self.active.symmetric_difference_update("ab"),
        None,
    ),
    "closure": (*closed_over(), None),
    "frozen": (
        times(lambda self: 1),
        lambda self, step: self.net[0].requires_grad_(step not in (3, 4)),
        None,
    ),
    "new data": (
        times(lambda self: 1),
        lambda self, step: step == 4 and setattr(self.net[0].weight, "data", torch.ones(4, 3)),
        None,
    ),
    "hook": (
        times(lambda self: 1),
        lambda self, step: step == 4 and self.net[0].register_forward_hook(lambda _, __, y: y.tanh()),
        None,
    ),
    "mode": (times(lambda self: 1), lambda self, step: self.net.train(step < 4), None),
    "dropout": (times(lambda self: 1), sets("net.2.p", lambda step: 0.5), None),
    "noise": (lambda self, y, _: (y + torch.randn_like(y) * torch.rand(())).square().mean(), unchanged, None),
    "shuffle": (lambda self, y, _: (y[torch.randperm(len(y))[:3]]).square().mean(), unchanged, None),
    "unused draw": (lambda self, y, _: (torch.randn(5), y.square().mean())[1], unchanged, None),
    "gumbel": (lambda self, y, _: functional.gumbel_softmax(y.T)[0, 0], unchanged, None),
    "in place": (lambda self, y, _: (y - self.tensor.mul_(0.9)).square().mean(), unchanged, None),
    "math": (times(lambda self: math.cos(self.steps / 9)), counts, "self.steps changes"),
    "range": (lambda self, y, _: sum(y[i] ** 2 for i in range(1 + self.steps % 3)), counts, "steps changes"),
    "dropout rate": (times(lambda self: 1), sets("net.2.p", lambda step: step / 20), "net.2.p changes"),
    "backward": (lambda self, y, _: Scaled.apply(y).square().mean(), scales, "SCALE changes"),
    "tuple": (
        times(lambda self: self.pair[0]),
        sets("pair", lambda step: (1.0 + step, 2)),
        "part of a tuple",
    ),
    "array": (times(lambda self: float(self.array[0])), lambda self, s: self.array.fill(s), "or an array"),
    "new tensors": (
        times(lambda self: self.tensor),
        sets("tensor", lambda step: torch.tensor(1.0 + step)),
        "self.tensor keeps changing",
    ),
    "gradient hook": (
        times(lambda self: 1),
        lambda self, step: step == 4 and self.net[0].weight.register_hook(lambda gradient: 0 * gradient),
        "has a hook on its gradient",
    ),
    "attention": (
        lambda self, y, _: functional.scaled_dot_product_attention(*[y[None, None]] * 3).square().mean(),
        unchanged,
        None,
    ),
    "counter": (counted, unchanged, "changes self.steps in Python"),
    "global counter": (counted_globally, unchanged, "changes the global CALLS"),
    "list": (remembered, unchanged, "changes self.history"),
    "assignment": (averaged, unchanged, "changes self.tensor"),
    "iterator": (
        times(lambda self: next(self.counter)),
        lambda self, step: step or setattr(self, "counter", itertools.count(1)),
        "self.counter is a count",
    ),
    "python's stream": (times(lambda self: random.uniform(0, 2)), unchanged, "is a Random"),
    "numpy's stream": (times(lambda self: np.random.rand()), unchanged, "is a RandomState"),
    "import": (imported, unchanged, "random"),
    "clock": (times(lambda self: 1 + (time.time() < 0)), unchanged, "uses time"),
    "item": (caught, lambda self, step: self.tensor.fill_(step), "catches errors"),
    "tolist": (times(lambda self: self.tensor.tolist()), lambda self, s: self.tensor.fill_(s), "tolist"),
    "if": (lambda self, y, _: y.mean() if y.sum() > 0 else y.square().mean(), unchanged, "a tensor's value"),
    "mask": (lambda self, y, _: y[y > y.mean()].square().mean(), unchanged, "depends on a tensor's values"),
    "sample": (lambda self, y, _: y[torch.multinomial(y.T.exp(), 1)].sum(), unchanged, None),
    "listed": (lambda self, y, _: y.square().mean() * torch.tensor([y.detach().sum()]), unchanged, "a list"),
    "listed places": (
        lambda self, y, _: y.T[:, [y.argmax(), y.argmin()]].square().mean(),
        unchanged,
        "a list",
    ),
    "borrowed": (times(lambda self: torch.from_numpy(self.array).add_(1).sum()), unchanged, "a NumPy array"),
    "applied": (lambda self, y, _: (y * y.detach().clone().apply_(abs)).mean(), unchanged, "apply_"),
    "resized": (
        lambda self, y, _: (y * torch.neg(y.detach(), out=torch.empty(0))).mean(),
        unchanged,
        "resizes",
    ),
}


def trained(loss, change, wrap, steps=range(9), learner=None):
    if learner is None:
        globals().update(SCALE=1.0, CALLS=0)
        Learner.shared = 1.0
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        learner = Learner(loss)
    update, metrics = wrap(learner.update), []
    for step in steps:
        change(learner, step)
        metrics.append(update(torch.randn(8, 3), 1 / (1 + step // 2)))
    return learner, metrics, [torch.rand(1), random.random(), np.random.rand(), learner.steps]


@pytest.mark.parametrize("name", CASES)
def test_a_traced_step_computes_what_was_written(name, caplog):
    loss, change, note = CASES[name]
    results = []
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        learner, *rest = trained(loss, change, wrap)
        results.append([learner.state_dict(), learner.tensor, *rest])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    notes = [message for message in caplog.messages if message]  # Torch logs empty ones.
    assert [note in message for message in notes if note] == [True] if note else not notes, notes


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2] is None])
def test_so_does_its_generated_code(name, monkeypatch, caplog):
    monkeypatch.undo()
    test_a_traced_step_computes_what_was_written(name, caplog)


def test_a_number_that_keeps_changing_is_traced_twice(monkeypatch):
    graphs = []
    monkeypatch.setattr(graph, "Program", lambda trace, n: graphs.append(trace) or Interpreted(trace, n))
    trained(times(lambda self: self.coef), sets("coef", lambda step: 0.9 ** (step // 2)), Accelerator(True))
    assert len(graphs) == 2


def test_a_resumed_step_makes_the_choices_of_one_that_went_on(caplog):
    loss, change, note = CASES["math"]
    first, second = Accelerator(compiles=True), Accelerator(compiles=True)
    learner, *_ = trained(loss, change, first, range(1))
    second.histories = first.histories
    trained(loss, change, second, range(1, 2), learner)  # By itself, this step shows no change.
    assert note in caplog.text


def test_a_signal_that_comes_while_a_step_is_traced_is_heard_and_is_no_part_of_it(monkeypatch):
    heard, accelerator = [], Accelerator(compiles=True)
    monkeypatch.setattr(pure, "is_pure", lambda function: True)
    before = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    try:
        assert accelerator(lambda x: (signal.raise_signal(15), x.neg())[1])(torch.ones(())) == -1
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (heard, [own["eager"] for own in accelerator.histories.values()]) == ([15], [None])


def drawing():
    generator = torch.Generator().manual_seed(0)
    return lambda x: torch.poisson(x.abs() * 9, generator)


def reading_in_backward():
    class Filtered(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.tensor([gradient.norm()])

    weight = torch.ones(3, requires_grad=True)
    return lambda x: torch.autograd.grad((Filtered.apply(weight) * x).sum(), weight)[0]


def counting_on_the_way_out():
    holder = types.SimpleNamespace(calls=[])

    def step(x):
        try:
            return x * x.sum().item() * len(holder.calls)
        finally:
            holder.calls.append(1)

    return step


def walking_a_table():
    table, place = torch.arange(6.0), torch.zeros(1, dtype=torch.long)
    return lambda x: (x * table[place], place.add_(1))[0]


def writing_under_an_array():
    table = torch.ones(3)
    array = table.numpy()
    return lambda x: (table.mul_(-1), x * torch.from_numpy(array), table.mul_(-1))[1]


ONE_OFFS = [drawing, reading_in_backward, counting_on_the_way_out, walking_a_table, writing_under_an_array]
ONE_OFFS += (
    lambda: lambda x: collections.Counter(x=x.neg()),
    lambda: lambda x: functional.one_hot(x.argsort(), 4),
)


@pytest.mark.parametrize("make", ONE_OFFS)
def test_a_step_with_effects_of_its_own_has_each_once(make):
    results = []
    for wrap in (Accelerator(), Accelerator(compiles=True)):
        step, _ = wrap(make()), torch.manual_seed(0)
        results.append([step(torch.randn(3)) for _ in range(6)])
        wrap.check()
    torch.testing.assert_close(*results)
    assert type(results[0][0]) is type(results[1][0])


def test_a_module_that_a_step_imports_runs_once(monkeypatch):
    Path("counted_import.py").write_text("open('runs', 'a').write('x')\nSCALE = 2\n")
    monkeypatch.syspath_prepend(Path.cwd())

    def step(x):
        import counted_import

        return x * counted_import.SCALE

    accelerator = Accelerator(compiles=True)
    assert accelerator(step)(torch.ones(())) == 2
    assert (Path("runs").read_text(), [own["eager"] for own in accelerator.histories.values()]) == (
        "x",
        [None],
    )
