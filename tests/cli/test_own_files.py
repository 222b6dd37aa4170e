"""A user's own agent and config files must never be passed over, or mixed, in silence."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from rl.runs import code_changes
from tests.commands import ROOT, SMALL, refusal, resume, run_here, train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "fix"), [("agent/ppo.yaml", "Rename it"), ("tuned/pendulum/ppo.yaml", "an experiment file")]
)
def test_a_file_that_a_shipped_one_hides_is_refused(file, fix):
    own = Path("mine", file)
    own.parent.mkdir(parents=True)
    own.write_text((ROOT / "conf" / file).read_text().replace("gamma: 0.9", "gamma: 0.5"))
    message = refusal(train, "run", "--config-dir=mine", *SMALL["ppo"], "total_steps=1")
    assert f"{own} would be ignored" in message and fix in message
    assert not Path("run").exists()
    assert train("other", "--config-dir=mine", *SMALL["a2c"], "total_steps=1")["status"] == "finished"
    shutil.copy(ROOT / "conf" / file, own)
    assert train("run", "--config-dir=mine", *SMALL["ppo"], "total_steps=1")["status"] == "finished"


@pytest.fixture
def copied_td3():
    """Made as docs/agents.md says."""
    Path("mine/agent").mkdir(parents=True)
    Path("mine/tuned/pendulum").mkdir(parents=True)
    shutil.copy(ROOT / "rl/agents/td3.py", "mine/my_td3.py")
    text = (ROOT / "conf/agent/td3.yaml").read_text()
    Path("mine/agent/my_td3.yaml").write_text(text.replace("rl.agents.td3.TD3", "my_td3.TD3"))
    preset = (ROOT / "docs/agents.md").read_text().partition("```yaml\n")[2].partition("```")[0]
    Path("mine/tuned/pendulum/my_td3.yaml").write_text(preset)
    yield ("--config-dir=mine", *SMALL["td3"], "agent=my_td3", "total_steps=100")
    as_a_new_process()


def as_a_new_process():
    sys.modules.pop("my_td3", None)
    code_changes._hash.cache_clear()


def test_a_copied_agent_with_the_originals_preset_trains_as_the_original(copied_td3):
    copy, original = train("copy", *copied_td3), train("original", *SMALL["td3"], "total_steps=100")
    assert yaml.safe_load(Path("copy/config.yaml").read_text())["agent"]["_target_"] == "my_td3.TD3"
    assert copy["weights_sha256"] == original["weights_sha256"]


@pytest.mark.slow
def test_an_edit_is_noticed_by_a_resume_and_by_the_report(copied_td3, capsys):
    def warnings(action, *arguments):
        capsys.readouterr()
        action(*arguments)
        return capsys.readouterr().err

    train("runs/0", *copied_td3)
    assert "has changed" not in warnings(resume, "runs/0", "total_steps=120")
    assert "separate rows" not in warnings(run_here, "rl.report", "runs")
    source = Path("mine/my_td3.py")
    source.write_text(source.read_text().replace("= batch.rewards +", "= -batch.rewards +"))
    as_a_new_process()
    train("runs/1", *copied_td3, "seed=1", "total_steps=120")
    assert "the code of my_td3." in warnings(run_here, "rl.report", "runs")
    assert resume("runs/0", "total_steps=150")["inexact"] == "the code of my_td3 has changed"
