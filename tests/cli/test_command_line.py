"""The command line and config files as people type them, and the stated limits."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rl
from rl.config import limits
from rl.runs.past_run import PastRun
from tests.commands import QUICK, ROOT, SMALL, probe, refusal, run_here, summary, sweep, train

TINY = (*SMALL["ppo"], "total_steps=1")


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.slow
def test_a_key_of_a_swept_group():
    sweep("runs", *SMALL["sac"], "agent=sac,td3", "agent.batch_size=24", "total_steps=1")
    assert [config(f"runs/{job}")["agent"]["batch_size"] for job in "01"] == [24, 24]
    assert "agent.batch_size=24" in PastRun("runs/1").overrides()
    assert "agent.batch_size?" in refusal(sweep, "wrong", "agent=sac,td3", "agent.batch_sise=24")
    assert "agent.temperature" in refusal(
        sweep, "one", "agent=sac,td3", "agent.temperature=1", "total_steps=1"
    )
    assert not list(Path().glob("*/*/config.yaml"))[2:]


@pytest.mark.slow
def test_flags_stand_anywhere(capsys):
    examples = ("--config-dir", ROOT / "examples")
    run_here("train.py", *QUICK, *examples, "env=corridor", "-m", "seed=0,1", *TINY, "hydra.sweep.dir=runs")
    assert [config(f"runs/{job}")["seed"] for job in "01"] == [0, 1]
    capsys.readouterr()
    run_here("train.py", "seed=7", "--cfg", "job", "agent=sac")
    assert "seed: 7" in capsys.readouterr().out


@pytest.mark.slow
def test_the_seed_in_an_interpolation_leaves_one_group_whose_overrides_repeat_it(capsys):
    sweep("runs", *TINY, *probe("Clock", length="${seed}"), "seed=10,11,12")
    assert [summary(f"runs/{job}")["eval_return"] for job in "012"] == [10, 11, 12]
    capsys.readouterr()
    run_here("rl.report", "runs")
    report = capsys.readouterr().out
    assert report.count("length=${seed}") == 1 and "\\" not in report
    run_here("train.py", "repeat=runs/0", "seed=15", "hydra.run.dir=again")
    assert summary("again")["eval_return"] == 15


def test_text_that_looks_like_an_interpolation_stays_text():
    own = ("+callbacks.own._target_=tests.cli.test_command_line.writing", r"+callbacks.own.text='a\${b}'")
    train("run", *TINY, *own)
    assert Path("text").read_text() == "a${b}"


def writing(text):
    Path("text").write_text(text)
    return rl.Callback()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("defaults:\n  - own\n", "includes itself"),
        ("defaults:\n  - other\n", "includes itself"),
        ("_a: &a\n  b: *a\n", "holds itself"),
        ("_a: " + "[" * 500 + "]" * 500, "nested deeper"),
        ("".join(f"_{n}: &{n} [{f'*{n - 1},' * 9 if n else 0}]\n" for n in range(12)), "more than the limit"),
    ],
    ids=["self", "circle", "anchor", "deep", "exponential"],
)
def test_a_config_without_end_gets_one_line_that_names_the_file(text, cause):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("# @package _global_\n" + text)
    Path("mine/experiment/other.yaml").write_text("# @package _global_\ndefaults:\n  - own\n")
    message = refusal(train, "run", "--config-dir=mine", "experiment=own")
    assert cause in message and re.search(r"mine/experiment/(own|other).yaml", message)
    assert "\n" not in message


TOO_LARGE = [
    ("vec.num_envs=300000000", "vec.num_envs"),
    ("-m seed=range(0,100000000)", "seed"),
    ("net.hidden=[900000,900000]", "net.hidden"),
    ("eval.episodes=1000000000000", "eval.episodes"),
    ("vec=gpu vec.num_envs=300000000", "vec.num_envs"),
    ("num_workers=100000", "num_workers"),
    ("agent.rollout_steps=1e12", "agent.rollout_steps"),
    ("agent=sac buffer.capacity=1e13", "buffer.capacity"),
    ("agent=sac agent.batch_size=1e12", "batch"),
    ("env=cartpole_no_velocity agent.memory=1000000", "agent.memory"),
    ("-m seed=range(200) agent.epochs=range(1,200)", "jobs"),
    ("env=gym env.id=CartPole-v1 vec=gpu total_steps=20000", "total_steps=20000"),
    ("+_a=" + "[" * 99 + "]" * 99, "_a"),
]
# Within the stated limits, and past 6 GiB.
TOO_LARGE_HERE = [
    ("net.hidden=[20000,20000]", "net.hidden"),
    ("num_workers=500", "num_workers"),
    ("agent=sac buffer.capacity=1e9", "buffer.capacity"),
    ("agent.rollout_steps=1e7 total_steps=1e9", "agent.rollout_steps"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("words", "key"), TOO_LARGE)
def test_a_size_past_its_limit_is_refused_by_name(words, key):
    assert key in refusal(run_here, "train.py", "logger=none", *words.split())
    assert not list(Path().rglob("*.*"))


@pytest.mark.slow
@pytest.mark.parametrize(("words", "key"), TOO_LARGE_HERE + TOO_LARGE)
def test_a_refusal_needs_little_memory_and_time(words, key):
    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, ROOT / "train.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped, timeout=60)
    assert done.returncode == 1
    assert key in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/configuration.md").read_text().partition("## Limits")[2]
    sizes = [value for name, value in vars(limits).items() if name.startswith("MOST_")]
    assert all(f"{size:,}" in page for size in (*sizes, *limits.MOST.values()))
    assert all(f"`{key}`" in page for key in limits.MOST)
