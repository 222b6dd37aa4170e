"""Whatever a member does to the process between its turns, it sees what it would see alone."""

import contextlib
import functools
import importlib
import io
import sys
from pathlib import Path

import pytest
import torch

from rl.study.member_state import MemberState
from rl.system.batch import Batch, current_member
from rl.system.signals import StopRequest

LAB = """
import argparse
import torch
from gymnasium.wrappers.utils import RunningMeanStd

WEIGHT = torch.nn.Parameter(torch.zeros(()))
OPTIMIZER = torch.optim.SGD([WEIGHT], lr=1, momentum=1)
MOVED = torch.nn.Linear(1, 1, bias=False)
STATISTICS = RunningMeanStd(epsilon=0)
ARGUMENTS = argparse.Namespace(total=0)

def parameter(rate):
    OPTIMIZER.zero_grad()
    (-rate * WEIGHT).backward()
    OPTIMIZER.step()
    return WEIGHT.item()

def gradient(rate):
    (rate * WEIGHT).backward()
    return WEIGHT.grad.item()

def moved_parameter(rate):
    if not hasattr(MOVED, "flat"):
        MOVED.weight.data = MOVED.flat = torch.zeros(1, 1)
    MOVED.flat += rate
    return MOVED.weight.item()

def installed_object(rate):
    STATISTICS.update_from_moments(0, 1, rate)
    return STATISTICS.count

def namespace(rate):
    ARGUMENTS.total += rate
    return ARGUMENTS.total

def new_variable(rate):
    global TOTAL
    TOTAL = globals().get("TOTAL", 0) + rate
    return TOTAL

def local_import(rate):
    import member_lab.early
    member_lab.early.total += rate
    return member_lab.early.total

def late_import(rate):
    from member_lab import late
    late.total += rate
    return late.total
"""


@pytest.fixture
def lab(monkeypatch):
    Path("member_lab").mkdir()
    for name, text in {"__init__": LAB, "early": "total = 0", "late": "total = 0"}.items():
        Path(f"member_lab/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("member_lab.early")
    yield sys.modules["member_lab"]
    for name in ("member_lab", "member_lab.early", "member_lab.late"):
        sys.modules.pop(name, None)


def in_turns(*jobs):
    """Each job is a generator, whose turn ends at each `yield`. Returns the values that each has yielded."""

    def run(job):
        member, found = current_member.get(), []
        member.end_turn()
        for value in job():
            found.append(value)
            member.end_turn()
        return found

    foreign = {name for name in sys.modules if not name.startswith("member_lab")}
    with contextlib.closing(StopRequest()) as stop, (batch := Batch(stop)).cleanup:
        for slot, job in enumerate(jobs):
            batch.start(slot, functools.partial(run, job), MemberState(stop, foreign))
        batch.run(len(jobs), lambda member: None)
    return [member.result for member in batch.members]


@pytest.mark.parametrize(
    "name",
    [
        *("parameter", "gradient", "moved_parameter", "installed_object"),
        *("namespace", "new_variable", "local_import", "late_import"),
    ],
)
def test_a_modules_state_is_each_members_own_and_reaches_no_later_batch(name, lab):
    def job(rate):
        return lambda: (getattr(lab, name)(rate) for _ in range(3))

    sums = [1, 3, 6] if name == "parameter" else [1, 2, 3]
    for _ in range(2):
        assert in_turns(job(1), job(10)) == [sums, [10 * each for each in sums]]


def test_a_member_that_redirects_its_output_gets_its_own_lines(capsys):
    def redirecting(name):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            for stream in ("stdout", "stderr"):
                yield print(name, file=getattr(sys, stream))
        yield out.getvalue()

    def plain():
        yield print("plain")

    first, second, _ = in_turns(lambda: redirecting("a"), lambda: redirecting("b"), plain)
    print("afterwards")
    assert (first[-1], second[-1]) == ("a\na\n", "b\nb\n")
    assert capsys.readouterr().out == "plain\nafterwards\n"


@pytest.mark.parametrize(
    ("context", "inside"),
    [
        (torch.no_grad, (False, torch.float32)),
        (lambda: torch.autocast("cpu", torch.bfloat16), (True, torch.bfloat16)),
    ],
)
def test_a_mode_that_is_held_across_turns_stays_with_its_member(context, inside):
    weight = torch.ones(1, 1, requires_grad=True)

    def seen():
        product = weight @ weight
        return product.requires_grad, product.dtype

    def holding():
        with context():
            yield from (seen() for _ in range(2))
        yield seen()

    outside = True, torch.float32
    assert in_turns(holding, lambda: (seen() for _ in range(4))) == [[inside, inside, outside], [outside] * 4]
    assert seen() == outside


def test_anothers_autocast_does_not_freeze_the_casts_of_a_members_weights():
    def holding():
        with torch.autocast("cpu", enabled=False):
            yield from range(3)

    def training():
        weight = torch.ones(1, 1, requires_grad=True)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                square = (weight @ weight).item()
            weight.data += 1
            yield square

    assert in_turns(holding, training)[1] == [1, 4, 9]
