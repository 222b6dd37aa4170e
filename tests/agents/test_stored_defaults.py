"""Runs of release 0.2 go on with the defaults that they had. `expected.json` is that release's last row."""

import json
import math
import shutil
from pathlib import Path

import pytest
from gymnasium import spaces

from rl.agents.sac import SAC
from rl.core.spec import EnvSpec
from rl.nets import MLP
from tests.commands import ROOT, SMALL, resume, rows, slow, train
from tests.probes import UNIT


@pytest.mark.parametrize("name", ["discrete_sac", slow("td3_lap")])
def test_a_stored_run_learns_as_it_did(name):
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/agents.zip", ".")
    resume(name, "total_steps=80")
    wanted, row = json.loads(Path(name, "expected.json").read_text()), rows(name, "learn/q")[-1]
    assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_it_still_does_after_a_checkpoint_of_today():
    for folder in ("cut", "whole"):
        shutil.unpack_archive(ROOT / "tests/data/release-0.2/agents.zip", folder)
    resume("cut/discrete_sac", "total_steps=60")
    cut, whole = (resume(f"{folder}/discrete_sac", "total_steps=80") for folder in ("cut", "whole"))
    assert cut["weights_sha256"] == whole["weights_sha256"]


def test_discrete_sac_starts_with_todays_defaults_and_keeps_them():
    agent = SAC(EnvSpec(UNIT, spaces.Discrete(4)), MLP)
    agent.load_state_dict(agent.state_dict())
    assert agent.target_entropy == 0.3 * math.log(4) and not agent.as_published


@pytest.mark.slow
def test_a_stored_sweeps_lap_is_the_same_buffer_for_td7():
    stored = "buffer._target_=rl.buffers.prioritized.PrioritizedBuffer"
    old = train("old", *SMALL["td7"], "buffer=lap", stored, "total_steps=200")
    new = train("new", *SMALL["td7"], "buffer=lap", "total_steps=200")
    assert old["weights_sha256"] == new["weights_sha256"]
