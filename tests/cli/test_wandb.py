"""The real W&B client: offline, and online to a stand-in on loopback."""

import json
import logging
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from rl.loggers import wandb as wandb_logger
from rl.loggers import wandb_client
from rl.loggers.wandb import WandbLogger
from tests.commands import (
    ROOT,
    SMALL,
    Started,
    probe,
    refusal,
    resume,
    rows,
    slow,
    summary,
    sweep,
    train,
    until,
)
from tests.wandb_server import ENTITY, KEY, Server

LOGGED = (*SMALL["ppo"], "logger=wandb", "total_steps=200", "log.every=50", "eval.every=100")


def wandb(*words):
    done = subprocess.run([sys.executable, "-m", "wandb", *words], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


def records(path):
    found = {}
    for line in map(json.loads, wandb("leet", "inspect", "--json", path).splitlines()):
        found.setdefault(line["type"], []).append(line[line["type"]])
    return found


def offline_files(folder):
    return sorted(Path(folder).glob("wandb/offline-*/*.wandb"))


def upload(output):
    """Runs the last command that the user was given."""
    program, *words = shlex.split(re.findall(r"To upload [^:]*: (.*)", output)[-1])
    assert program == "wandb"
    wandb(*words)


def processes(mark):
    found = psutil.process_iter(["environ", "name"])
    return [p for p in found if (p.info["environ"] or {}).get("WANDB_TEST_MARK") == mark]


@pytest.fixture
def server(monkeypatch, tmp_path, caplog):
    """For a user with an empty home and no key. At the end, no process of W&B's may be left."""
    server, mark = Server(), uuid.uuid4().hex
    for name in "MODE", "API_KEY", "IDENTITY_TOKEN_FILE", "CONFIG_DIR", "DIR", "PROJECT", "ENTITY":
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    for name in "NETRC", "XDG_CONFIG_HOME":
        monkeypatch.delenv(name, raising=False)
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")  # Instead of every 15 s.
    monkeypatch.setenv("WANDB_TEST_MARK", mark)
    caplog.set_level(logging.INFO, "rl")
    server.cores = lambda: [p for p in processes(mark) if p.info["name"] == "wandb-core"]
    yield server
    try:
        until(lambda: not processes(mark), seconds=10)
    finally:
        server.close()
        for process in processes(mark):
            process.kill()


@pytest.fixture
def key(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)


@pytest.fixture
def stored_login(server, monkeypatch):
    """Only W&B's files know of the key and the host. Returns those files' content."""
    monkeypatch.delenv("WANDB_BASE_URL")
    wandb("login", "--host", server.url, KEY)
    settings = Path("home/.config/wandb/settings")
    assert f"base_url = {server.url}\n" in settings.read_text()  # So it cannot reach W&B's own host.
    settings.write_text(settings.read_text() + "anonymous = never\n")  # `wandb.login` would remove this.
    return lambda: [(path.read_text(), path.stat().st_mtime_ns) for path in (settings, Path("home/.netrc"))]


def numbered(numbers):
    return [{"env_steps": number, "loss": number / 4} for number in numbers]


def one_start(numbers, status="finished", midway=lambda: None, **options):
    """A start of one run, without the training. `midway` comes after two rows."""
    logger = WandbLogger(**options)
    try:
        logger.begin(Path("my run"), "id1", "env-agent", {"seed": 0, "total_steps": numbers[-1]})
        for place, row in enumerate(numbered(numbers)):
            if place == 2:
                midway()
            logger.log(row)
        logger.finish({"status": status})
    finally:
        logger.close()


def has_rows(server, count):
    return until(lambda: [run for run in list(server.runs.values()) if len(run.rows) >= count])


@pytest.mark.slow
def test_after_a_stored_login_a_run_and_its_resume_arrive_whole(server, stored_login, capfd):
    files = stored_login()
    train("run", *LOGGED, "logger.tags=[a,b]")
    ((name, run),) = server.runs.items()
    notes = [line for line in capfd.readouterr().err.splitlines() if "W&B" in line]
    assert notes == [f"W&B: {server.url}/{ENTITY}/manyfold/runs/{name}"]
    assert run.rows == rows("run")
    assert (run.fields["displayName"], run.fields["tags"]) == ("pendulum-ppo-seed0", ["a", "b"])
    assert run.config["agent"]["epochs"] == 2

    ending = resume("run", "total_steps=400")
    assert (list(server.runs), run.exit_code, run.config["total_steps"]) == ([name], 0, 400)
    assert run.rows == rows("run")
    assert [row["_step"] for row in run.history] == list(range(len(run.rows)))
    kept = ("status", "env_steps", "eval_return", "weights_sha256")
    assert [run.summary[key] for key in kept] == [ending[key] for key in kept]
    assert (stored_login(), offline_files("run")) == (files, [])


@pytest.mark.slow
def test_with_a_key_in_the_environment_a_sweeps_jobs_are_runs_in_one_group(server, key):
    sweep("sweep", *LOGGED, "seed=0,1")
    first, second = server.runs.values()
    assert [first.rows, second.rows] == [rows("sweep/0"), rows("sweep/1")]
    assert (first.config["seed"], second.config["seed"]) == (0, 1)
    assert first.fields["groupName"] == second.fields["groupName"]
    assert not Path("home/.netrc").exists()


@pytest.mark.slow
def test_with_no_key_or_a_refused_one_it_is_offline_and_one_command_uploads_all(server, monkeypatch, caplog):
    one_start([1, 2], "interrupted")
    command = f"wandb sync '{Path('my run/wandb').absolute()}'"
    assert caplog.messages == [f"W&B is offline, as it has no API key. To upload the run: {command}"]
    assert server.requests == 0
    metric = records(offline_files("my run")[0])["metric"][0]
    assert (metric["glob_name"], metric["step_metric"]) == ("*", "env_steps")

    monkeypatch.setenv("WANDB_API_KEY", "9" * 40)
    one_start([3, 4])
    assert "401" in caplog.messages[-1]
    assert not server.runs

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    upload(caplog.text)
    run = server.runs["id1"]
    assert (run.rows, run.summary["status"]) == (numbered([1, 2, 3, 4]), "finished")
    assert [row["_step"] for row in run.history] == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silent", "down", "closed"])
def test_a_server_that_never_answers_holds_up_nothing(server, key, caplog, monkeypatch, fault):
    broken, numbers = Server(), list(range(1500))  # More than a pipe holds.
    broken.state = fault
    if fault == "closed":
        broken.close()
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_BASE_URL", broken.url)
        one_start(numbers, timeout=1)
    broken.close()
    assert "could not connect" in caplog.text
    upload(caplog.text)
    assert server.runs["id1"].rows == numbered(numbers)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silent", "refusing", "down"])
def test_a_server_that_goes_away_midway_gets_the_rest_later(server, key, caplog, fault):
    def go_away():
        has_rows(server, 2)
        server.state = fault

    one_start([1, 2, 3, 4], midway=go_away, timeout=3)
    run, server.state = server.runs["id1"], "up"
    assert (run.rows, run.exit_code) == (numbered([1, 2]), None)
    upload(caplog.text)
    assert run.rows == numbered([1, 2, 1, 2, 3, 4])  # The client cannot tell which rows had arrived.
    assert (run.summary["status"], run.exit_code) == ("finished", 0)


@pytest.mark.slow
def test_an_offline_start_that_is_uploaded_after_an_online_one_keeps_the_last_summary(server, key, caplog):
    one_start([1, 2], "interrupted", mode="offline")
    one_start([3, 4])
    assert "lacks an earlier part" in caplog.messages[-1]
    upload(caplog.text)
    run = server.runs["id1"]
    assert (run.rows, run.summary["status"]) == (numbered([3, 4, 1, 2]), "finished")
    assert run.config["total_steps"] == 4
    one_start([5])
    assert caplog.messages[-1].startswith("W&B: http")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_when_a_signal_ends_wandbs_core_each_row_still_arrives_once(server, key, caplog, number):
    """Slurm sends SIGTERM to every process of a job."""

    def end_core():
        has_rows(server, 3)
        (core,) = server.cores()
        core.send_signal(number)
        until(lambda: not server.cores())

    one_start([0], "interrupted")
    one_start([1, 2, 3, 4], "interrupted", end_core)
    run = server.runs["id1"]
    assert (run.rows, run.summary["status"], run.exit_code) == (numbered(range(5)), "interrupted", 255)
    assert "To upload" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSTOP])
