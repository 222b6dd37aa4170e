"""python -m rl.report"""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from rl.study import figures, statistics
from rl.study.runs import grouped
from tests.commands import QUICK, ROOT, SMALL, refusal, run_here, summary, train


def test_the_statistics_agree_with_rliable():
    from rliable import library, metrics

    random = np.random.default_rng(0)
    one, other = random.normal([0, 5, 1], [1, 3, 0.2], (2, 7, 3)).round(1)  # [run, env], with ties.
    np.random.seed(0)

    def aggregates(scores):
        return np.array([metrics.aggregate_mean(scores), metrics.aggregate_iqm(scores)])

    points, ends = library.get_interval_estimates({"x": one}, aggregates, reps=2000)
    for place, statistic in enumerate((statistics.mean, statistics.interquartile_mean)):
        value, *interval = statistics.estimate(statistic, list(one.T))
        assert value == pytest.approx(points["x"][place], abs=1e-12)
        assert interval == pytest.approx(ends["x"][:, place], abs=0.06 * np.ptp(interval))
    points, ends = library.get_interval_estimates(
        {"x": (one, other)}, metrics.probability_of_improvement, reps=300
    )
    value, *interval = statistics.estimate(statistics.probability_of_improvement, [*one.T, *other.T])
    assert value == pytest.approx(points["x"], abs=1e-12)
    assert interval == pytest.approx(ends["x"][:, 0], abs=0.15 * np.ptp(interval))


def test_each_env_weighs_the_same_and_one_run_has_no_interval():
    envs = np.zeros(6), np.array([10.0, 10])
    assert (statistics.mean(*envs), statistics.interquartile_mean(*envs)) == (5, 5)
    assert np.isnan(statistics.estimate(statistics.mean, [np.ones(1)]).low)


@pytest.fixture
def copy(finished_run):
    """Copies of a real run, with other settings and scores."""

    def made(score, seed=0, env="pendulum", status="finished", cited=True, **settings):
        folder = shutil.copytree(finished_run, Path("runs", str(len(list(Path().glob("runs/*"))))))
        config, record = (
            yaml.safe_load((folder / name).read_text()) for name in ("config.yaml", "provenance.json")
        )
        config |= {"seed": seed, "agent": config["agent"] | settings, "env": config["env"] | {"id": env}}
        record["choices"]["env"] = env
        record["starts"][0]["overrides"] = [
            f"env={env}",
            *(f"agent.{k}={v}" for k, v in settings.items() if cited),
        ]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "provenance.json").write_text(json.dumps(record))
        (folder / "summary.json").write_text(
            json.dumps(summary(folder) | {"eval_return": score, "status": status})
        )
        return folder

    return made


def reported(*arguments, name="table"):
    run_here("rl.report", "runs", *arguments)
    return read(name)


def read(name):
    return list(csv.DictReader(Path(f"runs/report/{name}.csv").read_text().splitlines()))


@pytest.mark.slow
def test_the_table_across_envs_and_the_comparisons(copy):
    scores = {
        ("a", 1): [0, 1, 2, 13],
        ("a", 2): [1, 3, 4, 20],
        ("b", 1): [50] * 4,
        ("b", 2): [0, 0, 100, 100],
    }
    for (env, epochs), each in scores.items():
        for seed, score in enumerate(each):
            copy(score, seed, env, epochs=epochs)
    table = reported("--normalize=b=0:200")
    assert [(row["Env"][:3], row["Variant"], float(row["Mean"]), float(row["IQM"])) for row in table] == [
        ("a", "ppo agent.epochs=1", 4, 1.5),
        ("a", "ppo agent.epochs=2", 7, 3.5),
        ("b", "ppo agent.epochs=1", 50, 50),
        ("b", "ppo agent.epochs=2", 50, 50),
        ("all", "ppo agent.epochs=1", pytest.approx((0.2 + 0.25) / 2), pytest.approx((0.1 + 3 * 0.25) / 4)),
        (
            "all",
            "ppo agent.epochs=2",
            pytest.approx((0.35 + 0.25) / 2),
            pytest.approx((0.05 + 0.15 + 0.2 + 0.5) / 4),
        ),
    ]
    assert table[1]["Overrides"] == "env=a agent.epochs=2 seed=0,1,2,3"
    assert [float(row["P(beats)"]) for row in read("comparisons")] == [4.5 / 16, 0.5, (4.5 / 16 + 0.5) / 2]
    for name, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        assert all(
            Path(f"runs/report/{axis}.{name}").read_bytes().startswith(start) for axis in ("steps", "time")
        )


