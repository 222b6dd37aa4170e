"""python train.py -m, through each launcher."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from tests.cli.test_wandb import offline_files, records
from tests.commands import (
    QUICK,
    ROOT,
    SMALL,
    Started,
    has_logged,
    merged,
    probe,
    refusal,
    rows,
    run_here,
    summary,
    sweep,
    train,
    until,
)

SHORT = (*SMALL["ppo"], "total_steps=128")
JOBLIB = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


def starts(folder):
    return len(json.loads(Path(folder, "provenance.json").read_text())["starts"])


def table(folder):
    run_here("rl.report", folder)
    return Path(folder, "report/table.csv").read_text()


@pytest.mark.slow
def test_a_failed_job_is_reported_and_the_rest_run(capsys):
    message = refusal(sweep, "sweep", *SHORT, "agent.gamma=7,0.9", "seed=3,4")
    assert "2 of 4 jobs did not finish" in message
    assert "agent.gamma must be" in message
    assert "agent.gamma=7 seed=4: FAILED" in capsys.readouterr().err
    assert [summary(f"sweep/{number}")["status"] for number in (2, 3)] == ["finished"] * 2
    assert "3 (failed), 4 (failed)" in table("sweep")


@pytest.mark.slow
def test_a_sweep_that_is_run_again_skips_resumes_and_grows():
    def settings(at, seeds):
        stopping = probe("Signalling", inner="Pendulum-v1", at=at, once="sent", pid=os.getpid())
        return (*SHORT, *stopping, "agent.epochs=1,2", f"seed={seeds}")

    Path("sent").touch()
    sweep("grown", *settings(5, "0"))
    Path("sent").unlink()
    with pytest.raises(SystemExit, match="143"):
        sweep("grown", *settings(5, "0,1"))
    assert (summary("grown/2")["status"], os.path.exists("grown/3")) == ("interrupted", False)
    assert "1 (unfinished)" in table("grown")
    sweep("grown", *settings(5, "0,1"), "checkpoint.keep=1")
    assert [starts(f"grown/{number}") for number in range(4)] == [1, 1, 2, 1]
    sweep("whole", *settings(5, "0,1"))
    assert table("grown") == table("whole")


@pytest.mark.slow
def test_a_subdir_may_name_each_jobs_own_values():
    sweep("sweep", *SHORT, "seed=3,4", "hydra.sweep.subdir=seed${seed}-job${hydra.job.num}")
    assert sorted(path.name for path in Path().glob("sweep/*/")) == ["seed3-job0", "seed4-job1"]


@pytest.mark.slow
def test_a_job_does_not_take_over_a_run_with_other_settings():
    Path("own/experiment").mkdir(parents=True)
    for gamma in (0.9, 0.8):
        Path("own/experiment/mine.yaml").write_text(f"# @package _global_\nagent:\n  gamma: {gamma}\n")
        arguments = ("sweep", "--config-dir=own", "experiment=mine", *SHORT)
        message = sweep(*arguments) if gamma == 0.9 else refusal(sweep, *arguments)
    assert "holds a run with another agent.gamma" in message
    assert starts("sweep/0") == 1


def test_a_restarted_slurm_job_resumes_itself(monkeypatch):
    train("run", *SHORT)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert (train("run", *SHORT)["status"], starts("run")) == ("finished", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("agent.gamma=interval(0,1)",), "hydra/sweeper=optuna"),
        (("agent.gama=0,1",), "Did you mean agent.gamma"),
        (("agent=ppo,nope", "seed=0,1"), "no agent=nope"),
        (("seed=0,1", "hydra.sweep.subdir=same"), "share the folder"),
        (("+env.kwargs.token=a,b",), "named like a credential"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(overrides, message):
    assert message in refusal(sweep, "sweep", *overrides)
    assert not list(Path().glob("sweep/*/"))


@pytest.mark.parametrize(
    ("number", "seeds", "launcher"),
    [
        (signal.SIGKILL, "0,1,2,3,4", ()),
        (signal.SIGKILL, "0,1,2,3,4", JOBLIB),
        (signal.SIGTERM, "0,1", JOBLIB),
    ],
)
@pytest.mark.slow
def test_a_sweep_that_is_killed_half_way_gives_the_same_table(number, seeds, launcher):
    settings = ("env=cartpole", "agent=ppo,a2c", f"seed={seeds}", "vec=subproc", "vec.num_envs=2")
    settings += ("agent.rollout_steps=128", "total_steps=1500", "log.every=100", "checkpoint.every=500")
    with Started.sweep("cut", *settings, *launcher) as run:
        until(has_logged(f"cut/{seeds.count(',') + 1}", 2))
        if launcher:  # Each job takes its share of the cores.
            shares = [
                len([p for p in job.children() if "manyfold-env" in p.cmdline()])
                for job in run.family("LokyProcess")
            ]
            assert 1 <= max(shares) <= 2 * max(len(os.sched_getaffinity(0)) // 2, 1)  # With the evaluator's.
        run.process.send_signal(number)
        assert run.wait() in (-number, 128 + number), run.output
        assert run.leaves_nothing()
    statuses = [json.loads(path.read_text())["status"] for path in Path("cut").glob("*/summary.json")]
    assert "finished" in statuses
    assert ("running" in statuses) == (number == signal.SIGKILL)
    sweep("cut", *settings)
    sweep("whole", *settings)
    assert table("cut") == table("whole")


@pytest.mark.slow
def test_a_job_whose_process_dies_does_not_end_a_parallel_sweep():
    with Started.sweep(
        "sweep", *SHORT, *probe("Faulty", fault="kill"), "+env.kwargs.at=3,3000,3001,3002,3003,3004", *JOBLIB
    ) as run:
        assert run.wait() == 1
    assert "1 of 6 jobs did not finish" in run.output
    assert "Its process died" in run.output


@pytest.mark.parametrize("launcher", [JOBLIB, ("hydra/launcher=submitit_local",)], ids=["joblib", "submitit"])
@pytest.mark.slow
def test_jobs_have_workers_subprocess_envs_and_wandb_groups(launcher):
    settings = (*SHORT, "vec=subproc", "num_workers=1", "eval.process=false", "logger=wandb")
    with Started.sweep("sweep", *settings, "agent.epochs=1,2", "seed=0,1", *launcher) as run:
        assert run.wait() == 0, run.output
    groups = [records(offline_files(f"sweep/{number}")[0])["run"][0]["run_group"] for number in range(4)]
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert (
        summary("sweep/3")["weights_sha256"]
        == train("alone", *settings, "seed=1", "logger=none")["weights_sha256"]
    )


@pytest.mark.slow
def test_a_requeued_submitit_job_resumes_itself():
    settings = (*SMALL["ppo"], "total_steps=4000", "log.every=64", "checkpoint.every=0")
    with Started.sweep("sweep", *settings, "hydra/launcher=submitit_local") as run:
        until(has_logged("sweep/0"))
        (job,) = run.family("submitit.core._submit")
        job.send_signal(signal.SIGUSR2)
        assert run.wait() == 0, run.output
    assert not psutil.pid_exists(job.pid)
    assert starts("sweep/0") == 2
    assert summary("sweep/0")["weights_sha256"] == train("whole", *settings)["weights_sha256"]


@pytest.mark.parametrize(("name", "jobs"), [("seeds", 5), ("replay", 10)])
@pytest.mark.slow
def test_the_ready_made_sweeps(name, jobs):
    run_here(
        "train.py", f"sweep={name}", *QUICK, "total_steps=1", "agent.rollout_steps=50", "eval.max_steps=2"
    )
    assert len(list(Path("runs", name).glob("*/summary.json"))) == jobs


@pytest.mark.slow
def test_the_wandb_sweep_file_passes_hydra_overrides(monkeypatch):
    definition = yaml.safe_load((ROOT / "sweep/wandb.yml").read_text())
    chosen = {key: {"value": p.get("min") or p["values"][0]} for key, p in definition["parameters"].items()}
    expansions = {
        f"${{{name}}}": words for name, words in create_sweep_command_args({"args": chosen}).items()
    }
    arguments = [word for part in definition["command"][3:] for word in expansions.get(part, [part])]
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen1")
    run_here(
        definition["program"],
        *merged(*QUICK, *arguments, "logger=wandb", "total_steps=1", "hydra.run.dir=run"),
    )
    agent = yaml.safe_load(Path("run/config.yaml").read_text())["agent"]
    assert (agent["learning_rate"], agent["gamma"], agent["epochs"]) == (1e-4, 0.9, 4)
    assert rows("run", definition["metric"]["name"])
    assert offline_files("run")[0].name == "run-chosen1.wandb"


def test_a_signal_in_a_jobs_last_round_stops_the_sweep():
    stopping = probe("Signalling", inner="Pendulum-v1", at=5, once="sent", pid=os.getpid())
    with pytest.raises(SystemExit, match="143"):
        sweep("sweep", *SHORT, *stopping, "total_steps=1", "seed=0,1")
    assert not os.path.exists("sweep/1")


@pytest.mark.slow
def test_a_sweep_of_resumes(finished_run, capsys):
    shutil.copytree(finished_run, "run")
    run_here("train.py", "-m", "resume=run", "total_steps=700")
    assert f": {summary('run')['eval_return']:.1f}\nFor a table" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_lets_busy_jobs_save_while_other_processes_are_idle():
    settings = (*SMALL["ppo"], "total_steps=1e7,100", "checkpoint.every=0", "log.every=64")
    with Started.sweep("sweep", *settings, "hydra/launcher=joblib", "hydra.launcher.n_jobs=3") as run:
        until(lambda: "Finished" in run.output and has_logged("sweep/0")())
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait() == 130, run.output
        assert run.leaves_nothing()
    assert summary("sweep/0")["status"] == "interrupted"
    assert "To go on, repeat it" in run.output


@pytest.mark.slow
def test_a_sweep_waits_for_the_other_submitit_jobs_when_one_dies():
    settings = (*SHORT, *probe("Faulty", fault="kill"), "+env.kwargs.at=3,1000000", "total_steps=3000")
    with Started.sweep("sweep", *settings, "hydra/launcher=submitit_local") as run:
        assert run.wait() == 1
    assert "1 of 2 jobs did not finish" in run.output
    assert summary("sweep/1")["status"] == "finished"
