"""python -m rl.report"""

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from rl.study import figures, tables
from rl.study.runs import grouped
from rl.study.statistics import Estimate
from rl.study.steps import choose_steps
from tests.commands import QUICK, ROOT, SMALL, refusal, run_here, slow, summary, sweep, train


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
    assert table[1]["Overrides"] == f"repeat={Path.cwd()}/runs/4 seed=0,1,2,3"  # No file makes `env=a`.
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
    copy(5, 0, epochs=2)
    row = reported()[1]
    assert (row["Runs"], row["Mean"], row["Mean low"]) == ("1", "5.0", "")
    assert row["Seeds left out"] == "1 (failed), 2 (unfinished), 3 (missing)"
    assert "counts only once" in capsys.readouterr().err
    assert all("2 (unfinished)" in Path(f"runs/report/table.{kind}").read_text() for kind in ("md", "tex"))


def test_runs_whose_configs_differ_are_not_averaged(copy):
    copy(1, 0), copy(2, 1, gamma=0.5, cited=False)
    assert [name for _, name, _ in rows_of()] == ["ppo agent.gamma=0.5", "ppo agent.gamma=0.98"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "holds no run"),
        (["--metric=eval/retrun"], "eval/return?"),
        (["--normalize=pendulum=3"], "ENV=LOW:HIGH"),
        slow(["--normalize=pendulum=0:3"], "is for rows across envs"),
        (["--normalize=pendulum=0:3", "--normalize=pendulum=0:4"], "two ranges"),
        (["--pool=agent.gama"], "agent.gamma?"),
        (["--step=-1"], "--step takes"),
        (["--step=9000"], "has no eval/return there"),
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
    assert band.high - band.value == pytest.approx([12.706, 1.5 * 12.706, 2 * 12.706], rel=1e-4)


def test_a_baseline_has_one_name_whatever_its_presets(copy):
    for env, preset in (("a", 3), ("b", 4)):
        copy(1, env=env, epochs=preset, cited=False), copy(2, env=env, epochs=9)
    assert [group.variant for group in grouped([Path("runs")])] == ["ppo", "ppo agent.epochs=9"] * 2


def rewrite(folder, name, change):
    content = (
        yaml.safe_load((folder / name).read_text())
        if name.endswith("yaml")
        else json.loads((folder / name).read_text())
    )
    change(content)
    (folder / name).write_text(yaml.safe_dump(content) if name.endswith("yaml") else json.dumps(content))


def rows_of(*pooled):
    return [
        (g.env, g.variant, [run.value("eval/return") for run in g.runs])
        for g in grouped([Path("runs")], pooled)
    ]


def test_runs_of_other_code_share_a_row_only_on_request(copy):
    def edit(record):
        record["starts"][0]["code"]["rl.agents.ppo"] = "edited"
        record["starts"][0]["started"] = "3000"

    def restart_idly(record):
        record["starts"].append(record["starts"][0] | {"code": {"rl.agents.ppo": "later"}, "idle": True})

    (
        copy(1, 0),
        rewrite(copy(2, 1), "provenance.json", restart_idly),
        rewrite(copy(3, 2), "provenance.json", edit),
    )
    assert rows_of() == [("pendulum", "ppo code=1", [1, 2]), ("pendulum", "ppo code=2", [3])]
    assert rows_of("code") == [("pendulum", "ppo", [1, 2, 3])]


def test_a_row_across_envs_has_one_version_of_the_code(copy):
    copy(1, env="a")
    rewrite(
        copy(2, env="b"), "provenance.json", lambda r: r["starts"][0]["code"].update({"rl.agents.ppo": "x"})
    )
    assert len({variant for _, variant, _ in rows_of()}) == 2


def test_one_seed_with_two_results_is_two_variants(copy):
    made = [copy(score, seed) for score, seed in ((1, 0), (2, 1), (8, 0), (9, 1))]
    assert [(name, scores) for _, name, scores in rows_of()] == [
        (f"ppo folder={place}", [score]) for place, score in enumerate((1, 2, 8, 9))
    ]
    for folder, parent in zip(made, "aabb", strict=True):
        Path("runs", parent).mkdir(exist_ok=True)
        shutil.move(folder, Path("runs", parent, folder.name))
    assert rows_of() == [("pendulum", "ppo folder=a", [1, 2]), ("pendulum", "ppo folder=b", [8, 9])]
    assert rows_of("folder") == [("pendulum", "ppo", [1, 8, 2, 9])]


def test_an_envs_arguments_and_the_ranks_keep_runs_apart_also_when_no_override_names_them(copy):
    copy(1, 0)
    rewrite(copy(2, 1), "config.yaml", lambda config: config["env"].update(kwargs={"g": 2}))
    rewrite(copy(3, 2), "provenance.json", lambda record: record.update(ranks=2))
    assert rows_of() == [
        ("pendulum", "ppo ranks=1", [1]),
        ("pendulum", "ppo ranks=2", [3]),
        ("pendulum env.kwargs.g=2", "ppo ranks=1", [2]),
    ]


