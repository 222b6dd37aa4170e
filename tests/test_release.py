"""What users stored and wrote with release 0.1 keeps working. Never make its folder in tests/data again.

The runs in `runs.zip` were written by that release, and each `expected.json` holds what it then gave.
Only the paths and the list of packages in them were shortened. `own/` is a researcher's folder: that
release's examples, copies of its TD3 and DQN, and a network. Its copy takes the changelog's steps.
"""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import rl
from rl.core.errors import ConfigError
from rl.study.runs import grouped
from tests.commands import ROOT, merged, resume, run_here, slow, summary, sweep, train

RELEASE = ROOT / "tests/data/release-0.1"
MAIN = ("ppo", "sac_per_workers", "team")
OWN = ("reinforce", "my_td3", "my_dqn", "my_net")
# The values that these presets had when the runs were stored.
RETUNED = {
    "pendulum/ppo": ("agent.entropy_coef=0.01", "agent.gamma=0.97", "agent.gae_lambda=0.8"),
    "harvest/ippo": ("agent.gamma=0.95", "agent.gae_lambda=0.9", "eval.stochastic=false"),
    "cartpole/d3qn": ("agent.exploration_fraction=0.16", "agent.gamma=0.99", "agent.learning_rate=3e-3"),
}
OTHERS = ("a2c_gpu", "td3", "d3qn", "separate_team")
UPGRADE_STEPS = {
    r"\bReplay\b": "UpdateSchedule",
    r"\brl\.nets\.encoder\b": "rl.nets.preprocessor",
    r"\bEncoder\b": "Preprocessor",
    r"\.judged\(": ".log_prob_and_entropy(",
    r"\.shares\(": ".mask_weights(",
}


@pytest.fixture(autouse=True)
def stored(monkeypatch, in_empty_folder):
    shutil.unpack_archive(RELEASE / "runs.zip", ".")
    monkeypatch.syspath_prepend(shutil.copytree(RELEASE / "own", "own"))
    for path in Path("own").glob("*.py"):
        for old, new in UPGRADE_STEPS.items():
            path.write_text(re.sub(old, new, path.read_text()))
    modules = [path.stem for path in Path("own").glob("*.py")]  # Today's examples have the same names.
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in modules:
        sys.modules.pop(name, None)


def expected(name):
    return json.loads(Path(name, "expected.json").read_text())


@pytest.mark.parametrize("name", [*MAIN, *OWN, *map(slow, OTHERS)])
def test_a_stored_run_opens_evaluates_resumes_and_groups(name, capsys):
    wanted = expected(name)
    for which in ("final", "best"):
        policy = rl.load_policy(name, which)
        policy.observation_space.seed(0)
        actions = [policy(policy.observation_space.sample()) for _ in range(5)]
        flat = np.ravel([list(a.values()) if isinstance(a, dict) else a for a in actions])
        assert flat.tolist() == pytest.approx(wanted[which], abs=1e-5)

    run_here("rl.evaluate", name, "--episodes=2", "--json")
    assert json.loads(capsys.readouterr().out)["env_steps"] == summary(name)["env_steps"]

    # The same command today is another seed of the same variant.
    if name == "sac_per_workers":  # Its processes are slow to start, and the resume below has them.
        shutil.copytree(name, "new")
        config = Path("new/config.yaml")
        config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
    else:
        config = Path(name, "config.yaml").read_text()
        as_then = [key for preset, keys in RETUNED.items() if f"preset: {preset}" in config for key in keys]
        train("new", *as_then, *wanted["overrides"], "seed=1")
    (group,) = grouped([Path(name), Path("new")], pooled=["code"])
    assert [run.seed for run in group.runs] == [0, 1]

    result = resume(name, "total_steps=420")
    assert result["status"] == "finished"
    # Another processor rounds otherwise, so this holds to a tolerance whether or not the resume is exact.
    weights = sum(float(parameter.abs().sum()) for parameter in rl.load_policy(name).module.parameters())
    assert weights == pytest.approx(wanted["weights_at_420"], rel=1e-4)
    assert result["eval_return"] == pytest.approx(wanted["eval_return_at_420"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, "sweep/3", *OWN, *OTHERS])
def test_a_stored_run_exports(name, capsys):
    run_here("rl.export", name)
    assert "It matches the policy" in capsys.readouterr().out


def test_a_stored_sweep_reports_as_before_and_grows(capsys):
    run_here("rl.report", "sweep")
    now, before = (
        list(csv.DictReader(Path("sweep", name).read_text().splitlines()))
        for name in ("report/table.csv", "expected.csv")
    )
    for column in ("Env", "Variant", "Runs", "Mean", "IQM", "Env steps"):
        assert [row[column] for row in now] == [row[column] for row in before]
    assert "++agent.gamma=0.97" in now[0]["Overrides"]  # The preset has been retuned since.
    overrides = json.loads(Path("sweep/sweep.json").read_text())["jobs"]["0"]
    sweep("sweep", *merged(*overrides, "agent.epochs=1,2", "seed=0,1,2"))
    assert "Skipping 4 finished jobs" in capsys.readouterr().err
    pooled = grouped([Path("sweep")], pooled=["code"])
    assert [[run.seed for run in group.runs] for group in pooled] == [[0, 1, 2]] * 2
    sweep("fresh", *overrides)
    sweep("fresh", *overrides)
    for folder, gamma in (("sweep", 0.97), ("fresh", 0.98)):  # The preset has been retuned since.
        configs = [yaml.safe_load(path.read_text()) for path in Path(folder).glob("*/config.yaml")]
        assert {config["agent"]["gamma"] for config in configs} == {gamma}
    run_here("rl.evaluate", "sweep/3", "--episodes=2")
    assert resume("sweep/3", "total_steps=300")["env_steps"] >= 300


@pytest.mark.parametrize("name", ["my_td3", "my_dqn"])
def test_without_the_upgrade_steps_the_message_names_the_cause(name):
    shutil.copy(RELEASE / f"own/{name}.py", "own")
    with pytest.raises(ConfigError, match="cannot import name 'Replay'"):
        rl.load_policy(name)


@pytest.mark.parametrize(
    "overrides",
    [
        ("env=corridor", "agent=reinforce", "agent.rollout_steps=8", "vec=gpu", "vec.num_envs=4"),
        ("experiment=my_paper", "agent.rollout_steps=50", "eval.max_steps=5"),
    ],
)
def test_old_config_files_train_unchanged(overrides):
    assert train("run", "--config-dir=own", *overrides, "total_steps=64")["status"] == "finished"
