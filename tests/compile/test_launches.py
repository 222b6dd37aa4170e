"""What a GPU would be asked for in a round, counted on the CPU: graph launches, and waits for a value."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from rl.compile.accelerator import Accelerator, CompiledBlock
from rl.compile.tracing import tracing
from rl.training import loop
from tests.batched_probes import batched
from tests.commands import SMALL, curve, refusal, train
from tests.compile.stand_ins import without_a_gpu

READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "cpu", "nonzero"}


@pytest.fixture
def rounds(monkeypatch):
    """A count for each round."""
    counts = [Counter()]

    def on_launch():
        counts[-1]["launches"] += 1
        counts[-1]["learning"] += counts[-1]["learns"]

    class Counting(TorchFunctionMode):
        rounds = counts  # A variable of the closure would be guarded, even where it is not read.

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if not tracing.get():  # A trace would follow this count, and refuse the step for changing it.
                self.rounds[-1]["waits"] += function.__name__ in READS
            return function(*args, **kwargs or {})

    def counted(run):
        collect, learn = run.collect, run.agent.learn

        def learning(*arguments):
            counts[-1]["learns"] = 1
            return learn(*arguments)

        run.collect = lambda: counts.append(Counter()) or collect()
        monkeypatch.setattr(type(run.agent), "learn", lambda _, *arguments: learning(*arguments))
        with Counting():
            whole(run)
        counts.append(Counter())

    whole = loop.train
    monkeypatch.setattr(loop, "train", counted)
    without_a_gpu(monkeypatch, on_launch)
    return counts


ON_DEVICE = ("vec=gpu", "device=cpu", "total_steps=400", "log.every=1000", "eval.max_steps=5")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "learning"), [("ppo", 2), ("td3", 1), ("sac", 1), ("dqn", 1)])
def test_a_round_is_a_few_launches_and_one_wait(name, learning, request):
    overrides = *SMALL[name], *ON_DEVICE, *["agent.replay_ratio=0.3"] * (name != "ppo")
    train("eager", *overrides)
    rounds = request.getfixturevalue("rounds")
    train("captured", *overrides)
    for count in rounds[-4:-1]:
        assert (count["learning"], count["waits"]) == (learning, 1)
        assert count["launches"] == (5 if name == "ppo" else 4)
    assert curve("captured") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in curve("eager")]


@pytest.mark.slow
def test_the_legged_presets_adaptive_rate_adds_no_launch_and_no_wait(request):
    overrides = "tuned=legged/ppo", "net.hidden=[8]", "vec.num_envs=2", "agent.epochs=2", *ON_DEVICE
    overrides += ("tuned_vec=none", "total_steps=240")
    train("eager", *overrides)
    rounds = request.getfixturevalue("rounds")
    train("captured", *overrides)
    assert [(count["learning"], count["waits"]) for count in rounds[-4:-1]] == [(2, 1)] * 3
    assert curve("captured")[0]["learn/learning_rate"] > 2e-3
    assert curve("captured") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in curve("eager")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps", "learning"), [("ppo", 16, 2), ("sac", 8, 1)])
def test_a_simulators_round_has_one_wait_and_a_launch_for_each_action(name, steps, learning, rounds):
    train("run", *SMALL[name], *ON_DEVICE, *batched("Unread"), "log.info=[cost]", "eval.episodes=0")
    for count in rounds[-4:-1]:
        assert (count["learning"], count["waits"]) == (learning, 1)
        assert count["launches"] > steps + learning
    (row,) = curve("run")
    assert [row[f"train/{key}"] for key in ("return", "cost", "success_rate")] == [6, 13, 1]


@pytest.mark.slow
def test_a_reward_that_masked_time_outs_pay_is_found_with_no_further_wait(rounds):
    overrides = *SMALL["ppo"], *ON_DEVICE, *batched("Unread", bonus=100), "eval.episodes=0"
    assert "pays rewards at its time-outs, such as 103," in refusal(train, "run", *overrides)
    assert [count["waits"] for count in rounds[-3:-1]] == [1, 1]


def test_an_offline_runs_metrics_are_means_over_all_its_rounds(monkeypatch):
    overrides = *SMALL["bc"], "total_steps=24", "eval.episodes=0"
    train("eager", *overrides)
    without_a_gpu(monkeypatch)
    train("captured", *overrides)
    assert curve("captured") == [pytest.approx(row, rel=1e-4) for row in curve("eager")]


def test_a_loss_that_is_read_late_still_stops_the_run(rounds):
    assert "diverged" in refusal(train, "run", *SMALL["ppo"], *ON_DEVICE, "agent.learning_rate=1e30")


def test_calls_that_take_other_branches_are_one_launch_in_their_order(rounds):
    total = torch.ones(())
    unit = CompiledBlock(
        Accelerator(capture=True), lambda n: (total.mul_(2) if n % 3 else total.add_(1)).clone()
    )
    assert unit.each((n,) for n in range(1, 6)) == [2, 4, 5, 10, 20]
    assert rounds[-1]["launches"] == 1
