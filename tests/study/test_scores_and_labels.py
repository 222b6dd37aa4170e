"""`score` and `label`, in the best policy, sweeps, the search and the report."""

import csv
import shlex
from pathlib import Path

import gymnasium
import pytest

import rl
from rl.core.score import Scoring
from tests.commands import SMALL, refusal, resume, rows, run_here, slow, summary, sweep, train


class Effort(gymnasium.Wrapper):
    def __init__(self, price=1.0):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=5))
        self.price = price

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"cost": self.price * (1 + abs(float(action[0])))}


gymnasium.register("Effort-v0", lambda **keys: Effort(**keys))
SHORT = (*SMALL["ppo"], "env=gym", f"env.id={__name__}:Effort-v0", "total_steps=50", "log.info_sum=[cost]")
COST = ("score.metric=eval/cost_sum", "score.lower_is_better=true")


def table(name):
    return list(csv.DictReader(Path("runs/report", f"{name}.csv").read_text().splitlines()))


@pytest.mark.parametrize("lower", [True, slow(False)])
def test_the_best_policy_follows_the_score(lower):
    command = (*SHORT, COST[0], f"score.lower_is_better={lower}", "eval.every=50", "agent.learning_rate=0.01")
    train("run", *command, "total_steps=150")
    result, scored = resume("run", "total_steps=300"), rows("run", "eval/return")
    ranked = sorted(scored, key=lambda row: row["eval/cost_sum"])
    best = ranked[0 if lower else -1]
    assert ranked[0]["eval/cost_sum"] < ranked[-1]["eval/cost_sum"]
    assert rl.load_policy("run", "best").env_steps == best["env_steps"]
    assert (result["best_score"], result["best_eval_return"]) == (best["eval/cost_sum"], best["eval/return"])
    assert result["score"] == scored[-1]["eval/cost_sum"]
    assert "score.metric" in refusal(resume, "run", "total_steps=400", "score.metric=eval/return")


def test_the_higher_return_breaks_a_tie():
    evaluations = [{"eval/cost": cost, "eval/return": paid} for cost, paid in ((0, 1), (0, 2), (1, 9))]
    assert max(evaluations, key=Scoring("eval/cost", lower_is_better=True).merit) == evaluations[1]


@pytest.mark.slow
def test_a_score_that_never_came_leaves_no_best_policy(capsys):
    result = train("run", *SHORT, "score.metric=eval/success_rate")
    assert (result["status"], result["score"], result["best_score"]) == ("finished", None, None)
    assert "no best policy" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        slow(["score.metric=eval/cost"], "Did you mean eval/cost_sum"),
        (["score.metric=train/return"], "an evaluation's metric"),
        slow(["score=eval/return"], "is a section"),
        slow(["score.lower_is_better=yes"], "score.lower_is_better"),
        slow([*COST, "eval.episodes=0"], "needs evaluation"),
        slow(["label=[a,b]"], "one line of text"),
        slow(["label=' '"], "one line of text"),
    ],
)
def test_refusals(overrides, words):
    assert words in refusal(train, "run", *SHORT, *overrides)


@pytest.mark.slow
def test_a_search_follows_the_score():
    search = ("n_trials=4", "seeds=[0]", "fresh_seeds=[1]", "sampler=random")
    command = (*SHORT, *COST, "hydra/sweeper=optuna", *(f"hydra.sweeper.{key}" for key in search))
    command += ("+env.kwargs.price=interval(1.0,9.0)",)
    sweep("runs", *command)
    costs = [summary(f"runs/trials/{trial}/seed0")["eval/cost_sum"] for trial in range(4)]
    assert [path.name for path in Path("runs/winner").iterdir()] == [f"trial{costs.index(min(costs))}"]
    assert "contradicts" in refusal(sweep, "other", *command, "hydra.sweeper.direction=maximize")


@pytest.mark.slow
def test_a_report_names_variants_by_label_and_ranks_them_by_the_score(capsys):
    labels = {"PPO (ours), λ=1": "agent.log_std_init=0", "baseline": "agent.log_std_init=1"}
    for place, (label, key) in enumerate(labels.items()):
        train(f"runs/{place}", *SHORT, *COST, f"label={label}", key, "eval.stochastic=true")
    run_here("rl.report", "runs")
    assert "Values of eval/cost_sum, where lower is better" in capsys.readouterr().out
    ours, baseline = table("table")
    assert [ours["Variant"], baseline["Variant"]] == list(labels)
    assert float(ours["Mean"]) == summary("runs/0")["eval/cost_sum"] < float(baseline["Mean"])
    assert float(table("comparisons")[0]["P(beats)"]) == 1


@pytest.mark.slow
def test_labels_separate_rows_and_never_merge_them():
    sweep("runs/a", *SHORT, "label=one,2", "seed=0,1")
    train("runs/b", *SHORT, "label=one", "agent.gamma=0.5")
    train("runs/c", *SHORT, "label=lr ${agent.learning_rate}, again")
    run_here("rl.report", "runs")
    found = {row["Variant"]: row for row in table("table")}
    wanted = {"2": "2", "one agent.gamma=0.5": "1", "one agent.gamma=0.99": "2", "lr 0.0003, again": "1"}
    assert {name: row["Runs"] for name, row in found.items()} == wanted
    assert "label=one" in shlex.split(found["one agent.gamma=0.5"]["Overrides"])
    run_here("rl.report", "runs", "--pool", "label")
    assert len(table("table")) == 2


@pytest.mark.slow
def test_a_report_asks_where_the_runs_scores_disagree(capsys):
    train("runs/a", *SHORT, *COST)
    train("runs/b", *SHORT)
    assert "Choose with --metric" in refusal(run_here, "rl.report", "runs")
    for flags, lower in (([], True), (["--no-lower-is-better"], False)):
        capsys.readouterr()
        run_here("rl.report", "runs", "--metric", "eval/cost_sum", *flags)
        assert ("lower is better" in capsys.readouterr().out) == lower
    train("runs/c", *SHORT, COST[0])
    assert "Give --lower-is-better" in refusal(run_here, "rl.report", "runs", "--metric", "eval/cost_sum")
