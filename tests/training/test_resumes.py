"""A resume harms no stored run, and says when it is not exact. No checkpoint stands in for another."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import rl
from rl.core.errors import ManyfoldError
from rl.runs.code_changes import code_hashes
from rl.runs.folder import final_value, read_rows
from tests.commands import QUICK, SMALL, curve, refusal, resume, run_here, slow, summary, train
from tests.training.test_checkpoints import contents, newest

TINY = (*QUICK, *SMALL["ppo"], "total_steps=64", "eval.max_steps=2")


@pytest.fixture
def run(finished_run):
    return shutil.copytree(finished_run, Path("run"))


def record(folder):
    return json.loads(Path(folder, "provenance.json").read_text())


@pytest.mark.slow
def test_a_resume_into_another_folder_goes_on_in_a_copy(run, monkeypatch, capsys):
    before, words = contents(run), ("total_steps=700", "hydra.run.dir=copy")
    resume(run, *words)
    assert contents(run) == before
    assert record("copy")["copied_from"]["id"] == record(run)["id"] != record("copy")["id"]
    assert "already holds a run" in refusal(resume, run, *words)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    resume(run, *words)
    assert "This run has finished" in capsys.readouterr().err and contents(run) == before
    assert resume(run, "total_steps=700")["weights_sha256"] == summary("copy")["weights_sha256"]
    assert curve("copy") == curve(run) and summary("copy")["exact"]


@pytest.mark.slow
@pytest.mark.parametrize("words", [("total_steps=700,800",), ("total_steps=700", "hydra.sweep.dir=runs/own")])
def test_a_sweeps_resumes_get_copies_where_they_must(run, words):
    before = contents(run)
    run_here("train.py", "-m", "resume=run", *words)
    assert contents(run) == before
    ends = [summary(job.parent)["env_steps"] for job in sorted(Path("runs").glob("*/*/summary.json"))]
    assert ends == [704, 828][: len(ends)] and len(ends) == len(words[0].split(","))


@pytest.mark.parametrize(
    ("harm", "message"),
    [(lambda path: path.write_bytes(b"PK"), "is damaged"), slow(Path.unlink, "is missing")],
)
def test_no_earlier_checkpoint_stands_in_for_the_final_one(run, harm, message):
    wanted = summary(run)["weights_sha256"]
    harm(newest(run))
    with pytest.raises(ManyfoldError, match=f"640.ckpt,? {message}.*another policy: best, 448, 256"):
        rl.load_policy(run)
    assert message in refusal(run_here, "rl.export", run)
    assert message in refusal(train, "warm", *TINY, "init_from=run")
    assert rl.load_policy(run, 448).env_steps == 448
    assert resume(run)["weights_sha256"] == wanted


@pytest.mark.slow
def test_a_run_that_was_killed_before_it_saved_has_no_final_policy():
    train("run", *TINY)
    newest(Path("run")).unlink()
    Path("run/summary.json").write_text('{"status": "running", "env_steps": 0}')
    with pytest.raises(ManyfoldError, match="saved nothing since it began to train"):
        rl.load_policy("run")
    assert rl.load_policy("run", 0).env_steps == 0


def test_lost_rows_are_never_passed_over(run):
    first, *others = (path := run / "metrics.jsonl").read_text().splitlines(keepends=True)
    path.write_text(first[:9] + "\n" + "".join(others))
    with pytest.raises(ManyfoldError, match=r"Line 1 of run.metrics.jsonl is damaged"):
        read_rows(run)
    path.write_text(first + others[0][:9])
    with pytest.raises(ManyfoldError, match="final eval/length is lost"):
        final_value(run, summary(run), "eval/length")
    assert resume(run, "total_steps=700")["inexact"] == "metrics.jsonl has been damaged or edited"
    assert read_rows(run)[-1]["env_steps"] == 704


@pytest.mark.slow
def test_an_edited_config_is_not_exact_and_stays_so(run):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("epochs: 2", "epochs: 1"))
    for steps in (700, 750):
        result = resume(run, f"total_steps={steps}")
        assert (result["exact"], result["inexact"]) == (
            False,
            "agent.epochs has been edited in config.yaml",
        )


@pytest.mark.slow
def test_edited_code_is_not_exact_once_it_is_imported(monkeypatch):
    source = "import rl\nclass Own(rl.Callback):\n    level = 1\n"
    Path("own_callback.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        train("run", *TINY, "+callbacks.own._target_=own_callback.Own")
        Path("own_callback.py").write_text(source + "    other = 2\n")
        assert resume("run", "total_steps=128")["exact"]
        importlib.reload(sys.modules["own_callback"])
        assert resume("run", "total_steps=192")["inexact"] == "the code of own_callback has changed"
    finally:
        del sys.modules["own_callback"]


def test_code_that_only_an_envs_process_imports_has_a_hash(monkeypatch):
    Path("far/world").mkdir(parents=True)
    Path("far/world/__init__.py").write_text("def step():\n    from . import physics\n    import numpy\n")
    monkeypatch.syspath_prepend(Path("far").resolve())
    hashes = []
    for gravity in (1, 2):
        Path("far/world/physics.py").write_text(f"G = {gravity}")
        hashes.append(code_hashes([], {"env": {"id": "world:World-v0"}}))
    assert [name for name in hashes[0] if hashes[0][name] != hashes[1][name]] == ["world.physics"]
    assert "world" not in sys.modules and "numpy" not in hashes[0]


class Hooking(rl.Callback):
    def __init__(self, at):
        self.at = at

    def on_start(self, run):
        if self.at == "start":
            next(run.agent.policy.parameters()).register_hook(halved)

    def on_round(self, run):
        if self.at == "round" and run.env_steps == 64:
            next(run.agent.policy.parameters()).register_hook(halved)
            run.agent.learn = lambda buffer, progress: {}


def halved(gradient):
    return gradient / 2


@pytest.mark.parametrize("at", [slow("start"), "round"])
def test_a_hook_that_a_resume_lacks_is_named(at):
    train("run", *TINY, f"+callbacks.own._target_={__name__}.Hooking", f"+callbacks.own.at={at}")
    result = resume("run", "total_steps=128")
    names = "the hook halved on policy.", "the function <lambda> as agent.learn"
    assert result["exact"] if at == "start" else all(name in result["inexact"] for name in names)


@pytest.mark.slow
def test_fit_takes_a_config_dir_for_a_saved_run(run):
    Path("mine/logger").mkdir(parents=True)
    Path("mine/logger/own.yaml").write_text("_target_: rl.loggers.Logger\n")
    rl.fit("resume=run", "--config-dir", "mine", "logger=own", "total_steps=700")
    assert record(run)["import_paths"][0] == str(Path("mine").resolve())
