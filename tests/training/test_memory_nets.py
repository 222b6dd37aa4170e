"""Whole runs with each `memory_net`: they resume exactly, export, and refuse what would do nothing."""

import numpy as np
import pytest

import rl
from rl.agents.sac import SAC
from rl.agents.td3 import TD3
from rl.core.errors import ConfigError
from rl.envs.cue import Cue
from tests.commands import MEMORY, QUICK, ROOT, SMALL, merged, refusal, resume, run_here, slow, sweep, train
from tests.study.test_batched import BATCHED, SHORT, batches, is_as_alone
from tests.training.test_repeatability import assert_resumes_exactly

EXAMPLES = f"--config-dir={ROOT / 'examples'}"
NETS = {
    "gru": ("memory_net=gru",),
    "lstm": ("memory_net=lstm",),
    "transformer": ("memory_net=transformer", "memory_net.window=3", "memory_net.layers=2"),
    "own": (EXAMPLES, "memory_net=minimal_gru", "memory_net.units=5"),
}


def remembering(agent, net):
    return *SMALL[agent], "agent.memory=4", "agent.sequence_length=4", *NETS[net]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "net", "more"),
    [
        ("ppo", "transformer", ("compile=true",)),
        ("ppo", "lstm", ("vec=gpu", "device=cpu", "agent.memory_head=[5]")),
        ("a2c", "own", ()),
        ("ippo", "transformer", ("agent.share_parameters=false",)),
        ("sac", "gru", ("compile=true",)),
        ("sac", "transformer", ("buffer=per", "agent.n_step=2", "env=cartpole")),
        ("td3", "lstm", ("num_workers=1",)),
        ("rainbow", "transformer", ()),
        ("qmix", "lstm", ("agent.share_parameters=false",)),
    ],
)
def test_it_resumes_exactly(agent, net, more):
    assert_resumes_exactly(*remembering(agent, net), *more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "net"),
    [("ppo", "transformer"), ("ppo", "own"), ("sac", "gru"), ("td3", "transformer"), ("dqn", "lstm")],
)
def test_the_onnx_model_plays_an_episode_as_the_policy_does(agent, net):
    import onnxruntime

    train("run", *remembering(agent, net), "total_steps=200")
    run_here("rl.export", "run")
    policy, session = rl.load_policy("run"), onnxruntime.InferenceSession("run/policy.onnx")
    carry = {each.name: np.zeros((1, each.shape[1]), np.float32) for each in session.get_inputs()[1:]}
    policy.observation_space.seed(0)
    for _ in range(12):
        observation = policy.observation_space.sample()
        action, *after = session.run(None, {"observation": observation[None], **carry})
        np.testing.assert_allclose(action[0], policy(observation), atol=1e-5)
        carry = dict(zip(carry, after, strict=True))
    assert all(field.any() for field in carry.values())


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "net"), [("ppo", "transformer"), ("sac", "own")])
def test_a_member_of_a_batch_has_the_bits_of_a_lone_run(agent, net):
    overrides = *remembering(agent, net), *SHORT
    sweep("sweep", *overrides, BATCHED, "compile=auto", "seed=0,1")
    assert batches() == [["0", "1"]]
    is_as_alone("sweep/1", *overrides, "compile=true", "seed=1")


@pytest.mark.parametrize("agent", ["sac", slow("ppo")])
def test_a_saved_policy_has_the_chosen_memory(agent):
    train("run", *remembering(agent, "own"), "total_steps=80", "eval.max_steps=2")
    assert rl.load_policy("run").module.initial_carry((1, 1))["actor"].shape == (1, 1, 5)
    assert "memory_net" in refusal(resume, "run", "memory_net=lstm")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("memory_net=lstm",), "no effect with agent.memory=0"),
        slow((*SMALL["ppo"], "agent.memory=4", "memory_net.window=3"), "Add memory_net=transformer"),
        slow((*remembering("ppo", "transformer"), "memory_net.window=0"), "memory_net.window"),
        slow((*remembering("ppo", "transformer"), "memory_net.widow=3"), "Did you mean memory_net.window"),
        slow((*remembering("ppo", "lstm"), "memory_net.size=3"), "The size is agent.memory"),
        slow((*remembering("ppo", "lstm"), "memory_net=ltsm"), "lstm"),
        slow((*remembering("sac", "transformer"), "agent.burn_in=9"), "all 6 steps of its span"),
        slow((*remembering("a2c", "gru"), "agent.sequence_length=3"), "must divide agent.rollout_steps"),
        slow((*SMALL["ppo"], "agent.memory_head=[8]"), "with agent.memory=0"),
        slow((*remembering("ppo", "gru"), "agent.memory_head=8"), "memory_head must be a list of widths"),
        slow((*SMALL["sac"], "agent.burn_in=9"), "with agent.memory=0"),
        slow((*SMALL["sac"], *MEMORY, "buffer=lap"), "no memory"),
        slow((*SMALL["td7"], "agent.memory=4"), "takes no agent.memory"),
        slow((*SMALL["td7"], "memory_net=lstm"), "TD7 takes no memory_net"),
        slow((*SMALL["crossq"], "agent.memory=4"), "takes no agent.memory"),
        slow((*SMALL["crossq"], "+agent.memory=4"), "CrossQ's batch statistics"),
        slow(
            (*remembering("ppo", "transformer"), "memory_net.window=500_000", "agent.rollout_steps=65_536"),
            "A round's carries",
        ),
    ],
)
def test_a_memory_that_cannot_work_is_refused(overrides, message):
    assert message in refusal(train, "run", *overrides)


@pytest.mark.slow
def test_a_class_without_memory_still_takes_the_shipped_file():
    class Copied(TD3):
        def __init__(
            self, spec, net, critics, policy_delay, target_noise, target_noise_clip, exploration_noise, tau,
            rollout_steps, replay_ratio, learning_starts, batch_size, n_step, gamma, learning_rate,
            learning_rate_schedule, max_grad_norm, normalize_observations,
        ):  # fmt: skip
            super().__init__(spec, net, batch_size=batch_size)

    overrides = merged(*QUICK, *SMALL["td3"], "total_steps=9")
    assert rl.fit(*overrides, agent=Copied).summary["status"] == "finished"
    with pytest.raises(ConfigError, match=r"takes no agent\.memory"):
        rl.fit(*overrides, "agent.memory=4", agent=Copied)


@pytest.mark.slow
def test_a_loss_that_gives_the_critics_the_actors_memory_is_refused():
    class Own(SAC):
        def actor_loss(self, batch, noise):
            features = self.policy.encoder(batch.observations)
            return -self.actor_values(features, self.policy.gaussians(features)[0].tanh()).mean(), {}

    with pytest.raises(ConfigError, match="encoder_for_critics"):
        rl.fit(*merged(*QUICK, *SMALL["sac"], *MEMORY), agent=Own)


def test_the_cue_is_shown_once_and_asked_for_after_the_delay():
    env, rewards = Cue(delay=50), []
    for seed in range(8):
        seen = [env.reset(seed=seed)[0]] + [env.step(0)[0] for _ in range(50)]
        assert [time for time, each in enumerate(seen) if each[0]] == [0]
        assert [time for time, each in enumerate(seen) if each[2]] == [50]
        rewards.append(env.step(1)[1:3])
        assert rewards[-1] == (seen[0][0] > 0, True)
    assert len(set(rewards)) == 2
