"""Whole runs under `compile=auto`: repeats, resumes, workers and batches."""

import pytest
import torch

import rl
from tests.commands import SMALL, curve, summary, sweep, train
from tests.training.test_repeatability import BUDGET, assert_resumes_exactly

RUNS = {
    "ppo": (*SMALL["ppo"], "vec=gpu", "tuned_vec=none"),
    "ppo on subproc": (*SMALL["ppo"], "vec=subproc"),
    "ppo with lagging workers": (*SMALL["ppo"], "num_workers=2", "policy_lag=1"),
    "sac with per": (*SMALL["sac"], "vec=gpu", "buffer=per"),
    "flashsac in bfloat16": (*SMALL["flashsac"], "vec=gpu", "precision=bf16", "critic_net.width=64"),
    "rainbow": (*SMALL["rainbow"], "vec=gpu"),
    "dqn with workers": (*SMALL["dqn"], "num_workers=2", "buffer.storage=host"),
    "qmix": SMALL["qmix"],
    "convolutions": (*SMALL["ppo"], "env=harvest", "agent=ippo", "vec=gpu", "env.num_agents=2"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_repeats_and_resumes_to_the_bit_and_its_policy_opens_on_the_cpu(name, device):
    overrides = *RUNS[name], f"device={device}", "compile=auto", "eval.max_steps=5"
    assert_resumes_exactly(*overrides)
    assert train("again", *BUDGET, *overrides)["weights_sha256"] == summary("whole")["weights_sha256"]
    assert not torch.backends.cudnn.deterministic
    streams = torch.cuda.get_rng_state_all()
    policy = rl.load_policy("cut")
    assert all(map(torch.equal, torch.cuda.get_rng_state_all(), streams))
    assert all(parameter.is_cpu for parameter in policy.module.parameters())


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn", "flashsac"])
def test_a_batch_repeats_and_its_members_agree_with_lone_runs(name, device, capsys):
    overrides = *SMALL[name], "vec=gpu", "tuned_vec=none", f"device={device}", "compile=auto"
    overrides += ("total_steps=130", "log.every=60", "eval.episodes=0")
    for folder in "first", "second":
        sweep(folder, *overrides, "hydra/launcher=batched", "seed=0,1", "agent.gamma=0.9,0.97")
    assert "member by member" not in capsys.readouterr().err
    assert curve("first/2") == curve("second/2")
    train("alone", *overrides, "seed=1", "agent.gamma=0.9")
    assert curve("first/2") == [pytest.approx(row, rel=2e-3, abs=2e-4) for row in curve("alone")]
