import hashlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import rl
from rl.config.nodes import GROUPS, recipe, refuse_unknown_keys
from tests.commands import (
    QUICK,
    ROOT,
    SMALL,
    Started,
    probe,
    refusal,
    resume,
    rows,
    run_here,
    slow,
    summary,
    train,
)

TINY = (*SMALL["ppo"], "total_steps=64")


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_the_run_folder(finished_run):
    result, logged = summary(finished_run), rows(finished_run)
    assert (result["status"], result["env_steps"], len(result["weights_sha256"])) == ("finished", 640, 64)
    assert result["eval_return"] == logged[-1]["eval/return"]
    assert 0 < result["train_seconds"] < logged[-1]["seconds"] + 1
    assert [row["env_steps"] for row in rows(finished_run, "eval/return")] == [256, 448, 640]
    assert all(logged[-2][f"time/{phase}"] > 0 for phase in ("env", "acting", "learning", "evaluating"))
    assert config(finished_run)["agent"]["rollout_steps"] == 16
    start = json.loads((finished_run / "provenance.json").read_text())["starts"][0]
    assert "agent.epochs=2" in start["overrides"]
    assert start["packages"]["torch"] == torch.__version__
    assert start["hardware"]["cores"] == os.cpu_count()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=pendulm"], "no env=pendulm. Did you mean pendulum?"),
        (["agent=sacc"], "Did you mean sac?"),
        (["agnet=ppo"], "Did you mean agent?"),
        (["tuned=null"], "not null. Give one, or write tuned=none to turn it off."),
        (["log.info=[a,", "b]"], "The list in log.info=[a, is not closed."),
        (["net=64"], "net takes the name of a file, not 64."),
        (["-m", "optimizer=adam,null"], "not null. Give one, or leave it out."),
        (["agent.lr=0.1"], "Did you mean agent.learning_rate?"),
        (["agent=sac", "agent.temperatur=1"], "Did you mean agent.temperature?"),
        (["gamma=0.9"], "Did you mean agent.gamma?"),
        (["+agent.gama=0.9"], "no config key agent.gama. Did you mean agent.gamma?"),
        (["agent=sac", "buffer.alpha=1"], "Add buffer=per"),
        (["env._target_=tests.probes.Clok"], "tests.probes has no Clok. Did you mean Clock?"),
        (["--seed", "1"], "seed=VALUE"),
        (["+total_step=5"], "Did you mean total_steps?"),
        (["+eval.episode=5"], "Did you mean eval.episodes?"),
        (["env.kwargs.g=5"], "+env.kwargs.g=VALUE"),
        (["+env.kwargs.gravity=5"], "unexpected keyword argument 'gravity'"),
        (["env=gym"], "env.id needs a value"),
        (["env=gym", "env.id=Pendulun-v1"], "Did you mean Pendulum-v1?"),
        (["env=gym", "env.id=nowhere:Env-v0"], "no module nowhere"),
        (["env._target_=nowhere.Env"], "env._target_ is nowhere.Env, which cannot be loaded"),
        (["agent=dqn"], "needs Discrete actions. Try agent=sac"),
        (["agent=td3", "env=cartpole"], "needs a Box with finite bounds. Try agent=dqn"),
        (probe("Sampler", actions="text"), "agent ppo cannot handle the env's action space"),
        (probe("Sampler", observations="text"), "no fixed size"),
        (["vec.num_envs=0"], "vec.num_envs must be a whole number of at least 1, not 0"),
        (["vec=subproc", "vec.timeout=-1"], "vec.timeout must be a number above 0"),
        (["agent.learning_rate=-1e-3"], "agent.learning_rate must be a number above 0"),
        (["agent.gamma=1.01"], "agent.gamma must be a number from 0 to 1"),
        (["agent.minibatch_size=99999"], "agent.minibatch_size is 99999, but a rollout has only"),
        (["net.activation=rellu"], "net.activation cannot be 'rellu'. Did you mean relu?"),
        (["total_steps=2.5"], "total_steps must be a whole number"),
        (["total_steps=many"], "total_steps must be a whole number"),
        (["seed=("], "Cannot read the override seed=("),
        (["policy_lag=1"], "num_workers of at least 1"),
        (["buffer=per"], "buffer=per cannot serve an on-policy agent"),
        (["agent=sac", "buffer.capacity=1e13"], "GiB of memory is free"),
        (["agent=sac", "buffer.capacity=10"], "too small for a batch"),
        (["agent=sac", "buffer.capacity=300", "agent.n_step=400"], "too small for a window"),
        (
            ["env=hopper", "vec=gpu"],
            "cleanup. For a GPU learner with envs on the CPU, use vec=subproc device=cuda",
        ),
        (["vec=gpu", "num_workers=1"], "num_workers=0"),
        (["device=cuda:99"], "Use device=cpu"),
        (["compile=cudagraphs"], "needs a GPU"),
        (["check_env=true", *probe("Faulty", fault="negative")], "outside its space"),
        (["check_env=true", *probe("Faulty", fault="float64")], "has dtype float64"),
        (
            ["check_env=true", *probe("Faulty", fault="nan_reward")],
            "step 2: the reward must be one finite number",
        ),
        (["check_env=true", *probe("Faulty", fault="nan_observation")], "holds NaN"),
        (["check_env=true", *probe("Faulty", fault="unseeded")], "same seed and actions differ"),
    ],
    ids=lambda value: " ".join(value) if not isinstance(value, str) else "",
)
def test_bad_input_gets_one_message_and_leaves_nothing(overrides, message):
    text = refusal(train, "run", *overrides)
    assert message in text
    assert "Traceback" not in text
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_missing_extra_names_its_install_command(tmp_path):
    (tmp_path / "mujoco.py").write_text("raise ModuleNotFoundError('No module named mujoco')")
    with Started.training("run", "env=hopper", "vec=subproc", PYTHONPATH=str(tmp_path)) as run:
        assert run.wait() == 1
        assert not run.family()
    assert run.output.count("\n") == 1
    assert "pip install -e '.[mujoco]'" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["1e2", "1_00"])
