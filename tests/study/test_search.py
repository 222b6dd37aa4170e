"""hydra/sweeper=optuna"""

import json
import os
import shutil
import statistics
from pathlib import Path

import optuna
import pytest
from omegaconf import OmegaConf

from rl.study.runs import grouped
from rl.study.search import Settings, _goes_on, _next_trials
from rl.study.sweep import Outcome
from tests.commands import QUICK, ROOT, SMALL, probe, refusal, run_here, summary, sweep, train

SEARCH = ("hydra/sweeper=optuna", "hydra.sweeper.seeds=[7,8]", "hydra.sweeper.fresh_seeds=[1]")
SEARCH += (*SMALL["ppo"], "total_steps=64", "eval.max_steps=9", "hydra.sweeper.startup_trials=1")


def trials(folder):
    return optuna.load_study(study_name="search", storage=f"sqlite:///{folder}/study.db").trials


@pytest.mark.slow
def test_trials_are_scored_pruned_and_survive_a_crash_and_the_winner_is_an_experiment():
    space = ("agent.learning_rate=tag(log,interval(1e-4,0.1))", "agent.epochs=int(interval(1,2))")
    space += ("agent.gamma=choice(0.9,0.95,7)", "net.hidden=[4],[4,4]")
    sweep("search", *SEARCH, *space, "hydra.sweeper.n_trials=8", "hydra.sweeper.sampler=random")
    found = trials("search")
    assert {trial.state.name for trial in found} == {"COMPLETE", "PRUNED", "FAIL"}
    for trial in found:
        scores = [
            summary(path)["eval_return"] for path in sorted(Path().glob(f"search/trials/{trial.number}/*"))
        ]
        assert len(scores) == {"COMPLETE": 2, "PRUNED": 1, "FAIL": 0}[trial.state.name]
        assert trial.value == (statistics.fmean(scores) if scores else None)
        assert (trial.params["agent.gamma"] == "7") == (not scores)
        assert type(trial.params["agent.epochs"]) is int
    best = max((trial for trial in found if trial.state.name == "COMPLETE"), key=lambda trial: trial.value)
    assert [[run.seed for run in group.runs] for group in grouped([Path("search")])] == [[1]]
    run_here(
        "train.py", "--config-dir=search", "experiment=best", "logger=none", "seed=1", "hydra.run.dir=again"
    )
    assert (
        summary("again")["weights_sha256"]
        == summary(f"search/winner/trial{best.number}/seed1")["weights_sha256"]
    )


@pytest.mark.slow
def test_an_interrupted_study_goes_on_as_an_unbroken_one():
    stopping = probe("Signalling", inner="Pendulum-v1", at=5, once="sent", pid=os.getpid())
    settings = (*SEARCH, *stopping, "agent.learning_rate=interval(1e-4,0.1)")
    Path("sent").touch()
    sweep("whole", *settings, "hydra.sweeper.n_trials=3")
    sweep("cut", *settings, "hydra.sweeper.n_trials=1")
    Path("sent").unlink()
    with pytest.raises(SystemExit, match="143"):
        sweep("cut", *settings, "hydra.sweeper.n_trials=3")
    assert "has other ranges" in refusal(sweep, "cut", *settings, "agent.learning_rate=interval(1e-4,0.2)")
    sweep("cut", *settings, "hydra.sweeper.n_trials=3")
    assert [(t.params, t.value) for t in trials("cut")] == [(t.params, t.value) for t in trials("whole")]
    assert len({trial.params["agent.learning_rate"] for trial in trials("cut")}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "nothing to search"),
        (("agent.gamma=interval(0,1)", "seed=1"), "hydra.sweeper.seeds"),
        (("agent.gamma=interval(0,1)", "hydra.sweeper.fresh_seeds=[8]"), "must all differ"),
        (("agent.gamma=tag(log,interval(0,1))",), "is no range"),
        (("agent.gama=interval(0,1)",), "Did you mean agent.gamma"),
        (("agent.gamma=interval(2,3)", "hydra.sweeper.n_trials=2"), "No trial finished"),
    ],
)
def test_a_bad_search_is_refused(overrides, message):
    assert message in refusal(sweep, "search", *SEARCH, *overrides)


