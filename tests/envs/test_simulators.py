"""The real simulators behind their adapters."""

import contextlib
import math
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import psutil
import pytest
import torch

from rl.envs.atari import make_atari
from rl.envs.highway import make_highway
from rl.envs.mpe import make_mpe
from rl.envs.spread import SimpleSpread
from rl.envs.vizdoom import Doom
from rl.vec.device.autoreset import AutoresetEnvs
from rl.vec.host import HostEnvs
from tests.commands import SMALL, Started, has_logged, resume, rows, run_here, slow, summary, train, until
from tests.rollouts import CPU


@pytest.mark.parametrize(
    "kwargs", [{}, {"N": 5, "local_ratio": 0.2, "continuous_actions": True, "max_cycles": 9}]
)
def test_the_batched_simple_spread_matches_mpe2_from_the_same_state(kwargs):
    env, rules, touched = make_mpe("simple_spread", kwargs), SimpleSpread(**kwargs), 0
    world = env.unwrapped.world

    def state():
        parts = (
            ("positions", world.agents, "p_pos"),
            ("velocities", world.agents, "p_vel"),
            ("landmarks", world.landmarks, "p_pos"),
        )
        return {
            n: torch.tensor(np.float32([[getattr(e.state, key) for e in group]])) for n, group, key in parts
        }

    for seed in range(8):
        env.reset(seed=seed)
        env.action_space("agent_0").seed(seed)
        for _ in range(rules.max_episode_steps):
            actions = {agent: env.action_space("agent_0").sample() for agent in env.agents}
            after, rewards, _ = rules.advance(state(), torch.tensor(np.array([list(actions.values())])), None)
            observations, wanted, *_ = env.step(actions)
            assert rewards[0].tolist() == pytest.approx(list(wanted.values()), abs=1e-5)
            assert rules.observe(after)[0].numpy() == pytest.approx(
                np.array(list(observations.values())), abs=1e-5
            )
            touched += len(set(wanted.values())) > 1
        assert not env.agents
    assert touched
    assert rules.global_state(after, rules.observe(after))[0].numpy() == pytest.approx(env.state(), abs=1e-5)
    ours, theirs = AutoresetEnvs(rules, 2, CPU, False), HostEnvs(lambda: env, CPU, "sync", 1)
    assert (ours.spec.team, ours.spec.state_space) == (theirs.spec.team, theirs.spec.state_space)
    starts = rules.start(torch.rand(999, rules.num_uniforms))
    assert all(
        0.99 < sign * starts[n].mul(sign).max() * sign <= 1
        for n in ("positions", "landmarks")
        for sign in (1, -1)
    )


def test_each_highway_vehicle_has_its_own_reward_and_end():
    env = make_highway(num_agents=2, config={"vehicles_count": 2, "duration": 3, "right_lane_reward": 0})
    env.reset(seed=0)
    env._env.controlled_vehicles[0].crashed = True
    _, rewards, terminated, truncated, _ = env.step({"vehicle_0": 1, "vehicle_1": 1})
    # On a scale from a crash's -1 to full speed's 0.4: a crash, and half of that speed's reward.
    assert rewards == pytest.approx({"vehicle_0": 0, "vehicle_1": 1.2 / 1.4}, abs=1e-3)
    assert (terminated, any(truncated.values()), env.agents) == (
        {"vehicle_0": True, "vehicle_1": False},
        False,
        ["vehicle_1"],
    )
    assert env.step({"vehicle_1": 3})[1]["vehicle_1"] > rewards["vehicle_1"]
    assert env.step({"vehicle_1": 1})[2:4] == ({"vehicle_1": False}, {"vehicle_1": True})


def test_atari_has_the_standard_preprocessing():
    env = make_atari("Breakout")
    observation, info = env.reset(seed=0)
    assert (observation.shape, observation.dtype, env.action_space.n) == ((4, 84, 84), np.uint8, 4)
    assert 1 <= info["episode_frame_number"] <= 30
    assert env.step(1)[4]["episode_frame_number"] == info["episode_frame_number"] + 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


def test_doom_tells_its_time_limit_from_an_end_and_leaves_nothing():
    children = set(psutil.Process().children())
    with Doom(frame_skip=100) as env:
        assert env.observation_space.contains(env.reset(seed=0)[0])
        *_, (observation, _, terminated, truncated, _) = (env.step(0) for _ in range(3))
        assert (terminated, truncated, observation["screen"].shape, observation["screen"].any()) == (
            False,
            True,
            (60, 80, 1),
            True,
        )
    assert (os.listdir(), set(psutil.Process().children())) == ([], children)


DOOM = (
    "env=vizdoom",
    "env.downscale=3",
    "vec.num_envs=1",
    "agent.rollout_steps=16",
    "agent.minibatch_size=16",
)


