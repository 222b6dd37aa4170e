"""A sweep that is continued or grown takes its settings from its own folder."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from rl.config import files
from rl.runs.past_run import PastRun
from tests.commands import ROOT, SMALL, merged, refusal, resume, run_here, summary, sweep, train

pytestmark = pytest.mark.slow

SHORT = (*SMALL["ppo"], "total_steps=64", "eval.max_steps=5")
PRESET = "tuned/pendulum/ppo"


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """Changes a shipped file for this test, by having Hydra read another text in its place."""
    texts, load = {}, files.load
    monkeypatch.setattr(files, "load", lambda path: load(texts.get(path, path)))

    def replace(name, text):
        texts[ROOT / f"conf/{name}.yaml"] = path = tmp_path / f"{name.replace('/', '-')}.yaml"
        path.write_text("# @package _global_\n" * name.startswith("tuned") + text)

    return replace


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def differences(one, other):
    return sorted(PastRun(one).differences(PastRun(other).config()))


def test_an_edited_preset_changes_no_job_of_a_sweep_that_has_begun(edit, capsys):
    edit(PRESET, "agent: {gamma: 0.5, clip_range: 0.1}\nnet: {hidden: [4]}\neval: {every: 32}")
    sweep("sweep", *SHORT, "agent.gae_lambda=0.7", "seed=0")
    sweep("whole", *SHORT, "agent.gae_lambda=0.7", "seed=1")
    assert "have changed" not in capsys.readouterr().err

    edit(
        PRESET,
        "agent: {gamma: 0.6, value_coef: 0.1, gae_lambda: 0.1}\n"
        "wrappers: {clip: {_target_: gymnasium.wrappers.ClipAction}}",
    )
    edit(
        "config",
        (ROOT / "conf/config.yaml").read_text().replace("suggested_net: mlp", "suggested_net: simba"),
    )
    sweep("sweep", *SHORT, "agent.gae_lambda=0.7,0.8", "seed=0,1")
    said = capsys.readouterr().err
    assert "Skipping 1 finished job." in said and "It keeps its saved" in said and "agent.gamma" in said
    assert summary("sweep/1")["weights_sha256"] == summary("whole/0")["weights_sha256"]
    assert config("sweep/1") == config("whole/0")
    assert differences("sweep/0", "sweep/3") == ["agent.gae_lambda", "seed"]
    assert PastRun("sweep/3").record["choices"]["net"] == "mlp"


def test_a_job_that_has_started_goes_on_with_its_saved_config(edit):
    edit(PRESET, "agent: {gamma: 0.5}")
    sweep("sweep", *SHORT, "seed=0")
    before = config("sweep/0"), summary("sweep/0")["weights_sha256"]
    Path("sweep/0/summary.json").unlink()
    max(Path("sweep/0/checkpoints").glob("step-*")).unlink()
    edit(PRESET, "agent: {gamma: 0.6}")
    sweep("sweep", *SHORT, "seed=0")
    assert (config("sweep/0"), summary("sweep/0")["weights_sha256"]) == before


def test_only_a_job_with_the_same_group_choices_is_a_sibling(edit):
    edit(PRESET, "agent: {gamma: 0.5}")
    sweep("sweep", *SHORT, "seed=0")
    edit(PRESET, "agent: {gamma: 0.6}")
    sweep("sweep", *SHORT, "optimizer=own,sgd", "seed=1")
    edit(PRESET, "agent: {gamma: 0.7}")
    sweep("sweep", *SHORT, "optimizer=own,sgd", "seed=1,2")
    found = [
        (config(f"sweep/{n}")["agent"]["gamma"], bool(config(f"sweep/{n}")["optimizer"])) for n in range(5)
    ]
    assert found == [(0.5, False), (0.5, False), (0.6, True), (0.5, False), (0.6, True)]


def test_interpolations_follow_the_new_job_and_a_siblings_override_does_not(edit):
    linked = "agent: {gae_lambda: '${agent.gamma}', gamma: %s}\n_name: '%s'"
    edit(PRESET, linked % (0.5, "old${seed}"))
    sweep("sweep", *SHORT, "agent.value_coef=0.3", "seed=0")
    edit(PRESET, linked % (0.6, "new"))
    sweep("sweep", *SHORT, "seed=1")
    sweep("sweep", *SHORT, "agent.gamma=0.8", "seed=2")
    found = [config(f"sweep/{number}") for number in (1, 2)]
    assert [(c["agent"]["gae_lambda"], c["agent"]["value_coef"], c["_name"]) for c in found] == [
        (0.5, 0.5, "old1"),
        (0.8, 0.5, "old2"),
    ]


def test_a_users_file_applies_while_the_preset_is_kept(edit, capsys):
    def mine(text):
        Path("own/experiment/base.yaml").write_text(f"# @package _global_\n{text}")

    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [base, _self_]")
    command = ("sweep", "--config-dir=own", "experiment=mine", *SHORT)
    edit(PRESET, "agent: {gamma: 0.5}")
    mine("agent: {value_coef: 0.1}")
    sweep(*command, "seed=0")
    edit(PRESET, "agent: {gamma: 0.6}")
    mine("agent: {}")  # A key that is taken out counts as an edit too.
    assert "holds a run with another agent.value_coef" in refusal(sweep, *command, "seed=0,1")
    assert "New jobs take the new agent.value_coef" in capsys.readouterr().err
    assert differences("sweep/0", "sweep/1") == ["agent.value_coef", "seed"]
    mine("defaults: [{override /optimizer: sgd}]\nagent: {value_coef: 0.1}")
    assert "holds a run with another" in refusal(sweep, *command, "seed=0")


def test_a_users_interpolations_are_no_edits(capsys):
    Path("own/experiment").mkdir(parents=True)
    Path("own/config.yaml").write_text("[Hydra reads the shipped config.yaml, and not this one")
    Path("own/experiment/mine.yaml").write_text(
        "# @package _global_\n_name: run${seed}\nagent: {gae_lambda: '${agent.gamma}'}"
    )
    sweep("sweep", "--config-dir=own", "experiment=mine", *SHORT, "agent.gamma=0.5,0.6", "seed=0,1")
    assert "have changed" not in capsys.readouterr().err
    assert (config("sweep/3")["_name"], config("sweep/3")["agent"]["gae_lambda"]) == ("run1", 0.6)


def test_a_stored_lap_sweep_keeps_its_buffer(edit):
    command = ("sweep", *SMALL["td3"], "buffer=lap", "total_steps=80", "eval.max_steps=5")
    today = (ROOT / "conf/buffer/lap.yaml").read_text()
    edit("buffer/lap", today.replace("LossAdjustedBuffer", "PrioritizedBuffer"))
    sweep(*command, "seed=0")
    edit("buffer/lap", today)
    sweep(*command, "seed=0,1")
    assert config("sweep/1")["buffer"]["_target_"].endswith(".PrioritizedBuffer")


def test_a_key_that_a_stored_sweep_lacks_keeps_the_value_that_it_behaved_by(edit):
    """As with `env.odometer` in SMARTS, whose simulator the tests cannot count on."""
    shutil.unpack_archive(ROOT / "tests/data/release-0.1/runs.zip", ".")
    overrides = json.loads(Path("sweep/sweep.json").read_text())["jobs"]["0"]
    edit(PRESET, "env: {frame_stack: 2}\neval: {stochastic: true}")
    sweep("sweep", *merged(*overrides, "seed=0,5"))
    assert differences("sweep/0", "sweep/4") == ["seed"]


def test_a_stored_studys_new_trials_have_its_settings():
    shutil.unpack_archive(ROOT / "tests/data/study-1.zip", "search")
    overrides = json.loads(Path("search/sweep.json").read_text())["jobs"]["trials/0/seed7"]
    fixed = [override for override in overrides if not override.startswith(("seed=", "agent.gamma="))]
    search = ("hydra/sweeper=optuna", "hydra.sweeper.seeds=[7,8]", "hydra.sweeper.fresh_seeds=[1]")
    sweep("search", *search, *fixed, "agent.gamma=interval(0.9,1)", "hydra.sweeper.n_trials=2")
    assert differences("search/trials/0/seed7", "search/trials/1/seed7") == ["agent.gamma"]


def test_a_sweep_whose_preset_was_deleted_grows_resumes_and_reports():
    Path("own/tuned/earlier").mkdir(parents=True)
    (preset := Path("own/tuned/earlier/ppo.yaml")).write_text("# @package _global_\nagent: {gamma: 0.5}")
    command = ("--config-dir=own", "tuned=earlier/ppo", *SHORT)
    sweep("sweep", *command, "seed=0")
    preset.unlink()
    record = json.loads((path := Path("sweep/0/provenance.json")).read_text())
    path.write_text(json.dumps(record | {"users_keys": []}))  # As if the preset had been shipped.

    assert "There is no preset tuned=earlier/ppo" in refusal(train, "new", *command)
    sweep("sweep", *command, "seed=0,1")
    assert differences("sweep/0", "sweep/1") == ["seed"]
    run_here("rl.report", "sweep")
    (row,) = csv.DictReader(Path("sweep/report/table.csv").read_text().splitlines())
    train("again", *shlex.split(row["Overrides"].replace("--config-dir ", "--config-dir=")), "seed=1")
    assert summary("again")["weights_sha256"] == summary("sweep/1")["weights_sha256"]
    assert resume("sweep/0", "total_steps=128")["env_steps"] >= 128
