from pathlib import Path

import pytest
import torch

import rl
from rl.runs.checkpoints import Checkpoints
from tests.commands import SMALL, probe, refusal, resume, slow, train


@pytest.mark.parametrize("agent", [slow("ppo"), "sac", slow("dqn")])
def test_it_takes_the_networks_and_normalisers_and_nothing_else(agent):
    settings = (*SMALL[agent], "agent.normalize_observations=true", "total_steps=150")
    train("old", *settings)
    train("new", *settings, "seed=1", "init_from=old")
    old, new = Checkpoints(Path("old")).load()["agent"], Checkpoints(Path("new")).load(0)["agent"]
    fresh = ("optimizer.", "warming_up", "epsilon", "temperature", "_extra_state", "clip_range", "returns")
    taken = [name for name in old if not any(word in name for word in fresh)]
    assert any("encoder" in name for name in taken)
    assert all(torch.equal(old[name], new[name]) for name in taken)
    assert not any(new[name].any() for name in new if name.endswith("optimizer.means"))
    assert new.get("replay._extra_state", {"updates": 0})["updates"] == 0
    Path("old").rename("gone")
    assert resume("new", "total_steps=200")["exact"]
    assert rl.load_policy("new").env_steps >= 200


def test_the_number_of_envs_may_differ(finished_run):
    result = train("run", *SMALL["ppo"], "vec.num_envs=2", "total_steps=1", f"init_from={finished_run}")
    assert result["status"] == "finished"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("net.hidden=[64,7]",), "the tensor policy.actor."),
        (probe("Sampler"), "the tensor policy."),
        (("net.hidden=[64,64,64]",), "the tensor policy.actor."),
        (("init_from=nowhere",), "nowhere"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_by_the_tensors_name(finished_run, overrides, message):
    assert message in refusal(train, "run", f"init_from={finished_run}", *overrides)
    assert not Path("run").exists()
