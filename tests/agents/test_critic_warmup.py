"""PPO from a policy that has no critic: the critic learns first."""

import copy
from pathlib import Path

import pytest
import torch

import rl
from tests.commands import QUICK, SMALL, merged, refusal, slow, train
from tests.training.test_repeatability import assert_resumes_exactly

NETWORK = ("net.hidden=[8]", "agent.memory=4", "agent.sequence_length=4", "tuned=none")


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    """The overrides that fine-tune a student. A round has 64 env steps."""
    folder = tmp_path_factory.mktemp("student") / "run"
    train(folder, *SMALL["dagger"], *NETWORK, "total_steps=64", "agent.log_std_init=-2")
    return *SMALL["ppo"], *NETWORK, f"init_from={folder}", "eval.max_steps=2"


class Watches(rl.Callback):
    def __init__(self):
        self.policies, self.critics, self.rates = [], [], []

    def on_start(self, run):
        self.policies.append(copy.deepcopy(run.agent.policy.state_dict()))
        self.critics.append(torch.cat([p.detach().flatten() for p in run.agent.critic.parameters()]))

    def on_round(self, run):
        self.on_start(run)
        self.rates.append(float(run.agent.optimizer.learning_rate.value))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def still_rounds(self, part=""):
        first, *later = ({n: v for n, v in each.items() if n.startswith(part)} for each in self.policies)
        return sum(all(map(torch.equal, first.values(), each.values())) for each in later)


def watched(*overrides):
    rl.fit(*merged(*QUICK, *overrides), callbacks=[watches := Watches()], folder="run")
    return watches


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_the_policy_waits_for_a_tenth_of_the_run_and_then_starts_gently(tuning, compiled):
    watches = watched(*tuning, "agent.rollout_steps=4", "total_steps=400", f"compile={compiled}")
    student = rl.load_policy(tuning[-2].partition("=")[2]).module.state_dict()
    torch.testing.assert_close(watches.policies[0], student, atol=0, rtol=0)  # The deviation too.
    # Rounds of 16 steps: three begin within the first 40, and two more end by step 80.
    assert watches.still_rounds() == 3
    assert [rate / 3e-4 for rate in watches.rates[:6]] == pytest.approx([1, 1, 1, 24 / 40, 1, 1])
    assert not any(map(torch.equal, watches.critics, watches.critics[1:]))
    assert watches.still_rounds("encoder") == len(watches.rates)
    assert watches.policies[-1]["head.log_stds"] != -2


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "rounds"), [(0, 0), (128, 2)])
def test_the_keys_override_that(tuning, steps, rounds):
    watches = watched(*tuning, "total_steps=192", f"agent.critic_warmup={steps}", "agent.log_std_init=0")
    assert watches.still_rounds() == rounds and watches.policies[0]["head.log_stds"] == 0


@pytest.mark.slow
def test_a_run_that_brings_its_critic_needs_none(finished_run):
    watches = watched(*SMALL["ppo"], f"init_from={finished_run}", "total_steps=64")
    assert watches.still_rounds("actor") == watches.still_rounds("encoder") == 0


@pytest.mark.slow
def test_an_adaptive_rate_waits_too(tuning):
    keys = "agent.learning_rate_schedule=adaptive", "agent.critic_warmup=128", "total_steps=192"
    rates = watched(*tuning, *keys).rates
    assert rates[:2] == pytest.approx([3e-4] * 2) and rates[2] != pytest.approx(3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["agent.critic_warmup=400", "agent.critic_warmup=400 compile=true", ""])
def test_it_resumes_exactly(tuning, more):
    assert_resumes_exactly(*tuning, *more.split())


@pytest.mark.slow
def test_a_resume_from_step_0_still_warms_up(tuning):
    class Stops(rl.Callback):
        def on_start(self, run):
            if not Path("stopped").exists():
                run.stop()

    whole = train("whole", *tuning, "total_steps=200")
    rl.fit(*merged(*QUICK, *tuning, "total_steps=199"), callbacks=[Stops()], folder="cut")
    assert rl.load_policy("cut").env_steps == 0
    Path("stopped").touch()
    resumed = rl.fit("resume=cut", "total_steps=200", callbacks=[Stops()]).summary
    assert resumed["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.memory=8", "for a student its net, memory_net and agent.memory"),
        ("net.activation=relu", "would compute something else"),
        ("agent.normalize_observations=false", "the tensor policy.encoder"),
    ],
)
def test_another_network_is_refused(tuning, override, message):
    assert message in refusal(train, "run", *tuning, override)


@pytest.mark.slow
def test_the_critic_may_see_more_and_be_another_network():
    parts = "env=pendulum_parts", "tuned=none", "total_steps=64", "eval.max_steps=2"
    train("teacher", *SMALL["ppo"], *parts)
    train("student", *SMALL["dagger"], *parts, "agent.teacher=teacher", "agent.actor_keys=[angle]")
    tuning = (*SMALL["ppo"], *parts, "init_from=student")
    assert "its actor saw observation['angle']" in refusal(train, "all", *tuning)
    keys = "agent.actor_keys=[angle]", "agent.critic_keys=[velocity,angle]", "critic_net.hidden=[5]"
    assert train("tuned", *tuning, *keys)["status"] == "finished"
    # A student can also start from an actor that had a critic.
    again = "agent.teacher=teacher", "agent.actor_keys=[angle]", "init_from=tuned"
    assert train("again", *SMALL["dagger"], *parts, *again)["status"] == "finished"
