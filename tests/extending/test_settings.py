"""A class gets its parent's settings, and nothing that a command or `rl.fit` is given is passed over."""

from functools import partial
from pathlib import Path

import pytest
import yaml

import rl
import rl.train
from rl.agents.dqn import DQN
from rl.agents.droq import DroQ
from rl.agents.ppo import PPO
from rl.agents.tqc import TQC
from rl.config.nodes import located
from rl.core.errors import ConfigError
from rl.nets import MLP
from tests import habits
from tests.commands import QUICK, ROOT, refusal, run_here, slow, train

OWN_FILES = (
    "ppo",
    "a2c",
    "dqn",
    "sac",
    "td3",
    "td7",
    "tqc",
    "crossq",
    "flashsac",
    "qrdqn",
    "pqn",
    "vdn",
    "qmix",
    "maddpg",
)


class MyDQN(DQN):
    pass


class CheckedError(Exception):
    pass


@pytest.fixture
def config_of(monkeypatch):
    """The config that `rl.fit` would train with."""

    def stop(run):
        raise CheckedError(run.request.config)

    def config_of(*overrides, **objects):
        with pytest.raises(CheckedError) as caught:
            rl.fit(*overrides, **objects)
        return caught.value.args[0]

    monkeypatch.setattr(rl.train, "train", stop)
    return config_of


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def write(name, text):
    (path := Path("mine", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", ["rainbow", *map(slow, ("droq", *OWN_FILES))])
def test_a_subclass_has_its_parents_keys_buffer_network_and_presets(name, config_of):
    wanted = config_of(f"agent={name}")
    found = config_of(
        agent=type("Mine", (type("Mixin", (), {}), located(wanted["agent"]["_target_"], "")), {})
    )
    assert "Mine" in found["agent"].pop("_target_")
    del wanted["agent"]["_target_"]
    assert found == wanted


@pytest.mark.slow
def test_a_partials_keywords_go_before_the_files_and_after_the_overrides():
    agent, net = partial(DroQ, gamma=0.5, tau=0.25), partial(MLP, hidden=(3,))
    result = rl.fit(*QUICK, "total_steps=2", "eval.max_steps=2", "agent.tau=0.125", agent=agent, net=net)
    keys = saved(result.folder)["agent"]
    assert (keys["gamma"], keys["tau"], keys["replay_ratio"]) == (0.5, 0.125, 5)
    assert max(max(parameter.shape) for parameter in result.policy.module.parameters()) == 3


@pytest.mark.slow
def test_an_experiment_keeps_its_choice_and_its_keys_beside_given_objects(config_of):
    text = "# @package _global_\ndefaults:\n  - override /agent: d3qn\nenv:\n  level: 2\n"
    write("experiment/own.yaml", text)
    config = config_of("--config-dir=mine", "experiment=own", agent=MyDQN, env=habits.Plain)
    assert config["agent"]["dueling"] and config["env"] == {"_target_": "tests.habits.Plain", "level": 2}


@pytest.mark.slow
def test_a_subclass_of_an_own_agent_has_that_agents_file(config_of, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    mine = type("Mine", (located("reinforce.Reinforce", ""),), {})
    config = config_of("--config-dir", str(ROOT / "examples"), "net=residual", agent=mine)
    assert (config["agent"]["rollout_steps"], config["preset"]) == (256, None)


@pytest.mark.slow
def test_a_command_finds_the_parents_file_or_refuses_anothers():
    named = f"agent._target_={__name__}.MyDQN", "env=cartpole", "total_steps=1", "eval.max_steps=2"
    train("run", *named)
    assert saved("run")["preset"] == "cartpole/dqn"
    assert "Choose agent=droq" in refusal(train, "other", "agent=sac", "agent._target_=rl.agents.droq.DroQ")


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ([], {"agent": type("Both", (TQC, DroQ), {})}, "agent=droq or agent=tqc"),
        slow(["agent=sac"], {"agent": DroQ}, "Choose agent=droq"),
        (["agent._target_=rl.agents.a2c.A2C"], {"agent": PPO}, "both agent._target_ and agent="),
        (["hydra.run.dir=a"], {"folder": "b"}, "both hydra.run.dir and folder="),
        slow(["net=mlp_wide"], {"net": lambda inputs, outputs: None}, "net=mlp_wide would change nothing"),
        (["hydra/launcher=joblib"], {}, "would do nothing"),
        (["--config-dir", "nowhere"], {}, "a folder that exists"),
        (["--config-dir"], {}, "a folder that exists"),
        (["seed=${nothing}"], {}, "'nothing' not found"),
    ],
)
def test_what_fit_would_pass_over_is_refused(overrides, objects, message):
    with pytest.raises(ConfigError, match=message):
        rl.fit(*overrides, **objects)
    assert not list(Path().iterdir())


def test_a_finished_run_refuses_objects_that_it_did_not_have(finished_run):
    with pytest.raises(ConfigError, match="nothing as its callbacks"):
        rl.fit(f"resume={finished_run}", callbacks=[rl.Callback()])


@pytest.mark.parametrize(
    ("words", "fix"), [(["-m", "hydra.run.dir=a"], "hydra.sweep.dir"), (["hydra.sweep.dir=a"], "Add -m")]
)
@pytest.mark.slow
def test_a_key_of_the_other_mode_is_refused(words, fix):
    assert fix in refusal(run_here, "train.py", *words)


@pytest.mark.parametrize("command", [False, slow(True)])
def test_dotted_keys_and_several_config_dirs_count(config_of, command):
    text = "# @package _global_\nagent.epochs: 3\nagent:\n  gamma: 0.5\nenv:\n  kwargs.g: 2\n"
    write("experiment/own.yaml", text)
    Path("more/net").mkdir(parents=True)
    Path("more/net/thin.yaml").write_text("_target_: rl.nets.MLP\nhidden: [2]\n")
    words = "--config-dir=mine", "--config-dir=more", "experiment=own", "net=thin"
    if command:
        run_here("train.py", *words, *QUICK, "total_steps=1", "agent.rollout_steps=50", "hydra.run.dir=run")
    config = saved("run") if command else config_of(*words)
    assert (config["agent"]["epochs"], config["agent"]["gamma"]) == (3, 0.5)
    assert (config["env"]["kwargs"], config["net"]["hidden"]) == ({"g": 2}, [2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# @package _global_\nagent:\n\tgamma: 0.5\n", r"own.yaml, line 3.*not tabs"),
        ("# @package _global_\nseed: 1\nseed: 2\n", r"own.yaml, line 3.*duplicate key seed"),
        ("# @package _global_\nagent.gamma: 0.1\nagent: {gamma: 0.2}\n", "own.yaml sets agent.gamma twice"),
        ("defaults:\n  - override /env: cartpole\n", "own.yaml does not start with the line `# @package"),
    ],
)
def test_a_bad_file_is_named_with_its_fix(text, message):
    write("experiment/own.yaml", text)
    with pytest.raises(ConfigError, match=message):
        rl.fit("--config-dir=mine", "experiment=own")