@pytest.mark.slow
def test_a_rows_overrides_repeat_it_also_after_a_repeat_and_a_resume():
    train(
        "first",
        *SMALL["ppo"],
        "total_steps=64",
        "+env.kwargs.g=5",
        "net.hidden=[4,4]",
        "agent.learning_rate_schedule=constant",
    )
    run_here("train.py", "repeat=first", "seed=1", "agent.gamma=0.5", "hydra.run.dir=runs/second")
    run_here("train.py", "resume=runs/second", "total_steps=128")
    run_here("train.py", *shlex.split(reported()[0]["Overrides"]), QUICK[0], "hydra.run.dir=again")
    assert summary("again")["weights_sha256"] == summary("runs/second")["weights_sha256"]


def test_no_seed_is_dropped_in_silence_and_half_a_line_is_survived(copy, capsys):
    for seed in range(4):
        folder = copy(seed, seed, epochs=1)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 7')
    copy(5, 0, epochs=2), copy(None, 1, status="failed", epochs=2), copy(None, 2, status="running", epochs=2)
    copy(99, 0, epochs=2)
    row = reported()[1]
    assert (row["Runs"], row["Mean"], row["Mean low"]) == ("1", "5.0", "")
    assert row["Seeds left out"] == "1 (failed), 2 (unfinished), 3 (missing)"
    assert "counts only once" in capsys.readouterr().err
    assert all("2 (unfinished)" in Path(f"runs/report/table.{kind}").read_text() for kind in ("md", "tex"))


def test_runs_whose_configs_differ_are_not_averaged(copy):
    copy(1, 0), copy(2, 1, gamma=0.5, cited=False)
    assert "agent.gamma is 0.98 and 0.5" in refusal(reported)
    assert not Path("runs/report").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "holds no run"),
        (["--metric=eval/retrun"], "eval/return?"),
        (["--normalize=pendulum=3"], "ENV=LOW:HIGH"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, copy):
    copy(1)
    assert message in refusal(reported, *arguments)


def test_names_stay_text(copy):
    name = "=a_b 5% & $x^$ {#}"
    copy(1, env=name, optimizer="_$y_$"), copy(2, env=name, optimizer="|")
    assert reported()[0]["Env"] == f"'{name}"
    assert r"=a\_b 5\% \& \$x\textasciicircum{}\$ \{\#\} & ppo" in Path("runs/report/table.tex").read_text()
    assert r"ppo agent.optimizer=\| |" in Path("runs/report/table.md").read_text()
    figure = figures.figures(grouped([Path("runs")]), "eval/return")["steps"]  # As maths, neither would draw.
    texts = [figure.axes[0].title, *figure.legends[0].texts]
    assert [text.get_text() for text in texts] == [name, "ppo agent.optimizer=_$y_$", "ppo agent.optimizer=|"]


def test_a_curve_is_the_mean_where_all_runs_have_data():
    runs = [
        [{"x": x, "y": y} for x, y in points] for points in ([(0, 0), (10, 10), (20, 0)], [(12, 4), (2, 4)])
    ]
    grid, band = figures.curve(runs, "x", "y")
    assert (grid.tolist(), band.value.tolist()) == ([2, 7, 12], [3, 5.5, 6])
    assert (band.low.tolist(), band.high.tolist()) == ([2, 4, 4], [4, 7, 8])


def test_a_baseline_has_one_name_whatever_its_presets(copy):
    for env, preset in (("a", 3), ("b", 4)):
        copy(1, env=env, epochs=preset, cited=False), copy(2, env=env, epochs=9)
    assert [group.variant for group in grouped([Path("runs")])] == ["ppo", "ppo agent.epochs=9"] * 2


def test_runs_of_the_first_release_are_reported():
    groups = grouped([ROOT / "tests/data/format-1"])
    assert [len(group.runs) for group in groups] == [1] * len(list(ROOT.glob("tests/data/format-1/*/")))
