"""Dict and Tuple actions, with choices and numbers mixed."""

import math

import numpy as np
import onnxruntime
import pytest
import torch

import rl
from rl.nets.actions import stochastic_head
from tests.commands import SMALL, refusal, resume, run_here, slow, train
from tests.metrics.own_envs import Panel, own_env


def test_the_parts_are_independent():
    head = stochastic_head("PPO", Panel.action_space, log_std_init=math.log(0.5))
    outputs = torch.tensor([[0, math.log(2), math.log(5), 0.2, 0, 0, math.log(3), 0]])
    log_prob, entropy = head.log_prob_and_entropy(outputs, torch.tensor([[2, 0.7, 1, 0]]))
    gaussian = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi))
    assert log_prob.item() == pytest.approx(math.log(5 / 8 * 1 / 2 * 3 / 4) + gaussian)
    choices = -sum(p * math.log(p) for p in (1 / 8, 2 / 8, 5 / 8, 1 / 2, 1 / 2, 3 / 4, 1 / 4))
    assert entropy.item() == pytest.approx(choices + 0.5 * math.log(2 * math.pi * math.e * 0.25))
    noise = head.noise((20_000,), torch.Generator().manual_seed(0))
    drawn = head.scaler(head.actions(outputs.expand(20_000, -1), noise))
    assert drawn.mean(0)[[0, 2, 3]].tolist() == pytest.approx([0.5, 0.5, 0.25], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["agent=ppo", "agent.rollout_steps=64", "agent.minibatch_size=128", "agent.epochs=4"],
        slow(["agent=a2c", "agent.rollout_steps=16", "vec=subproc", "num_workers=2", "total_steps=6000"]),
        slow(["agent=ppo", "agent.rollout_steps=64", "vec=external", "vec.autoreset_mode=same_step"]),
    ],
)
def test_it_is_learned_through_to_the_saved_policy(more):
    train("run", *own_env("Panel"), "total_steps=3000", "agent.learning_rate=5e-3", *more)
    policy = rl.load_policy("run")
    for lamp, (lever, dial, switches) in enumerate(Panel.BEST):
        assert Panel.action_space.contains(action := policy(lamp))
        assert (action["lever"], action["rest"][1].tolist()) == (lever, switches)
        assert action["rest"][0][0] == pytest.approx(dial, abs=0.6)


@pytest.mark.slow
def test_it_resumes_and_exports():
    overrides = *SMALL["ppo"], *own_env("Panel")
    whole, _ = train("whole", *overrides, "total_steps=200"), train("run", *overrides, "total_steps=100")
    result = resume("run", "total_steps=200")
    assert (result["weights_sha256"], result["exact"]) == (whole["weights_sha256"], True)
    run_here("rl.export", "run")
    session, wanted = onnxruntime.InferenceSession("run/policy.onnx"), rl.load_policy("run")(1)
    lever, dial = session.run(["action.lever", "action.rest.0"], {"observation": np.array([1])})
    assert (lever[0], dial[0]) == (wanted["lever"], pytest.approx(wanted["rest"][0]))


@pytest.mark.parametrize("agent", ["dqn", slow("sac"), slow("td3")])
def test_other_agents_refuse_it(agent):
    message = refusal(train, "run", *SMALL[agent], *own_env("Panel"))
    assert all(word in message for word in (f"agent {agent}", "Dict", "agent=ppo")), message
