"""What users stored with release 0.2 keeps working. Never make `runs.zip` again.

That release wrote the runs, and each `expected.json` holds what it then gave. Only the paths and the list
of packages in them were shortened. A SIGTERM stopped the sweep in its second job.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl
from tests.commands import ROOT, resume, run_here, slow, summary, sweep

RUNS = ("ppo_compiled", "sac_per", "team")


@pytest.fixture(autouse=True)
def stored(in_empty_folder):
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/runs.zip", ".")


def expected(name):
    return json.loads(Path(name, "expected.json").read_text())


def weights(name):
    """Another processor rounds otherwise, so they are compared by their sum, to a tolerance."""
    return sum(
        float(parameter.detach().abs().sum()) for parameter in rl.load_policy(name).module.parameters()
    )


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("which", ["final", slow("best")])
def test_a_stored_policy_acts_as_it_did(name, which):
    policy = rl.load_policy(name, which)
    policy.observation_space.seed(0)
    actions = [policy(policy.observation_space.sample()) for _ in range(5)]
    flat = np.ravel([list(a.values()) if isinstance(a, dict) else a for a in actions])
    assert flat.tolist() == pytest.approx(expected(name)[which], abs=1e-5)


@pytest.mark.parametrize("name", [slow("ppo_compiled"), "sac_per", slow("team")])
def test_a_stored_run_goes_on_as_it_did(name):
    result = resume(name, "total_steps=420")
    assert weights(name) == pytest.approx(expected(name)["weights_at_420"], rel=1e-5)
    assert result["eval_return"] == pytest.approx(expected(name)["eval_return_at_420"], rel=1e-3)
    assert not result["exact"] and "the code of rl" in result["inexact"]


@pytest.mark.parametrize("name", [*map(slow, RUNS), slow("sweep/1")])
def test_a_stored_run_exports_and_evaluates(name, capsys):
    run_here("rl.export", name)
    assert "It matches the policy" in capsys.readouterr().out
    run_here("rl.evaluate", name, "--episodes=2", "--json")
    assert json.loads(capsys.readouterr().out)["env_steps"] == summary(name)["env_steps"]


@pytest.mark.slow
def test_a_half_finished_sweep_reports_and_finishes(capsys):
    wanted = expected("sweep")
    run_here("rl.report", "sweep")
    (row,) = csv.DictReader(Path("sweep/report/table.csv").read_text().splitlines())
    assert float(row["Mean"]) == pytest.approx(wanted["eval_returns"][0], rel=1e-3)
    assert row["Seeds left out"] == "1 (unfinished)"
    sweep("sweep", *wanted["overrides"])
    messages = capsys.readouterr().err
    assert "Skipping 1 finished job" in messages and "Resuming at env step 1" in messages
    assert [weights(f"sweep/{job}") for job in "01"] == pytest.approx(wanted["weights"], rel=1e-5)
    scores = [summary(f"sweep/{job}")["eval_return"] for job in "01"]
    assert scores == pytest.approx(wanted["eval_returns"], rel=1e-3)
