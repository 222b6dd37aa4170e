"""A trace is compared with a fresh one, in case the guard has missed something that the step reads."""

import json
from pathlib import Path

import pytest
import torch

import rl
from rl.agents.ppo import PPO
from rl.compile import graph, pure
from rl.compile.accelerator import Accelerator
from rl.core.errors import TrainingError
from tests.commands import SMALL, train

pytestmark = pytest.mark.usefixtures("trace_only")


@pytest.fixture
def unseen(monkeypatch):
    """A hole in the guard, made for these tests: a list whose `__getitem__` is taken for a pure function."""
    values = [1.0]
    read = values.__getitem__
    monkeypatch.setattr(
        pure, "is_pure", lambda function, known=pure.is_pure: function is read or known(function)
    )
    return values, read


USES = {
    "a constant": (
        lambda x, value, count: x * value,
        r"mul\(a tensor of \[\], 2.0\) where.*test_checks.py, line",
    ),
    "a new tensor": (lambda x, value, count: x * torch.tensor([value]), "a tensor of other numbers"),
    "a branch": (lambda x, value, count: x.neg() if value > 1 else x.abs(), "neg.* where it had abs"),
    "a further operation": (lambda x, value, count: x.neg().abs_() if value > 1 else x.neg(), "2 operations"),
    "a variable's factor": (lambda x, value, count: x * (count * value), r"mul\(.*2.0\) where"),
    "a variable's bound": (lambda x, value, count: x.neg() if count > 100 * value else x.abs(), "200.0"),
    "a result": (lambda x, value, count: (x.neg(), value), "2.0 where it had 1.0"),
    "a refusal": (
        lambda x, value, count: x * x.item() if value > 1 else x.abs(),
        "recording it again has failed",
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_stale_trace_is_found_at_the_next_fixed_count_and_at_every_check_after(name, unseen):
    (values, read), (use, message), accelerator = unseen, USES[name], Accelerator(compiles=True)
    step = accelerator(lambda x, count: use(x, read(0), count))
    for count in range(8):  # The first has a graph of its own, in which `count` is fixed.
        values[0] = 1.0 if count < 6 else 2.0
        step(torch.ones(()), count)
    for call in (lambda: step(torch.ones(()), 8), accelerator.check, accelerator.check):
        with pytest.raises(TrainingError, match=message):
            call()


def test_what_the_guard_knows_of_is_no_difference_and_stays_as_it_is():
    net, weights, accelerator = torch.nn.Dropout(), {"a": 1.0}, Accelerator(compiles=True)
    step = accelerator(lambda x: net(x) * sum(weights.values()) * float("nan"))
    with torch.no_grad():
        for _ in range(3):
            step(torch.ones(3))
    net.eval()
    weights |= {"a": 2.0, "b": 3.0}
    stream, seconds = torch.get_rng_state(), accelerator.seconds
    accelerator.check()
    assert accelerator.seconds > seconds
    assert (net.training, weights, torch.is_grad_enabled()) == (False, {"a": 2.0, "b": 3.0}, True)
    assert torch.get_rng_state().equal(stream)


@pytest.mark.slow
@pytest.mark.parametrize("ends", [False, True])
def test_a_run_neither_saves_nor_finishes_on_a_stale_trace(unseen, ends):
    values, read = unseen

    class Weighted(PPO):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss * read(0), metrics

    class Changes(rl.Callback):
        rounds = 0

        def on_round(self, run):
            self.rounds += 1
            values[0] = 1.0 if self.rounds < 4 else 2.0
            if ends and self.rounds == 5:
                run.stop()

    sizes = "vec.num_envs=1 agent.rollout_steps=8 agent.minibatch_size=8 agent.epochs=1 checkpoint.keep=9"
    overrides = f"env=pendulum logger=none compile=true total_steps=56 checkpoint.every=24 {sizes}".split()
    with pytest.raises(TrainingError, match="compile=false"):
        rl.fit(*overrides, agent=Weighted, callbacks=[Changes()], folder="run")
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"
    assert sorted(int(path.stem.split("-")[-1]) for path in Path("run/checkpoints").glob("step*")) == [0, 24]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", pytest.param("ppo", marks=pytest.mark.slow)])
def test_the_checks_change_no_result(name, monkeypatch):
    overrides = *SMALL[name], "compile=true", "total_steps=120", "checkpoint.every=50"
    checked = train("checked", *overrides)["weights_sha256"]
    monkeypatch.setattr(graph.Graph, "check", lambda self: None)
    assert train("unchecked", *overrides)["weights_sha256"] == checked
