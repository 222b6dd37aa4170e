"""The real commands under Windows Python in Wine: make test-windows"""

import shutil
from pathlib import Path

import pytest

from tests.cli.test_install import HEADLINE
from tests.cli.test_wandb import offline_files, records
from tests.commands import QUICK, ROOT, SMALL, merged, rows, summary, until
from tests.platforms import wine
from tests.platforms.wine import OnWindows, windows_path

pytestmark = pytest.mark.windows

TRAIN = windows_path(ROOT / "train.py")
CHECK = ("-m", "tests.platforms.on_windows")
AWKWARD = "my runs/Zoë's 実験 (1)"  # cp1252, the locale's encoding, has the ë and lacks the rest.


@pytest.fixture(scope="module", autouse=True)
def windows_python():
    wine.set_up()


def python(*arguments, **options):
    """The output of a command that succeeds, leaves no process, and opens no text without an encoding."""
    with OnWindows(*arguments, PYTHONWARNDEFAULTENCODING="1", **options) as command:
        assert command.wait() == 0, command.output
        assert command.leaves_nothing()
    warned = [line for line in command.output.splitlines() if "EncodingWarning" in line]
    # Provenance asks for /proc/cpuinfo, which Windows lacks, and a sweep's stop file holds a number.
    harmless = ("site-packages", "\\Lib\\", "provenance.py", "sweep_stop.py")
    assert not [line for line in warned if not any(word in line for word in harmless)]
    return command.output


def train(folder, *overrides):
    python(TRAIN, *merged(*QUICK, *overrides, f"hydra.run.dir={folder}"))
    return summary(folder)


def test_the_headline_command_solves_pendulum_and_logs_to_wandb():
    output = python(TRAIN, *HEADLINE)
    print(output)
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["eval_return"] >= -200
    assert "Warning: " not in output.replace("EncodingWarning", "")
    (file,) = offline_files(folder)
    assert len(records(file)["history"]) == len(rows(folder))


def test_sac_with_per_on_two_workers_resumes_to_the_same_weights():
    settings = (*SMALL["sac"], "buffer=per", "num_workers=2", "vec=subproc", "eval.process=true")
    whole = train("whole", *settings, "total_steps=640", "checkpoint.every=320", "checkpoint.keep=9")
    shutil.copytree("whole", "parts")
    _, middle, *later = sorted(Path("parts/checkpoints").glob("step-*"))
    for path in (*later, Path("parts/summary.json")):
        path.unlink()
    step = int(middle.stem.removeprefix("step-"))
    assert 0 < step < 640
    assert f"Resuming at env step {step}." in python(TRAIN, "resume=parts")
    assert summary("parts")["exact"]
    assert summary("parts")["weights_sha256"] == whole["weights_sha256"]


def test_an_awkward_folder_and_name_train_resume_and_evaluate():
    folder = windows_path(AWKWARD)
    python(
        TRAIN,
        *merged(*QUICK, *SMALL["ppo"], "logger=wandb"),
        "logger.name=Zoë実験",
        "total_steps=128",
        f"hydra.run.dir={folder}",
    )
    python(TRAIN, f"resume={folder}", "total_steps=256")
    assert summary(AWKWARD)["env_steps"] >= 256
    assert "Zoë実験" in Path(AWKWARD, "config.yaml").read_text("utf-8")
    assert "return" in python("-m", "rl.evaluate", folder, "--episodes=2").lower()


def test_a_run_with_large_arrays_resumes_and_drops_the_checkpoint_that_it_came_from():
    settings = (*SMALL["ppo"], "net.hidden=[2100,2100]", "checkpoint.keep=1", "eval.max_steps=2")
    train("run", *settings, "total_steps=64")
    python(TRAIN, "resume=run")
    python(TRAIN, "resume=run", "total_steps=128")
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 1


def test_a_sweep():
    """With the default launcher: joblib itself hangs under Wine, on its empty pipe messages."""
    settings = (*QUICK, *SMALL["ppo"], "vec=subproc", "total_steps=128")
    python(TRAIN, "sweep=seeds", "seed=0,1", *settings, f"hydra.sweep.dir={AWKWARD}")
    assert [summary(f"{AWKWARD}/{job}")["status"] for job in "01"] == ["finished"] * 2


@pytest.mark.parametrize("in_venv", [False, True], ids=["plain", "venv"])
def test_a_killed_parent_leaves_nothing(in_venv):
    """A virtual environment's python.exe is a launcher, with the interpreter as its child."""
    options = {}
    if in_venv:
        python("-m", "venv", "--without-pip", "--system-site-packages", "venv")
        options = {"python": Path("venv/Scripts/python.exe").resolve()}
        python(*CHECK, "a_dead_env_process_is_named", **options)
    with OnWindows(*CHECK, "hang_with_a_family", **options) as parent:
        until(Path("stuck").exists)
        assert len(parent.family()) == (6 if in_venv else 3)
        parent.process.kill()
        assert parent.leaves_nothing()


@pytest.mark.parametrize(
    "check",
    [
        "a_dead_env_process_is_named",
        "a_stopped_env_process_is_named_and_replaced",
        "a_stopped_helper_is_named",
        "envs_are_closed",
        "more_children_than_one_wait_takes",
        "a_checkpoint_in_use_is_replaced_and_dropped",
    ],
)
def test_that(check):
    python(*CHECK, check)
