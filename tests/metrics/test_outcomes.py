"""Success rates, `log.info` and further evaluation envs, from the env to the report."""

import csv
import json
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl.training.scoring import Scorer
from rl.vec.host import HostEnvs
from tests.commands import SMALL, probe, refusal, resume, rows, run_here, slow, sweep, train
from tests.metrics.own_envs import Errands, Race, own_env, own_vector
from tests.rollouts import AGENTS, CPU, Trial

SHORT = (*SMALL["ppo"], "total_steps=200", "log.every=60", "eval.episodes=12")
ERRANDS = (*SHORT, *own_env("Errands"))
FURTHER = ("+eval.envs.odd.kwargs.lengths=[5]", "+eval.envs.even.kwargs.lengths=[4]")


@pytest.mark.parametrize(
    "vec",
    [
        own_env("Errands"),
        slow([*own_env("Errands"), "vec=thread"]),
        slow([*own_env("Errands"), "vec=subproc", "num_workers=2"]),
        slow(own_vector("vector", mode="NextStep")),
        own_vector("vector", mode="SameStep", ending="truncated"),
        slow(own_vector("vector", mode="Disabled")),
    ],
)
def test_an_outcome_is_of_the_last_step_and_of_the_episodes_that_have_it(vec, capsys):
    result = train("run", *SHORT, *vec, "log.info=[cost,deep.twice]")
    for kind in ("train", "eval"):
        for row in (found := rows("run", f"{kind}/return")):  # Episodes pay 2 and fail, or pay 3 and succeed.
            assert row[f"{kind}/success_rate"] == pytest.approx(row[f"{kind}/return"] - 2)
            assert row[f"{kind}/deep.twice"] == pytest.approx(2 * row[f"{kind}/return"])
            assert 0 < row[f"{kind}/success_rate"] < 1
            assert row[f"{kind}/cost"] == 3
        assert result[f"{kind}/success_rate"] == found[-1][f"{kind}/success_rate"]
    assert f"success_rate {result['eval/success_rate']:.3g}, cost 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["log.info=[cost]", "+env.kwargs.cost=dear"], "info['cost']"),
        slow(["log.info=[return]"], "names another metric"),
        (["+eval.envs.other.id=CartPole-v1"], "eval.envs.other has another observation_space"),
        slow(["+eval.envs.other.kwargs.lenghts=[4]"], "lenghts"),
        slow(["+eval.envs.other.lengths=[4]"], "+eval.envs.other.kwargs.lengths"),
        slow(["eval.video=true"], "render_mode"),
    ],
)
def test_refusals(overrides, words):
    assert words in refusal(train, "run", *ERRANDS, *overrides)


@pytest.mark.slow
def test_further_envs_and_a_changed_env_are_scored_without_touching_training(capsys):
    plain, result = train("plain", *ERRANDS), train("run", *ERRANDS, *FURTHER)
    capsys.readouterr()
    assert (result["weights_sha256"], result["eval_return"]) == (
        plain["weights_sha256"],
        plain["eval_return"],
    )
    wanted = {"odd/return": 5, "odd/success_rate": 1, "even/return": 4, "even/success_rate": 0}
    for found in (result, rows("run", "eval/return")[-1]):
        assert {name: found[f"eval/{name}"] for name in wanted} == wanted
    run_here("rl.evaluate", "run", "env.kwargs.lengths=[7]", "--json", "--episodes=3")
    scored = json.loads(capsys.readouterr().out)
    assert (scored["returns"], scored["success_rate"]) == ([7, 7, 7], 1)
    assert "Only a key of env" in refusal(run_here, "rl.evaluate", "run", "agent.gamma=0.5")
    assert "observation_space" in refusal(run_here, "rl.evaluate", "run", "env.id=CartPole-v1")