def test_ways_to_write_a_budget(steps):
    assert train("run", *TINY, f"total_steps={steps}", "check_env=true")["env_steps"] == 128


@pytest.mark.slow
def test_every_preset_loads_and_names_real_keys():
    presets = [
        path.relative_to(ROOT / "conf").with_suffix("").parts for path in ROOT.glob("conf/tuned*/**/*.yaml")
    ]
    assert len(presets) > 20
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for _, *choices in presets:
            overrides = [f"{g}={c}" for g, c in zip(("agent", "env", "vec"), reversed(choices), strict=False)]
            if choices[0] == "legged":  # It belongs to no env, and is chosen by name.
                overrides = ["tuned=legged/ppo"]
            composed = OmegaConf.to_container(hydra.compose("config", overrides), resolve=True)
            assert composed["preset"] == "/".join(choices)
            refuse_unknown_keys(composed)
            composed["agent"].pop("share_parameters", None)
            composed["env"].pop("batched", None)
            assert all(
                recipe(composed[group], group) for group in GROUPS if (group, choices[0]) != ("env", "smarts")
            )


@pytest.mark.slow
def test_the_scores_page_and_the_experiment_files_agree():
    page = (ROOT / "docs/scores.md").read_text().partition("## Classic control")[0]
    table = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", page, re.MULTILINE)
    assert {name for name, _ in table} == {p.stem for p in ROOT.glob("conf/experiment/*.yaml")} - {"paper"}
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for name, steps in table:
            composed = OmegaConf.to_container(hydra.compose("config", [f"experiment={name}"]), resolve=True)
            refuse_unknown_keys(composed)
            assert name.startswith(composed["preset"].replace("/", "_"))
            assert f"{composed['total_steps']:,}" == steps


def test_the_command_line_beats_the_preset(capsys):
    train("run", "total_steps=1", "agent.gamma=0.5", "agent.epochs=1")
    preset = yaml.safe_load((ROOT / "conf/tuned/pendulum/ppo.yaml").read_text())["agent"]
    assert config("run")["agent"]["gamma"] == 0.5 != preset["gamma"]
    assert config("run")["agent"]["rollout_steps"] == preset["rollout_steps"]
    assert "Preset: pendulum/ppo" in capsys.readouterr().err


@pytest.mark.parametrize("vec", ["sync", slow("subproc"), slow("gpu")])
def test_an_env_and_an_agent_from_outside_the_repository(vec):
    outside = shutil.copytree(ROOT / "examples", Path("my things é").resolve())
    overrides = ("env=corridor", "agent=reinforce", "agent.rollout_steps=32", "vec.num_envs=8", f"vec={vec}")
    result = train(
        "runs é/it's (1)", f"--config-dir={outside}", *overrides, "total_steps=5000", "eval.episodes=9"
    )
    assert result["eval_return"] >= -10
    assert rl.load_policy("runs é/it's (1)")([3.0]) == 1
    assert resume("runs é/it's (1)", "total_steps=5300")["exact"]


@pytest.mark.slow
def test_relative_paths_keep_their_meaning_in_children_and_on_resume(monkeypatch):
    Path("length.txt").write_text("4")
    assert train("run", *TINY, *probe("ReadsFile", path="length.txt"), "vec=subproc")["eval_return"] == 4
    monkeypatch.chdir("run")
    assert resume(".", "total_steps=200")["eval_return"] == 4