@pytest.mark.parametrize(
    ("vec", "number"),
    [
        ("sync", signal.SIGKILL),
        ("subproc", signal.SIGKILL),
        ("sync", signal.SIGINT),
        ("subproc", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_no_game_outlives_a_run(vec, number):
    with Started.training("run", *DOOM, f"vec={vec}", "log.every=1", TMPDIR=os.getcwd()) as run:
        until(has_logged("run"))
        (game,) = run.family("viz_instance_id")
        instance = game.cmdline()[game.cmdline().index("+viz_instance_id") + 1]
        for process in [run.process] if number == signal.SIGKILL else run.family():
            process.send_signal(number)
        run.wait()
        assert run.leaves_nothing()
    assert number == signal.SIGKILL or summary("run")["status"] == "interrupted"
    assert [
        path.name for path in Path().iterdir() if not path.name.startswith(("output", "torchinductor"))
    ] == ["run"]
    assert not list(Path("/dev/shm").glob(f"*{instance}*"))


def assert_trains_and_resumes(*overrides, exactly=True):
    settings = (*overrides, "vec.num_envs=2", "total_steps=60", "log.every=1", "checkpoint.every=20")
    whole = train("whole", "eval.max_steps=3", "eval.episodes=1", "eval.num_envs=1", *settings)
    assert all(math.isfinite(row["learn/grad_norm"]) for row in rows("whole", "learn/grad_norm"))
    shutil.copytree("whole", "cut")
    os.remove(max(Path("cut/checkpoints").glob("step-*")))
    resumed = resume("cut")
    assert (resumed["status"], resumed["exact"]) == ("finished", exactly)
    if exactly:
        assert resumed["weights_sha256"] == whole["weights_sha256"]


PPO = ("agent.rollout_steps=16", "agent.minibatch_size=16", "agent.epochs=1")
TINY = ("net.convolutions=[[4,8,8]]", "net.hidden=[]")


@pytest.mark.parametrize(
    "overrides",
    [
        ("env=mpe", "env.scenario=simple_speaker_listener", "+env.kwargs.max_cycles=7", "agent=mappo", *PPO),
        slow(("env=cleanup", "env.max_episode_steps=7", "agent=mappo", *PPO)),
        slow(("env=harvest", "env.max_episode_steps=7", "agent=ippo", "vec=gpu", *PPO)),
        slow(
            (
                "env=highway",
                "env.num_agents=2",
                "+env.config={vehicles_count:1,duration:7,observation:{vehicles_count:2}}",
                "agent=ippo",
                *PPO,
            )
        ),
        slow(("env=vizdoom", "env.frame_skip=30", *TINY, *PPO)),
        slow(
            (
                *SMALL["dqn"],
                "env=atari",
                "agent.learning_starts=20",
                "+env.kwargs.max_num_frames_per_episode=50",
                *TINY,
            )
        ),
    ],
    ids=["mpe", "cleanup", "harvest", "highway", "vizdoom", "atari"],
)
def test_each_trains_and_resumes_exactly(overrides):
    assert_trains_and_resumes(*overrides)


def test_a_team_is_filmed():
    train("run", "env=harvest", "env.max_episode_steps=4", "agent=ippo", *PPO, "total_steps=1")
    run_here("rl.evaluate", "run", "--episodes=2", "--video")
    with imageio.get_reader("run/episode.mp4") as video:
        assert video.count_frames() == 5


@pytest.mark.slow
def test_smarts_has_slow_cars_and_a_way_on_from_every_lane_and_repeats_a_seed():
    pytest.importorskip("smarts")
    from rl.envs.smarts import Smarts

    def keep_lanes(seed):
        env.reset(seed=seed)
        steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(20)]
        metres = [sum(step[1].get(agent, 0) for step in steps) for agent in env.possible_agents]
        assert min(metres) > 25  # In two seconds, at about 14 m/s.
        return np.array([[step[0][agent] for agent in env.possible_agents] for step in steps])

    with contextlib.closing(Smarts(odometer=True)) as env:
        first, other, again = keep_lanes(0), keep_lanes(1), keep_lanes(0)
        lanes = {env.reset(seed=seed)[0]["car_0"][5] for seed in range(6)}
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert first[-1, :, 2].min() > 25  # The odometer.
    assert len(lanes) > 1
    assert sorted(first[-1, :, 5]) == [0, 1, 2]  # Each is still in its lane.
    assert first[:, :, 10::4].min() < -5  # A neighbour is that much slower.


@pytest.mark.slow
def test_smarts_tells_its_time_limit_from_a_crash_and_trains():
    pytest.importorskip("smarts")
    from rl.envs.smarts import Smarts

    for limit, ending in ((5, "truncated"), (400, "terminated")):
        envs = HostEnvs(partial(Smarts, max_episode_steps=limit), CPU, "sync", 1)
        step, total = envs.reset([0]), 0
        assert step["alive"].all()
        while step["alive"].any():
            step = envs.step(torch.zeros(1, 3, dtype=torch.int64))
            total += step["rewards"].sum()
        envs.close()
        assert (step[ending].all(), total > 5) == (True, True)
    assert_trains_and_resumes(
        "env=smarts", "env.max_episode_steps=9", "agent=mappo", "vec=subproc", *PPO, exactly=False
    )
    assert not [child for child in psutil.Process().children(recursive=True) if "sumo" in child.name()]
