"""Every replay agent with every buffer, backend and number of workers, past several wraps of the ring."""

import itertools
import math

import psutil
import pytest

import rl
from tests.commands import (
    CONTINUOUS,
    DQN_FAMILY,
    REPLAY_TEAMS,
    SMALL,
    Started,
    has_logged,
    rows,
    train,
    until,
)

GRID = list(
    itertools.product(
        (*DQN_FAMILY, *CONTINUOUS, *REPLAY_TEAMS), ("uniform", "per"), ("sync", "subproc"), (0, 2)
    )
)
# `make test` has these. Its resume tests have DQN.
COVERING = {
    ("d3qn", "per", "sync", 0),
    ("td3", "uniform", "sync", 0),
    ("sac", "per", "sync", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "buffer", "vec", "workers"),
    [case if case in COVERING else pytest.param(*case, marks=pytest.mark.slow) for case in GRID],
)
def test_it_runs_past_a_wrap_with_finite_losses_and_weights(agent, buffer, vec, workers):
    choices = (f"buffer={buffer}", f"vec={vec}", f"num_workers={workers}", "eval.process=false")
    result = train("run", *SMALL[agent], *choices, "agent.n_step=3", "total_steps=700", "log.every=100")
    assert result["status"] == "finished"
    losses = [row["learn/critic_loss"] for row in rows("run", "learn/critic_loss")]
    assert len(losses) >= 6
    assert all(map(math.isfinite, losses))
    assert all(parameter.isfinite().all() for parameter in rl.load_policy("run").module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (("agent=ppo",), 600_000),
        (("agent=sac", "buffer=per", "buffer.capacity=5000", "num_workers=1"), 150_000),
    ],
)
def test_memory_stays_flat_over_ten_times_the_usual_budget(overrides, steps):
    pace = (f"{name}.every={steps // 100}" for name in ("log", "eval", "checkpoint"))
    sizes = []
    with Started.training("run", *overrides, "vec=subproc", f"total_steps={steps}", *pace) as run:
        for logged in (30, 190):
            until(has_logged("run", logged), seconds=1200)
            family = psutil.Process(run.process.pid)
            sizes.append(sum(p.memory_info().rss for p in (family, *family.children(recursive=True))))
    assert sizes[1] - sizes[0] < 10 * 2**20
