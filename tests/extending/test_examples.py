"""The examples of docs/make-it-yours.md, with `compile` off, traced, and as generated code."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import rl
from rl.runs.checkpoints import Checkpoints
from tests.commands import (
    QUICK,
    ROOT,
    SMALL,
    curve,
    merged,
    resume,
    rows,
    run_here,
    slow,
    summary,
    sweep,
    train,
)
from tests.compile.stand_ins import without_a_gpu

NAMES = ("residual_sac", "auxiliary_ppo", "log_cosh_dqn", "curriculum", "fine_tune", "one_file")
NAMES += ("rnd_ppo", "lagrangian_ppo")


@pytest.fixture(params=["eager", "traced", slow("compiled")])
def compiling(request, capsys):
    """The override. None of the examples may fall back to running eagerly."""
    if request.param == "traced":
        request.getfixturevalue("trace_only")
    yield f"compile={request.param != 'eager'}"
    assert "runs as written" not in capsys.readouterr().err


def as_documented(name, *overrides):
    """The command in the example's docstring, and then the overrides."""
    words = re.search(r"--config-dir examples (.*)", (ROOT / f"examples/{name}.py").read_text())[1].split()
    return train("run", f"--config-dir={ROOT / 'examples'}", *words, *overrides)


def script(name, *overrides):
    run_here(f"examples/{name}.py", *merged(*QUICK, *overrides))
    return sorted(Path("runs").iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_each_is_short_and_in_the_manual(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 40
    assert f"examples/{name}.py" in (ROOT / "docs/make-it-yours.md").read_text()


@pytest.mark.slow
def test_residual_sac(compiling):
    as_documented("residual_sac", *SMALL["sac"], compiling, "total_steps=120")
    weights = Checkpoints(Path("run")).load()["agent"]
    assert not torch.equal(weights["critics.0.1.layers.0.weight"], weights["critics.1.1.layers.0.weight"])
    assert "AdamW" in Path("run/config.yaml").read_text()


@pytest.mark.slow
def test_auxiliary_ppo(compiling):
    as_documented("auxiliary_ppo", *SMALL["ppo"], compiling, "total_steps=400", "log.every=1")
    logged = rows("run", "learn/auxiliary_coef")
    befores = [0, *(row["env_steps"] for row in logged[:-1])]
    assert [row["learn/auxiliary_coef"] for row in logged] == pytest.approx([0.1 - s / 4000 for s in befores])
    first, last = (Checkpoints(Path("run")).load(which)["agent"]["head.weight"] for which in (0, "final"))
    assert not torch.equal(first, last)


@pytest.mark.slow
def test_log_cosh_dqn(compiling):
    settings = (*SMALL["dqn"], compiling, "buffer=per", "agent.loss=huber", "total_steps=66")
    as_documented("log_cosh_dqn", *settings)
    train("huber", *settings, "compile=false")
    ours, huber = (rows(run, "learn/critic_loss")[0]["learn/critic_loss"] for run in ("run", "huber"))
    assert 0.75 * huber < ours < huber  # Log-cosh lies a little under Huber's loss everywhere.


@pytest.mark.slow
def test_curriculum(compiling, request):
    workers = 0 if "trace_only" in request.fixturenames else 2  # Workers would generate code.
    result = as_documented("curriculum", compiling, f"num_workers={workers}", "eval.process=false")
    assert result["status"] == "finished" and result["env_steps"] < 50_000 and result["eval_return"] >= -15
    assert [row["curriculum/reach"] for row in rows("run", "curriculum/reach")][:2] == [2, 3]
    assert rows("run", "train/length")[0]["train/length"] < 15


@pytest.mark.slow
def test_fine_tune(compiling):
    trained, tuned = script("fine_tune", *SMALL["ppo"], compiling, "total_steps=128")
    before, after = (rl.load_policy(run).module.actor for run in (trained, tuned))
    assert torch.equal(before[0].weight, after[0].weight)
    assert 0 < (before[2].weight - after[2].weight).abs().max() < 0.05
    assert "+env.kwargs.g=12" in json.loads((tuned / "provenance.json").read_text())["starts"][0]["overrides"]


@pytest.mark.slow
def test_one_file(compiling):
    (run,) = script("one_file", compiling, "agent.rollout_steps=128", "agent.epochs=4", "total_steps=8000")
    assert summary(run)["eval_return"] > -15  # Standing still earns -20 on average.


def test_rnd_trains_the_predictor_alone(compiling):
    as_documented("rnd_ppo", *SMALL["ppo"], compiling, "total_steps=400", "log.every=1", "eval.episodes=0")
    first, last = (Checkpoints(Path("run")).load(which)["agent"] for which in (0, "final"))
    assert torch.equal(first["random.weights.0"], last["random.weights.0"])
    errors = [row["learn/distillation_loss"] for row in rows("run", "learn/bonus")]
    assert errors[-1] < errors[0] / 2


@pytest.mark.slow
def test_lagrangian_multiplier_grows_only_above_the_limit(compiling):
    small = (compiling, "total_steps=3000", "log.every=1", "eval.episodes=0")
    small += ("agent.multiplier_rate=0.02",)  # A steady gradient moves Adam by its rate.
    for limit, wanted in ((-9, [0.02, 0.04, 0.06]), (1, [0, 0, 0])):
        shutil.rmtree("run", ignore_errors=True)
        as_documented("lagrangian_ppo", *small, f"agent.cost_limit={limit}")
        found = [row["learn/multiplier"] for row in rows("run", "learn/multiplier")]
        assert found == pytest.approx(wanted, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rnd_ppo", "lagrangian_ppo"])
def test_the_variants_of_ppo_resume_exactly(name):
    constant = ("agent.learning_rate_schedule=constant", "eval.episodes=0")
    whole = as_documented(name, *constant, "total_steps=8000")
    shutil.rmtree("run")
    as_documented(name, *constant, "total_steps=3000")
    parts = resume("run", "total_steps=8000")
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"), [("rnd", "agent.bonus_coef"), ("lagrangian", "agent.cost_limit")], ids=str
)
@pytest.mark.parametrize("on_axis", [False, True])
def test_the_variants_of_ppo_train_in_a_batch_as_alone(name, key, on_axis, monkeypatch, capsys):
    command = (f"--config-dir={ROOT / 'examples'}", f"experiment={name}", "total_steps=6000", "log.every=1")
    command += ("eval.episodes=0",)
    with monkeypatch.context() as patch:
        if on_axis:
            without_a_gpu(patch)
        sweep("sweep", *command, "hydra/launcher=batched", "compile=true", "seed=0,1", f"{key}=0.9,0.01")
    printed = capsys.readouterr().err
    assert "Training 4 jobs as one batch" in printed and "member by member" not in printed
    alone = train("alone", *command, f"compile={not on_axis}", "seed=1", f"{key}=0.01")
    assert curve("sweep/3") == [pytest.approx(row, rel=2e-3, abs=2e-4) for row in curve("alone")]
    assert on_axis or alone["weights_sha256"] == summary("sweep/3")["weights_sha256"]


WHOLE = ("compile=true", "eval.every=0", "eval.episodes=20")
PLAIN = (*WHOLE, "agent._target_=rl.agents.ppo.PPO")


@pytest.mark.slow
def test_rnd_finds_the_goal_that_ppo_gives_up_on():
    assert as_documented("rnd_ppo", *WHOLE)["eval_return"] > 90
    shutil.rmtree("run")
    assert as_documented("rnd_ppo", *PLAIN, "~agent.bonus_coef")["eval_return"] < 1


@pytest.mark.slow
def test_lagrangian_earns_the_most_that_the_limit_allows():
    result = as_documented("lagrangian_ppo", *WHOLE, "seed=15")
    costs = [row["train/cost_sum"] for row in rows("run", "train/cost_sum")[-3:]]
    assert sum(costs) / 3 == pytest.approx(25, abs=1)  # The cost of a single policy wanders more.
    most = (100 * result["eval/cost_sum"]) ** 0.5  # By Cauchy-Schwarz, over 100 steps.
    assert most - 1 < result["eval_return"] <= most
    shutil.rmtree("run")
    plain = as_documented("lagrangian_ppo", *PLAIN, "~agent.cost_limit", "~agent.multiplier_rate")
    assert plain["eval/cost_sum"] > 80
