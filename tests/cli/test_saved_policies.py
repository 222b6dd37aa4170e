"""python -m rl.evaluate and python -m rl.export"""

import json

import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
from scipy import stats

import rl
from rl.core.seeding import Role, derived_seeds
from tests.commands import SMALL, probe, refusal, run_here, slow, train


@pytest.mark.slow
def test_evaluate_gives_the_mean_its_interval_and_a_video(capsys):
    train("run", *SMALL["a2c"], "total_steps=300", "eval.every=100")
    capsys.readouterr()
    run_here("rl.evaluate", "run", "--policy=best", "--episodes=40", "--json", "--video")
    result = json.loads(capsys.readouterr().out)
    policy, env, wanted = rl.load_policy("run", "best"), gymnasium.make("CartPole-v1"), []
    for seed in derived_seeds(0, Role.TEST_ENV, range(40)):
        observation, ends, steps = env.reset(seed=seed)[0], [], 0
        while not any(ends):
            (observation, _, *ends, _), steps = env.step(policy(observation)), steps + 1
        wanted.append(steps)
    assert (result["returns"], result["env_steps"]) == (wanted, policy.env_steps)
    half_width = 1.96 * stats.sem(wanted)
    margins = [result["mean"] - result["low"], result["high"] - result["mean"]]
    assert margins == pytest.approx([half_width] * 2, rel=0.2)
    with imageio.get_reader("run/episode.mp4") as video:
        assert video.count_frames() == wanted[0] + 1


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("rl.evaluate", ["--policy=7"], "Choose from: final, best"),
        ("rl.evaluate", ["--episodes=0"], "--episodes must be"),
        ("rl.evaluate", ["--video=film.txt"], ".mp4 or .gif"),
        ("rl.export", ["--policy=worst"], "Choose from: final, best"),
    ],
)
def test_bad_arguments(finished_run, command, arguments, message):
    assert message in refusal(run_here, command, finished_run, *arguments)
    assert "Give the folder" in refusal(run_here, command, "nowhere")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "observations", "actions", "inputs"),
    [
        ("ppo", "tuple", "box", ["observation.0", "observation.1"]),
        slow("a2c", "image", "multi_discrete", ["observation"]),
        slow("d3qn", "scalar", "discrete", ["observation"]),
        slow("sac", "box", "box", ["observation"]),
    ],
)
def test_an_exported_policy_maps_raw_observations_to_env_actions(agent, observations, actions, inputs):
    env = probe("Sampler", observations=observations, actions=actions)
    train(
        "run",
        *SMALL[agent],
        *env,
        "total_steps=200",
        "agent.normalize_observations=true",
        "agent.learning_rate=0.02",
    )
    run_here("rl.export", "run")
    policy, session = rl.load_policy("run"), onnxruntime.InferenceSession("run/policy.onnx")
    assert [given.name for given in session.get_inputs()] == inputs
    policy.observation_space.seed(1)
    for _ in range(20):
        observation = policy.observation_space.sample()
        parts = observation if len(inputs) > 1 else [observation]
        (action,) = session.run(
            None, {name: np.array([part]) for name, part in zip(inputs, parts, strict=True)}
        )
        assert policy.action_space.contains(action[0])
        np.testing.assert_allclose(action[0], policy(observation), rtol=1e-4, atol=1e-5)
