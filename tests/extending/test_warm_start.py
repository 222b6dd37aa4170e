from pathlib import Path

import numpy as np
import pytest
import torch

import rl
from rl.agents.ppo import PPO
from rl.core.checks import Positive, checked
from rl.core.errors import ConfigError
from rl.nets import Memory
from rl.runs.checkpoints import Checkpoints
from tests.commands import QUICK, SMALL, merged, probe, refusal, resume, slow, train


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


class RandomFeatures(torch.nn.Module):
    """No seed of the run decides its projection."""

    def __init__(self, inputs, outputs, trained=False, scale=1.0):
        super().__init__()
        self.head, self.scale = torch.nn.Linear(16, outputs), scale
        drawn = torch.tensor(np.random.default_rng().normal(size=(inputs, 16)), dtype=torch.float32)
        self.projection = torch.nn.Parameter(drawn) if trained else torch.nn.Buffer(drawn)

    def forward(self, features):
        return self.head(torch.sin(self.scale * features @ self.projection))


@pytest.mark.slow
@pytest.mark.parametrize("trained", [False, True])
def test_what_a_constructor_draws_without_a_seed_is_inherited_whatever_key_changes(trained):
    settings = (*QUICK, *SMALL["ppo"], "total_steps=1", f"net.trained={trained}")
    rl.fit(*settings, net=RandomFeatures, folder="old")
    rl.fit(*settings, "init_from=old", "agent.learning_rate=1e-5", net=RandomFeatures, folder="new")
    old, new = Checkpoints(Path("old")).load()["agent"], Checkpoints(Path("new")).load(0)["agent"]
    assert torch.equal(old["policy.actor.projection"], new["policy.actor.projection"])
    with pytest.raises(ConfigError, match="would compute something else"):
        rl.fit(*settings, "init_from=old", "net.scale=2.0", net=RandomFeatures, folder="other")


class Leaky(Memory):
    def __init__(self, size, keep=0.8, dropout=0.0):
        super().__init__(size)
        self.keep, self.write, self.dropout = keep, torch.nn.Linear(size, size), torch.nn.Dropout(dropout)

    def forward(self, inputs, carry):
        carry = self.keep * carry + self.write(inputs).tanh()
        return self.dropout(carry), carry


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac", "dqn"])
def test_a_memorys_key_may_change_only_if_its_weights_compute_the_same(agent):
    memory = "agent.memory=4", "agent.sequence_length=4", f"memory_net._target_={__name__}.Leaky"
    settings = (*SMALL[agent], *memory, "total_steps=1", "eval.max_steps=2")
    train("old", *settings)
    assert train("new", *settings, "init_from=old", "+memory_net.dropout=0.1")["status"] == "finished"
    message = refusal(train, "other", *settings, "init_from=old", "+memory_net.keep=0.5")
    assert "memory_net.keep=0.8" in message and "would compute something else" in message


class Penalised(PPO):
    @checked
    def __init__(self, spec, net, penalty: Positive = 0.5, **keys):
        super().__init__(spec, net, **keys)
        self.register_buffer("weight", torch.tensor(penalty))


@pytest.mark.slow
def test_a_key_that_had_a_schedule_starts_from_this_commands_value():
    settings = merged(*QUICK, *SMALL["ppo"], "total_steps=200", "eval.max_steps=2")
    rl.fit(*settings, "+schedules.penalty=[0.5,0]", agent=Penalised, folder="old")
    rl.fit(*settings, "init_from=old", agent=Penalised, folder="new")
    old, new = (Checkpoints(Path(folder)).load()["agent"]["weight"] for folder in ("old", "new"))
    assert old < 0.4 and new == 0.5