def table(name):
    return list(csv.DictReader(Path("runs/report", f"{name}.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_report_tabulates_any_metric():
    results = [train(f"runs/{seed}", *ERRANDS, *FURTHER, f"seed={seed}") for seed in range(2)]
    run_here("rl.report", "runs", "--metric", "eval/success_rate")
    mean = sum(result["eval/success_rate"] for result in results) / 2
    assert float(table("table")[0]["Mean"]) == pytest.approx(mean)
    (row,) = table("metrics")
    found = [float(row[f"eval/{name}"]) for name in ("return", "odd/return", "even/success_rate")]
    assert found == pytest.approx([2 + mean, 5, 0])
    assert "Did you mean eval/success_rate" in refusal(
        run_here, "rl.report", "runs", "--metric", "eval/success"
    )


@pytest.mark.slow
def test_a_search_can_minimise_an_info_value():
    search = (
        "metric=eval/cost",
        "direction=minimize",
        "n_trials=5",
        "seeds=[0]",
        "fresh_seeds=[1]",
        "sampler=random",
    )
    settings = (f"hydra.sweeper.{setting}" for setting in search)
    sweep(
        "runs",
        *ERRANDS,
        "log.info=[cost]",
        "hydra/sweeper=optuna",
        *settings,
        "+env.kwargs.cost=interval(1,9)",
    )
    costs = {
        path.parts[1:3]: json.loads(path.read_text())["eval/cost"]
        for path in Path("runs").rglob("summary.json")
    }
    (won,) = (cost for (kind, _), cost in costs.items() if kind == "winner")
    assert won == pytest.approx(min(costs.values()))
    assert won < max(costs.values()) - 1


def events(folder):
    return EventAccumulator(f"{folder}/tensorboard").Reload()


def test_tensorboard_has_each_row_once_also_after_a_resume():
    train("run", *ERRANDS, "logger=tensorboard")
    resume("run", "total_steps=400")
    read = events("run")
    for name in ("train/return", "eval/success_rate"):
        wanted = rows("run", name)
        assert [event.step for event in read.Scalars(name)] == [row["env_steps"] for row in wanted]
        assert [event.value for event in read.Scalars(name)] == pytest.approx([row[name] for row in wanted])
    assert b"rollout_steps: 16" in read.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_each_evaluation_leaves_a_clip_without_a_display(apart, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    overrides = *SHORT, "env=cartpole", "eval.episodes=1", "eval.every=120", f"eval.process={apart}"
    result = train("run", *overrides, "eval.video=true", "logger=tensorboard")
    scored, clips = rows("run", "eval/return"), sorted(Path("run/videos").iterdir())
    assert [clip.name for clip in clips] == [f"step-{row['env_steps']:012d}.mp4" for row in scored]
    with imageio.get_reader(clips[-1]) as video:
        assert video.count_frames() == scored[-1]["eval/length"] + 1
    assert [image.step for image in events("run").Images("eval/video")] == [
        row["env_steps"] for row in scored
    ]
    assert not apart or result["weights_sha256"] == train("plain", *overrides)["weights_sha256"]


def test_staggered_first_episodes_are_not_counted():
    train(
        "run",
        *SHORT,
        "env=pendulum",
        "vec=gpu",
        "vec.num_envs=8",
        "agent.rollout_steps=64",
        "total_steps=4000",
        "agent.minibatch_size=512",
    )
    assert {row["train/length"] for row in rows("run", "train/length")} == {200}


@pytest.mark.slow
def test_an_env_with_no_success_key_has_no_rate():
    assert not [key for key in train("run", *SHORT, *probe("Clock")) if "success" in key]


def scored(make, max_steps=9, keys=()):
    trial = Trial(AGENTS["ppo"], make)
    scorer = Scorer(
        partial(HostEnvs, make, CPU, "sync", 4), trial.agent.policy, list(range(8)), max_steps, keys
    )
    return scorer.episodes(trial.agent.policy.state_dict()).means


def test_a_cut_off_episode_counts_with_its_info_at_the_cut():
    assert scored(partial(Errands, [5]), 2, ["cost"])["cost"] == -100


def test_a_teams_outcome_has_each_agents_own_last_step():
    means = scored(Race, keys=["stats.time"])
    assert (means["success_rate"], means["stats.time"]) == (0.5, 3)