@pytest.mark.slow
def test_yaml_as_editors_save_it():
    text = "# @package _global_\nagent:\n  learning_rate: 3e-4  # é\n"
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/clean.yaml").write_text(text)
    Path("mine/experiment/windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    Path("mine/experiment/wide.yaml").write_text(text, encoding="utf-16")
    Path("mine/experiment/broken.yaml").write_text(text + "   gamma: [\n")
    Path("mine/experiment/marked.yaml").write_text("---\n# Über\n" + text)
    Path("mine/experiment/bare.yaml").write_text("total_steps: 5\n")
    Path("mine/experiment/short.yml").write_text(text)
    assert "@package _global_" in refusal(train, "c", "--config-dir=mine", "experiment=bare")
    assert ".yaml" in refusal(train, "d", "--config-dir=mine", "experiment=short")
    for name in ("clean", "windows", "marked"):
        train(name, "--config-dir=mine", *TINY, f"experiment={name}")
    assert config("clean") == config("windows") == config("marked")
    assert config("clean")["agent"]["learning_rate"] == 0.0003
    assert re.search(r"broken.yaml, line 4", refusal(train, "a", "--config-dir=mine", "experiment=broken"))
    assert re.search(r"wide.* is not UTF-8", refusal(train, "b", "--config-dir=mine", "experiment=wide"))


@pytest.mark.slow
def test_a_run_repeats_from_its_saved_config_after_its_preset_has_changed():
    preset = Path("mine/tuned/gym/ppo.yaml")
    preset.parent.mkdir(parents=True)
    preset.write_text("# @package _global_\nagent: {gamma: 0.5}\n")
    first = train("first", "--config-dir=mine", *TINY, *probe("Sampler"))
    preset.write_text("# @package _global_\nagent: {gamma: 0.9}\n")
    run_here("train.py", "--config-dir=mine", "repeat=first", "hydra.run.dir=again")
    run_here("train.py", "repeat=first", "hydra.run.dir=other", "seed=1")
    assert config("again")["agent"]["gamma"] == 0.5
    assert summary("again")["weights_sha256"] == first["weights_sha256"] != summary("other")["weights_sha256"]


def test_provenance_has_the_commit_and_diff_and_no_credential(monkeypatch):
    def git(*arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        return subprocess.run(
            ["git", *identity, *arguments], check=True, capture_output=True, text=True
        ).stdout

    Path("notes.py").write_text("")
    for command in (("init",), ("add", "."), ("commit", "-m", "Start")):
        git(*command)
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    Path("notes.py").write_text(
        "speed = 2\npassword = 'in-the-diff'\nurl = 'https://me:in-a-url@localhost'\n"
    )
    train(
        "run",
        *TINY,
        "+_login.user=${oc.env:SOME_API_KEY}",
        "+_login.token=on-the-command-line",
        "save_diff=true",
    )
    repository = json.loads(Path("run/provenance.json").read_text())["starts"][0]["git"][0]
    assert repository["commit"] == git("rev-parse", "HEAD").strip()
    assert "+speed = 2" in repository["diff"]
    saved = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert not re.search(b"from-the-environment|in-the-diff|in-a-url|on-the-command-line", saved)
    assert "_login.token needs a value" in refusal(resume, "run")
    assert resume("run", "_login.token=again")["status"] == "finished"

    Path("notes.py").write_text("x = 'under-no-name'\n")
    train("plain", *TINY, "+_header='Bearer in-a-header'")
    text = Path("plain/provenance.json").read_text()
    digest = hashlib.sha256(Path("notes.py").read_bytes()).hexdigest()
    assert json.loads(text)["starts"][0]["git"][0]["changed"] == {"notes.py": digest}
    assert not re.search("under-no-name|in-a-header", text + Path("plain/config.yaml").read_text())


@pytest.mark.slow
def test_a_multirun_gives_each_job_its_own_preset_and_folder():
    run_here(
        "train.py", "-m", *QUICK, "env=cartpole", "agent=ppo,a2c", "total_steps=1", "hydra.sweep.dir=sweep"
    )
    assert [config(f"sweep/{job}")["preset"] for job in "01"] == ["cartpole/ppo", "cartpole/a2c"]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_anything_else_plain_lines(capsys):
    settings = (*SMALL["a2c"], "total_steps=300", "log.every=100")
    train("plain", *settings)
    plain = capsys.readouterr()
    assert re.search(r"step \d+ of 300: return [\d.]+, [\d,]+ steps/s, [\d:]+ left\n", plain.out)
    assert "\r" not in plain.out + plain.err
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run(
        [sys.executable, ROOT / "train.py", *QUICK, *settings], stdout=terminal, stderr=terminal, check=True
    )
    assert re.search(
        r"\r100% .* 300/300, return [\d.]+, .* steps/s, [\d:]+ left", os.read(screen, 1 << 16).decode()
    )
    os.close(screen)
    os.close(terminal)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rl.train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "agent: a2c" in done.stdout
    assert not re.search(r"\| +(torch|wandb|gymnasium)$", done.stderr, re.MULTILINE)
