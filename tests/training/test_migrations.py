"""Stored forms that the runs in tests/data do not reach."""

import pytest
import torch
from omegaconf import OmegaConf

from rl.accel.optimizer import Optimizer
from rl.runs import migrations


def test_a_compiled_step_finds_its_history_under_its_new_name():
    history = {"numbers": {}, "retraces": 3, "eager": None}
    worker = {"compile": {"Envs._turn/1": history}, "envs": {"snapshots": []}}
    run = {"exact": True, "tally": {}, "compile": {"PPO._turn/1": history, "PPO.update/1": {}}}
    migrations.migrate_checkpoint({"format": {"format": 2}, "run": run, "source": {"workers": [worker]}})
    assert run["compile"] == {"PPO._scan_step/1": history, "PPO.update/1": {}}
    assert worker["compile"] == {"Envs._scan_step/1": history}


@pytest.mark.parametrize(("record", "mission"), [({}, False), ({"links": {}}, None)])
def test_only_an_old_minigrid_run_has_its_mission_hidden(record, mission):
    config = OmegaConf.create({"env": {"_target_": "rl.envs.minigrid.make_minigrid"}, "log": {}, "eval": {}})
    migrations.migrate_provenance(record)
    migrations.migrate_config(config, record)
    assert config.env.get("mission") is mission


def test_a_parameter_that_an_old_optimiser_left_out_starts_with_no_moments():
    agent = torch.nn.Linear(2, 1)  # Two weights, and then the bias that was left out.
    agent.optimizer = Optimizer(agent.parameters(), 0.1)
    moments = {"counts": torch.tensor([3.0, 4.0]), "means": torch.ones(2), "squares": torch.full((2,), 2.0)}
    weights = {f"optimizer.{name}": value for name, value in moments.items()}
    saved = {
        "agent": agent.state_dict() | weights,
        "run": {"tally": {}},
        "blueprint": {"spec": {"num_envs": 1}},
    }
    migrations.migrate_learner(saved, agent, compiles=False)
    agent.load_state_dict(saved["agent"])
    assert {name: agent.optimizer.state_dict()[name].tolist() for name in moments} == {
        "counts": [[3, 4], [0, 0]],
        "means": [1, 1, 0],
        "squares": [2, 2, 0],
    }
