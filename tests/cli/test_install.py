"""The installed package, away from the checkout. Its dependencies are this environment's."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, Started, summary, train

HEADLINE = ("env=pendulum", "vec=subproc", "vec.num_envs=4")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--quiet")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *OFFLINE], check=True)


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_headline_command_runs_when_installed(way):
    source, site = Path("source").resolve(), Path("site").resolve()
    for folder in ("rl", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("train.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    if way == "wheel":
        pip("wheel", source, "--wheel-dir", "dist")
        pip("install", *Path("dist").glob("*.whl"), "--target", site)
    else:
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        for command in (("init", "--quiet"), ("add", "."), ("commit", "--quiet", "-m", "Start")):
            subprocess.run(["git", "-C", source, *identity, *command], check=True)
        pip("install", f"git+{source.as_uri()}", "--target", site)
    shutil.rmtree(source)
    assert (site / "rl/train.py").read_text() == (ROOT / "train.py").read_text()
    assert (site / "rl/conf/sweep/seeds.yaml").exists()
    assert (site / "hydra_plugins/manyfold.py").exists()

    with Started(
        "-m", "rl.train", *HEADLINE, "total_steps=800", "eval.episodes=2", PYTHONPATH=str(site)
    ) as run:
        assert run.wait() == 0, run.output
    assert list((site / "rl/agents/__pycache__").glob("ppo*")), "The installed copy was not the one that ran."
    assert "Preset: pendulum/ppo" in run.output
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["status"] == "finished"

    code = "import rl; print(rl.__file__, rl.fit('total_steps=1', 'logger=none').summary['status'])"
    with Started("-c", code, PYTHONPATH=str(site)) as run:
        assert run.wait() == 0, run.output
    assert f"{site / 'rl/__init__.py'} finished" in run.output


@pytest.mark.slow
def test_make_train():
    """With this environment in place of the one that it would build."""
    folder = Path("run").resolve()
    given = (f"BIN={Path(sys.executable).parent}", f"ARGS=total_steps=800 hydra.run.dir={folder}")
    subprocess.run(["make", "-C", ROOT, "--assume-old=.venv/.has-core", "train", *given], check=True)
    assert summary(folder)["status"] == "finished"


def test_the_repository_holds_no_symlink():
    """Git on Windows checks one out as a text file."""
    files = subprocess.run(["git", "-C", ROOT, "ls-files", "--stage"], capture_output=True, text=True)
    if files.returncode:
        pytest.skip("This is no git checkout.")
    assert "conf/sweep/seeds.yaml" in files.stdout
    assert not [line for line in files.stdout.splitlines() if line.startswith("120000")]


@pytest.mark.slow
def test_the_headline_preset_solves_pendulum():
    """On `sync`, which gives the same bits as `subproc`."""
    result = train("run", "env=pendulum", "eval.every=0", "eval.episodes=100", "eval.num_envs=50")
    assert result["eval_return"] > -250
    assert result["env_steps"] <= 100_000
