"""The manual's Python and YAML blocks, and that no command of it goes without a test."""

import re
import runpy
import shutil
from pathlib import Path

import gymnasium
import pytest
import yaml

import rl
from tests.commands import QUICK, ROOT, SMALL, merged, slow, summary, train
from tests.test_manual import COMMAND, FILE, PAGES, write_files

# The commands that test_manual.py leaves out, by how they start, and what runs each.
ELSEWHERE = {
    "python examples/fine_tune.py": ("tests/extending/test_examples.py", 'script("fine_tune"'),
    "python examples/one_file.py": ("tests/extending/test_examples.py", 'script("one_file"'),
    "pip install -e '.[mjlab,export]'": ("Makefile", "-e '.[mjlab,export]'"),
    "wandb login": ("tests/cli/test_wandb.py", "def test_a_plain_wandb_login_is_found"),
    "export WANDB_API_KEY": ("tests/cli/test_wandb.py", "def test_with_a_key_in_the_environment"),
    "wandb sync": ("tests/cli/test_wandb.py", "one_command_uploads_all"),
    "sbatch --requeue": ("tests/platforms/test_slurm.py", "def test_a_requeued_sbatch_job_resumes_itself"),
    "make train": ("tests/cli/test_install.py", "def test_make_train"),
    "make test": ("Makefile", "\ntest:"),
    "make test-slurm": ("Makefile", "\ntest-slurm:"),
    "make test-windows": ("Makefile", "\ntest-windows:"),
    "python3 -m venv .venv": ("Makefile", "-m venv .venv"),
    "pip install -c constraints.txt -e": ("Makefile", "-c constraints.txt -e"),
}


def blocks(page, language):
    """Without the files, which the page's commands use."""
    return re.findall(rf"```{language}\n(.*?)```", FILE.sub("", page.read_text()), re.DOTALL)


def test_every_block_is_of_a_kind_that_a_test_runs():
    for page in PAGES:
        assert set(re.findall(r"^```(.*)", page.read_text(), re.MULTILINE)[::2]) <= {"bash", "python", "yaml"}
        for line in "".join(blocks(page, "bash")).splitlines():
            assert COMMAND.match(line) or line.startswith(tuple(ELSEWHERE)), (page.name, line)
    for file, text in ELSEWHERE.values():
        assert text in (ROOT / file).read_text()
    # The one in agents.md is test_own_files.py's.
    assert [page.stem for page in PAGES for _ in blocks(page, "yaml")] == ["agents"]


def test_each_file_is_named_by_a_command_or_by_another_file():
    for page in PAGES:
        files = FILE.findall(page.read_text())
        uses = "".join([*blocks(page, "bash"), *(text for _, text in files)])
        for name, _ in files:
            assert re.search(rf"(=|_target_: ){Path(name).stem}\b", uses), (page.name, name)


def pages_with_python():
    """Other tests cover `rl.fit` by default, so of the pages that train only the README is not slow."""
    for page in PAGES:
        if code := "".join(blocks(page, "python")):
            case = slow if "rl.fit(" in code and page.stem != "README" else pytest.param
            yield case(page, id=page.stem)


@pytest.mark.parametrize("page", list(pages_with_python()))
def test_the_python_runs(page, finished_run, monkeypatch):
    """A page's blocks are one program."""
    fit, results = rl.fit, []

    def small_fit(*overrides, **objects):
        agent = re.search(r"agent=(\w+)", " ".join(overrides))
        small = [o for o in SMALL[agent[1] if agent else "ppo"] if not o.startswith("net.")]
        results.append(fit(*merged(*overrides, *QUICK, *small, "total_steps=100"), **objects))
        return results[-1]

    monkeypatch.setattr(rl, "fit", small_fit)
    shutil.copytree(finished_run, "RUN_DIR")
    code = "\n".join(blocks(page, "python"))
    Path("page.py").write_text(code)
    names = runpy.run_path("page.py", run_name="__main__")
    assert [result.summary["status"] for result in results] == ["finished"] * code.count("rl.fit(")
    if "action" in names:
        assert names["action"] in names["policy"].action_space
    if "envs" in names:
        names["envs"].close()
        assert isinstance(names["envs"], gymnasium.vector.VectorEnv)


@pytest.mark.parametrize(
    ("page", "overrides", "agent"),
    [
        ("configuration", ("experiment=long", "buffer.capacity=999"), "DQN"),
        ("envs", ("env=vectorized", "vec=external", "agent.rollout_steps=16"), "PPO"),
    ],
)
def test_the_yaml_trains(page, overrides, agent):
    write_files(ROOT / f"docs/{page}.md")
    train("run", "--config-dir=mine", *overrides, "total_steps=1")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert summary("run")["status"] == "finished"
    assert (config["env"]["id"], config["agent"]["_target_"].rpartition(".")[2]) == ("CartPole-v1", agent)
