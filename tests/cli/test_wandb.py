"""The real W&B client, offline."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import QUICK, SMALL, merged, probe, refusal, resume, rows, run_here, train

LOGGED = (*SMALL["ppo"], "logger=wandb", "total_steps=200", "log.every=50", "eval.every=100")


def records(path):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    found = {}
    for line in map(json.loads, lines):
        found.setdefault(line["type"], []).append(line[line["type"]])
    return found


def offline_files(folder):
    return sorted(Path(folder).glob("wandb/offline-*/*.wandb"))


@pytest.fixture
def no_key(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.socket() as closed:  # Were it to go online all the same, it would reach only this.
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def test_without_a_key_it_runs_offline_and_holds_every_row(no_key, capfd):
    train("run", *LOGGED)
    (file,) = offline_files("run")
    notes = [line for line in capfd.readouterr().err.splitlines() if "wandb" in line.lower()]
    assert notes == [
        f"W&B is offline, as it has no API key. To upload the run: wandb sync {file.parent.resolve()}"
    ]
    found = records(file)
    history = [record["item"] for record in found["history"]]
    assert [{key: row[key] for key in row if key[0] != "_"} for row in history] == rows("run")
    assert {"glob_name": "*", "step_metric": "env_steps"}.items() <= found["metric"][0].items()
    assert found["run"][0]["config"]["update"]["agent"]["epochs"] == 2
    assert found["run"][0]["display_name"] == "pendulum-ppo-seed0"

    resume("run", "total_steps=300")
    assert [path.name for path in offline_files("run")] == [file.name] * 2


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_run_in_one_group():
    run_here("train.py", "-m", *merged(*QUICK, *LOGGED), "seed=0,1", "hydra.sweep.dir=sweep")
    first, second = (records(offline_files(f"sweep/{job}")[0])["run"][0] for job in "01")
    assert first["run_id"] != second["run_id"]
    assert first["run_group"] == second["run_group"]


@pytest.mark.slow
def test_a_failed_run_is_finished_as_failed():
    refusal(train, "run", *LOGGED, *probe("Faulty", at=20))
    assert records(offline_files("run")[0])["exit"][0]["exit_code"] == 1


def test_a_wandb_failure_does_not_cost_the_run(monkeypatch, capfd):
    monkeypatch.setenv("WANDB_BASE_URL", "not a url")
    assert train("run", *LOGGED)["status"] == "finished"
    assert "W&B failed" in capfd.readouterr().err