@pytest.mark.slow
def test_the_ready_made_search():
    small = ("hydra.sweeper.n_trials=1", "hydra.sweeper.seeds=[7]", "hydra.sweeper.fresh_seeds=[1]")
    run_here("train.py", "sweep=ppo_search", "env=cartpole", *QUICK, *small, "total_steps=1")
    (trial,) = trials("runs/ppo_search_cartpole")
    assert 1e-4 <= trial.params["agent.learning_rate"] <= 1e-2
    assert Path("runs/ppo_search_cartpole/experiment/best.yaml").exists()


def test_a_study_of_the_first_format_goes_on():
    shutil.unpack_archive(ROOT / "tests/data/study-1.zip", "search")
    before = trials("search")
    overrides = json.loads(Path("search/sweep.json").read_text())["jobs"]["trials/0/seed7"]
    fixed = [override for override in overrides if not override.startswith(("seed=", "agent.gamma="))]
    sweep("search", *SEARCH, *fixed, "agent.gamma=interval(0.9,1)", "hydra.sweeper.n_trials=2")
    assert (trials("search")[:1], len(trials("search"))) == (before, 2)


@pytest.mark.slow
def test_every_experiment_file_runs():
    for path in sorted((ROOT / "conf/experiment").glob("*.yaml")):
        small = ("total_steps=1", "eval.max_steps=1", "vec.num_envs=8", "agent.rollout_steps=128")
        assert train(path.stem, f"experiment={path.stem}", *small)["status"] == "finished"


@pytest.mark.slow
def test_a_search_lifts_a_poor_config():
    poor = ("eval.every=0", "eval.episodes=100", "eval.num_envs=50", "checkpoint.every=0", "vec.num_envs=8")
    poor += ("agent.epochs=6",)
    assert train("poor", *poor, "agent.learning_rate=1e-5", "agent.minibatch_size=1600")["eval_return"] < -800
    # A minibatch of 2,000 is more than a rollout, and so crashes its trial.
    space = (
        "agent.learning_rate=tag(log,interval(1e-5,1e-2))",
        "agent.minibatch_size=choice(200,400,1600,2000)",
    )
    sizes = ("hydra.sweeper.n_trials=9", "hydra.sweeper.seeds=[100,101]", "hydra.sweeper.startup_trials=3")
    sizes += ("hydra.sweeper.fresh_seeds=[5,6,7,8,9]",)
    sweep("search", "hydra/sweeper=optuna", *poor, *space, *sizes)
    fresh = [summary(path)["eval_return"] for path in sorted(Path().glob("search/winner/*/*"))]
    print(summary("poor"), [(t.state.name, t.value, t.params) for t in trials("search")], fresh)
    assert {trial.state.name for trial in trials("search")} == {"COMPLETE", "PRUNED", "FAIL"}
    assert (len(fresh), statistics.fmean(fresh) >= -200) == (5, True)


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_a_lucky_first_seed_does_not_save_a_trial_from_pruning(direction, sign):
    study, seeds = optuna.create_study(direction=direction), OmegaConf.create([0, 1, 2, 3])
    settings = Settings(9, 1, seeds, OmegaConf.create([9]), "tpe", 0, 2, True, direction=direction)

    def seeds_run(*returns):
        trial, scores = study.ask(), []
        all(_goes_on(trial, Outcome(Path(), [], sign * score, None), scores, settings) for score in returns)
        return len(scores)

    assert [seeds_run(*[score] * 4) for score in (150, 50)] == [4, 4]  # The first two are never pruned.
    assert seeds_run(101, -1000, -1000, -1000) == 2
    assert (seeds_run(99, 500, 500, 500), seeds_run(200, 0, 100, 0)) == (1, 4)


def test_the_sampler_leaves_a_region_that_crashes():
    """The score rises towards the edge of that region, which makes it tempting."""
    study, space = (
        optuna.create_study(direction="maximize"),
        {"x": optuna.distributions.FloatDistribution(0, 1)},
    )
    settings = Settings(40, 1, OmegaConf.create([0]), OmegaConf.create([1]), "tpe", 0, 5, False)
    while batch := _next_trials(study, space, settings):
        x = batch[0].params["x"]
        study.tell(batch[0], *((x,) if x < 0.6 else (None, optuna.trial.TrialState.FAIL)))
    assert sum(trial.value is None for trial in study.trials[20:]) <= 10
    assert study.best_value > 0.57
