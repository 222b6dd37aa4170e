"""Ways to hold and change a Python value, crossed with ways to use it: compiled equals eager."""

import contextlib
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from rl.compile import guards
from rl.compile.accelerator import Accelerator
from tests.compile.holders import HOLDERS

pytestmark = pytest.mark.usefixtures("trace_only")


def overflowing(value, x):
    try:
        return x * min(math.exp(400 * value), 2)
    except OverflowError:
        return -x


def factorised(value, x):
    try:
        return x * torch.linalg.cholesky(torch.ones(1, 1) * (1.25 - value))[0]
    except RuntimeError:
        return -x


def suppressed(value, x):
    with contextlib.suppress(RuntimeError):
        x = x * torch.linalg.cholesky(torch.ones(1, 1) * (value - 1.25))[0]
    return x


def divided(value, x):
    try:
        return x * (1 / (value - 1.5))
    except ZeroDivisionError:
        return x


def catching_all(value, x):
    try:
        return x * float(value)
    except BaseException:
        return -x


USES = {
    "factor": lambda value, x: x * value,
    "reflected": lambda value, x: value - x + value / (2 + x * x),
    "arithmetic": lambda value, x: x * (1 - value / 3) ** 2,
    "branch": lambda value, x: x.abs() if value > 1.2 else x.square(),
    "bound": lambda value, x: x.clamp(max=value / 4),
    "minimum": lambda value, x: x * min(value, 1.75),
    "tensor": lambda value, x: x + torch.as_tensor(value),
    "listed": lambda value, x: x + torch.tensor([value, 1.0]).sum(),
    "math": lambda value, x: x * math.cos(value),
    "numpy": lambda value, x: x * float(np.tanh(value)),
    "size": lambda value, x: x[: int(2 * value)].sum(),
    "loop": lambda value, x: sum(x**power for power in range(1 + int(2 * value))),
    "key": lambda value, x: x * {1.0: 3, 2.0: 4}.get(float(value), 5),
    "keyword": lambda value, x: functional.leaky_relu(x, negative_slope=float(value)),
    "type": lambda value, x: x * value if type(value) == float else -x,  # noqa: E721
    "isinstance": lambda value, x: x * value if isinstance(value, float) else -x * value,
    "method": lambda value, x: x if getattr(value, "is_integer", bool)() else -x,
    "returned": lambda value, x: (x, 2 * value if type(x) is torch.Tensor else None),
    **{use.__name__: use for use in (overflowing, factorised, suppressed, divided, catching_all)},
}
# The value at each call. Those between the checks at calls 4 and 8 can be noticed only by the guard.
COURSES = {
    "always": [1.0, 1.5, 2.0, 0.5, 0.75, 1.25, 2.5, 0.25, 1.75, 2.25],
    "late": [1.0] * 4 + [1.5, 1.5, 2.0],
    "for a moment": [1.0] * 4 + [2.0, 1.5, 1.0, 1.0],
}


def results(holder, use, course, accelerator):
    read, write = HOLDERS[holder]()
    apply, generator, before, found = USES[use], torch.Generator().manual_seed(0), 1.0, []
    step = accelerator(lambda x: apply(read(), x))
    try:
        for value in COURSES[course]:
            if value != before:
                write(before := value)
            found.append(step(torch.randn(6, generator=generator)))
    finally:
        write(1.0)
    accelerator.check()
    return found


def assert_as_eager(*program):
    eager = results(*program, Accelerator())
    torch.testing.assert_close(
        results(*program, Accelerator(compiles=True)), eager, msg=lambda text: f"{program}: {text}"
    )


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_holder_with_a_few_uses(holder):
    chance = random.Random(holder)
    assert_as_eager(holder, "factor", "for a moment")
    assert_as_eager(holder, chance.choice(list(USES)), chance.choice(list(COURSES)))


@pytest.mark.parametrize("use", USES)
def test_each_use_of_a_changing_attribute(use):
    for course in COURSES:
        assert_as_eager("attribute", use, course)


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_every_crossing(holder):
    for use, course in itertools.product(USES, COURSES):
        assert_as_eager(holder, use, course)


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_the_guard_without_a_compiler(holder, monkeypatch):
    monkeypatch.setattr(guards, "_first_change", lambda: None)
    assert_as_eager(holder, "factor", "for a moment")


@pytest.mark.parametrize(
    "holder", ["attribute", "class attribute", "slot", "dict", "list", "closure", "replace", "tensor"]
)
def test_the_usual_holders_stay_compiled(holder):
    results(holder, "arithmetic", "always", accelerator := Accelerator(compiles=True))
    assert [own["eager"] for own in accelerator.histories.values()] == [None]