def with_curve(folder, total_steps, every, points):
    lines = [
        {"env_steps": step, "train_seconds": step, "eval/return": score} for step, score in points.items()
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    rewrite(
        folder, "summary.json", lambda own: own.update(env_steps=max(points), eval_return=points[max(points)])
    )
    rewrite(
        folder,
        "config.yaml",
        lambda own: own.update(total_steps=total_steps, eval=own["eval"] | {"every": every}),
    )


def test_unequal_budgets_are_compared_at_a_common_step(copy):
    with_curve(copy(0, epochs=1), 500, 200, {230: 1, 410: 5, 520: 6})
    with_curve(copy(0, epochs=2), 1000, 200, {256: 2, 448: 3, 640: 7, 832: 8, 1024: 9})
    choose_steps(groups := grouped([Path("runs")]), "eval/return", None)
    table = tables.results(groups, "eval/return", {})
    assert [(row["Mean"].value, row["Env steps"]) for row in table] == [(5, 410), (3, 448)]
    assert tables.comparisons(groups, "eval/return", False)[0]["P(beats)"].value == 1


@pytest.mark.slow
def test_the_step_can_be_chosen_and_is_not_made_up(copy):
    with_curve(copy(0, epochs=1), 500, 200, {230: 1, 410: 5, 520: 6})
    with_curve(long := copy(0, epochs=2), 1000, 200, {256: 2, 448: 3, 640: 7, 832: 8, 1024: 9})
    assert [row["Mean"] for row in reported("--step=200")] == ["1.0", "2.0"]
    with_curve(long, 1000, 0, {1024: 9})
    assert "unequal budgets" in refusal(reported)
    assert [row["Mean"] for row in reported("--step=final")] == ["6.0", "9.0"]
    assert reported("--step=final", "--lower-is-better", name="comparisons")[0]["P(beats)"] == "1.0"


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        ([(0.0017,)], ["0.00170"]),
        ([(1.7e-9, 1.2e-9, 2.2e-9)], ["1.70e-9 [1.20e-9, 2.20e-9]"]),
        ([(0.99913, 0.9991, 0.99916)], ["0.999130 [0.999100, 0.999160]"]),
        ([(1.0, 0.292, 1.0), (0.0, 0.0, 0.708)], ["1.00 [0.29, 1.00]", "0.000 [0.000, 0.708]"]),
        ([(1000.25,), (1000.5,)], ["1000.2", "1000.5"]),
        ([(-183.42, -250.0, -116.84), (0.0,)], ["-183 [-250, -117]", "0"]),
    ],
)
def test_numbers_keep_their_digits(cells, texts):
    table = [{"Env": "a", "Mean": Estimate(*cell)} for cell in cells]
    assert tables.markdown(table).splitlines()[2:] == [f"| a | {text} |" for text in texts]
    assert "e-" not in tables.latex(table)


@pytest.mark.slow
def test_the_overrides_give_the_table_again_also_after_a_file_has_changed():
    Path("mine/experiment").mkdir(parents=True)
    file = Path("mine/experiment/own.yaml")
    file.write_text("# @package _global_\nagent: {gamma: 0.5}\nnet: {hidden: [4]}\nlog: {every: 30}\n")
    settings = ("--config-dir=mine", "experiment=own", *SMALL["ppo"], "eval.every=64", "eval.max_steps=9")
    sweep(
        "runs",
        *settings,
        "total_steps=64,192",
        "seed=0,1",
        "log.info=[cost]",
        "env=gym",
        "env.id=tests.metrics.own_envs:Errands-v0",
    )
    file.write_text("# @package _global_\nagent: {gamma: 0.9}\nenv: {kwargs: {max_episode_steps: 2}}\n")
    before = reported()
    for place, row in enumerate(before):
        assert "log.info=[cost]" in row["Overrides"]
        words = shlex.split(row["Overrides"])
        run_here("train.py", "-m", *words, "logger=none", f"hydra.sweep.dir=again/{place}")
    for metric in ("eval/return", "learn/entropy"):
        run_here("rl.report", "again", "--output=runs/report", f"--metric={metric}")
        again = [(row["Mean"], row["Env steps"]) for row in read("table")]
        assert again == [(row["Mean"], row["Env steps"]) for row in reported(f"--metric={metric}")]


def test_runs_of_the_first_release_are_reported():
    groups = grouped([ROOT / "tests/data/format-1"])
    assert [len(group.runs) for group in groups] == [1] * len(list(ROOT.glob("tests/data/format-1/*/")))