def test_an_offline_core_that_dies_or_hangs_loses_no_row(server, key, caplog, number):
    def hit_core():
        until(lambda: caplog.messages)
        server.cores()[0].send_signal(number)

    one_start([1, 2, 3, 4], midway=hit_core, mode="offline", timeout=1)
    assert len(offline_files("my run")) == 1
    upload(caplog.text)
    assert server.runs["id1"].rows == numbered([1, 2, 3, 4])


@pytest.mark.slow
def test_an_interrupted_run_does_not_wait_out_a_long_timeout(server, key, caplog, monkeypatch):
    def go_away():
        has_rows(server, 2)
        server.state = "silent"

    assert wandb_logger._INTERRUPTED_SECONDS <= 60
    monkeypatch.setattr(wandb_logger, "_INTERRUPTED_SECONDS", 2)
    one_start([1, 2, 3, 4], "interrupted", go_away, timeout=200)
    assert "could wait no longer" in caplog.text
    server.state = "up"
    upload(caplog.text)
    assert server.runs["id1"].rows[-4:] == numbered([1, 2, 3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_while_the_server_is_silent_exits_and_leaves_nothing(server, key, number):
    with Started.training("run", *LOGGED, "total_steps=1e9", "eval.every=0") as run:
        has_rows(server, 2)
        server.state, logged = "silent", len(rows("run"))
        until(lambda: Path("run/metrics.jsonl").read_text().count("\n") > logged + 50)
        run.process.send_signal(number)
        assert run.wait() in (-number, 128 + number), run.output
        assert run.leaves_nothing()
    if number == signal.SIGTERM:
        server.state = "up"
        upload(run.output)
        (uploaded,) = server.runs.values()
        assert uploaded.rows[-len(rows("run")) :] == rows("run")
        assert uploaded.summary["weights_sha256"] == summary("run")["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "mode", "outcome"),
    [
        ("offline", None, "offline"),
        ("offline", "online", "online"),
        ("disabled", None, "nothing"),
        ("online", "offline", "offline"),
        ("online", "disabled", "nothing"),
    ],
)
def test_wandbs_own_mode_counts_unless_one_is_given(server, key, caplog, command, mode, outcome):
    wandb(command)
    one_start([1], mode=mode)
    assert (server.requests > 0, bool(offline_files("my run"))) == (outcome == "online", outcome == "offline")
    if outcome == "offline" and mode is None:
        upload(caplog.text)
        assert server.runs["id1"].rows == numbered([1])


@pytest.mark.slow
def test_a_plain_wandb_login_is_found(server):
    wandb("login", KEY)
    one_start([1])
    assert server.runs["id1"].rows == numbered([1])


@pytest.mark.slow
def test_a_failed_run_is_finished_as_failed(server, key):
    refusal(train, "run", *LOGGED, *probe("Faulty", at=20))
    (run,) = server.runs.values()
    assert (run.exit_code, run.summary["status"]) == (1, "failed")


@pytest.mark.slow
def test_a_wandb_failure_does_not_cost_the_run(monkeypatch, capfd):
    monkeypatch.setenv("WANDB_BASE_URL", "not a url")
    assert train("run", *LOGGED)["status"] == "finished"
    assert "W&B failed" in capfd.readouterr().err


@pytest.mark.slow
def test_the_stop_button_interrupts_the_run_and_its_system_metrics_are_the_learners(server, key):
    often = {"WANDB_X_STATS_SAMPLING_INTERVAL": "0.5"}
    endless = ("agent=sac", "buffer.capacity=1000", "logger=wandb", "total_steps=1e9", "eval.every=0")
    with Started.training("run", *endless, "log.every=50", **often) as started:
        (run,) = has_rows(server, 1)
        until(lambda: "proc.memory.rssMB" in "".join(run.file("events.jsonl")))
        rss = max(json.loads(line).get("system.proc.memory.rssMB", 0) for line in run.file("events.jsonl"))
        assert rss > psutil.Process(started.process.pid).memory_info().rss / 2**20  # With its children's.
        run.stopped = True
        assert started.wait() == 128 + signal.SIGINT, started.output
    assert (summary("run")["status"], run.summary["status"], run.exit_code) == (
        "interrupted",
        "interrupted",
        255,
    )
    assert run.rows == rows("run")


@pytest.mark.slow
@pytest.mark.parametrize("later", [{}, {"SWEEP_ID": "s", "RUN_ID": "another", "PROJECT": "elsewhere"}])
def test_a_sweep_agents_run_is_resumed_under_the_agents_id(server, key, monkeypatch, later):
    for numbers, variables in (([1, 2], {"SWEEP_ID": "s", "RUN_ID": "chosen", "PROJECT": "p"}), ([3], later)):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"WANDB_{name}", value)
            one_start(numbers)
    ((name, run),) = server.runs.items()
    assert (name, run.fields["project"], run.rows) == ("chosen", "p", numbered([1, 2, 3]))
    Path("my run/wandb/address.json").unlink()  # As in a run of release 0.2.
    one_start([4])
    assert (list(server.runs), run.rows) == (["chosen"], numbered([1, 2, 3, 4]))


@pytest.mark.slow
def test_a_start_that_logs_nothing_adds_no_row(server, key):
    logger = WandbLogger()
    logger.begin(Path("my run"), "id1", "env-agent", {"seed": 0})
    logger.finish({"status": "interrupted"})
    logger.close()
    assert (server.runs["id1"].history, server.runs["id1"].exit_code) == ([], 255)


def test_a_bad_timeout_is_refused_by_name():
    assert "logger.timeout" in refusal(train, "run", *LOGGED, "logger.timeout=0")


@pytest.mark.slow
def test_the_headline_command_learns_and_logs_online_after_a_stored_login(server, stored_login):
    command = (ROOT / "train.py", "env=pendulum", "vec=subproc", "vec.num_envs=4")
    with Started(*command, WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL=None) as started:
        assert started.process.wait(600) == 0, started.output
        assert started.leaves_nothing()
    print(started.output)
    (folder,), (run,) = Path("runs").iterdir(), server.runs.values()
    assert (run.rows, run.exit_code) == (rows(folder), 0)
    assert run.summary["eval_return"] == summary(folder)["eval_return"] >= -200


@pytest.mark.parametrize("online", [slow(True), slow(False)])
def test_a_batchs_members_have_their_own_runs_and_one_process(server, online, monkeypatch):
    if online:
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    started, child = [], wandb_client.Child
    monkeypatch.setattr(wandb_client, "Child", lambda *arguments: started.append(1) or child(*arguments))
    sweep("sweep", *LOGGED, "hydra/launcher=batched", "seed=range(4)")
    assert len(started) == 1
    if online:
        runs = sorted(server.runs.values(), key=lambda run: run.config["seed"])
        assert [run.rows for run in runs] == [rows(f"sweep/{job}") for job in range(4)]
        assert [run.exit_code for run in runs] == [0] * 4
    for job in () if online else range(4):
        (file,) = offline_files(f"sweep/{job}")
        assert len(records(file)["history"]) == len(rows(f"sweep/{job}"))
