"""The standard suites."""

import ctypes.util
import sys
import tempfile
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch

from rl.envs.atari import make_atari
from rl.envs.foraging import BatchedForaging
from rl.envs.lbf import Foraging
from rl.envs.minigrid import make_minigrid
from rl.envs.point_maze import make_point_maze
from tests.commands import SMALL, Started, refusal, resume, rows, run_here, slow, train
from tests.envs.playing import opened, resumed

SUITES = [
    slow("env=dmc +env.kwargs.time_limit=0.3"),
    slow("env=dmc env.task=reacher-easy +env.kwargs.time_limit=0.5 vec=subproc"),
    slow("env=gym env.id=dm_control/cartpole-swingup-v0"),
    "env=minigrid +env.kwargs.max_steps=20",
    slow("env=minigrid env.id=MiniGrid-Dynamic-Obstacles-5x5-v0"),
    slow("env=minatar"),
    slow("env=minatar env.game=asterix"),
    slow("env=lbf agent=mappo +env.kwargs.max_episode_steps=9"),
    slow("env=lbf agent=mappo vec=gpu"),
    slow("env=point_maze +env.kwargs.max_episode_steps=20"),
    *map(slow, ("env=ant", "env=humanoid", "env=swimmer", "env=bipedal_walker")),
]


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_it_trains_resumes_exactly_and_evaluates(suite, capsys):
    overrides = *SMALL["ppo"], *suite.split(), "eval.max_steps=30", "agent.learning_rate_schedule=constant"
    whole, _ = train("whole", *overrides, "total_steps=400"), train("run", *overrides, "total_steps=200")
    result = resume("run", "total_steps=400")
    assert (result["weights_sha256"], result["exact"]) == (whole["weights_sha256"], True)
    run_here("rl.evaluate", "run", "--episodes=2")
    assert "Mean return" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs the system's EGL library")
@pytest.mark.parametrize("name", ["dmc", "ant", "point_maze", "minigrid", "minatar"])
def test_it_is_filmed_without_a_display(name):
    overrides = *SMALL["ppo"], f"env={name}", "total_steps=1", "eval.max_steps=4", "eval.video=true"
    with Started.training("run", *overrides, DISPLAY=None, MUJOCO_GL=None) as run:
        assert run.wait() == 0, run.output
    (clip,) = Path("run/videos").iterdir()
    assert imageio.get_reader(clip).get_data(0).std() > 5


def test_the_small_suites_are_restored_in_mid_episode():
    from rl.envs.minatar import MinAtar

    grid = partial(make_minigrid, "MiniGrid-DoorKey-5x5-v0", {"max_steps": 7})
    for make in (partial(MinAtar, "breakout"), grid, partial(Foraging, "Foraging-5x5-2p-1f-v3")):
        assert resumed(partial(opened, make), 60, after=60) is None


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("dmc", "dm_control"),
        slow("minigrid", "minigrid.core.constants"),
        slow("minatar", "minatar"),
        slow("lbf", "lbforaging"),
        slow("point_maze", "gymnasium_robotics"),
    ],
)
def test_an_absent_suite_says_what_to_install(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"rl.envs.{name}", raising=False)
    monkeypatch.delattr(f"rl.envs.{name}", raising=False)
    assert f"pip install -e '.[{name}]'" in refusal(train, "run", f"env={name}")


def test_foraging_tells_its_time_limit_from_the_last_food():
    env = Foraging("Foraging-5x5-2p-1f-v3", {"max_episode_steps": 30})
    random, ends = np.random.default_rng(0), set()
    for seed in range(30):
        first, total = env.reset(seed=seed)[0], 0
        np.testing.assert_equal(env.reset(seed=seed)[0], first)
        while env.agents:
            _, rewards, terminated, truncated, infos = env.step({a: random.integers(6) for a in env.agents})
            total += sum(rewards.values())
        ends.add(
            (round(total), terminated["player_0"], truncated["player_1"], infos["player_0"]["is_success"])
        )
    assert ends == {(1, True, False, True), (0, False, True, False)}


def test_minigrid_shows_categories_and_success():
    env = make_minigrid("MiniGrid-Empty-5x5-v0")
    assert env.observation_space.contains(env.reset(seed=0)[0])
    assert [env.step(action)[4] for action in (2, 2, 1, 2, 2)] == [{}] * 4 + [{"is_success": True}]


def test_a_maze_leaves_no_file(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    make_point_maze("PointMaze_UMaze-v3").close()
    assert not list(Path().iterdir())


def test_atari_starts_with_no_ops_presses_nothing_and_goes_on_after_a_life():
    env = make_atari("Breakout", sticky_actions=0)
    assert len({env.reset(seed=seed)[1]["episode_frame_number"] for seed in range(3)}) > 1
    assert {env.step(0)[4]["lives"] for _ in range(60)} == {5}  # Without FIRE there is no ball.
    lives, terminated = [], False
    while not terminated:
        _, _, terminated, _, info = env.step(1)
        lives.append(info["lives"])
    assert sorted(set(lives)) == [0, 1, 2, 3, 4, 5]
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 108_000


@pytest.mark.slow
def test_atari_logs_the_whole_games_own_score():
    small = (
        "vec.num_envs=1",
        "agent.rollout_steps=500",
        "agent.minibatch_size=500",
        "agent.epochs=1",
        "net.hidden=[8]",
    )
    train(
        "run",
        "env=atari",
        "env.game=SpaceInvaders",
        *small,
        "total_steps=1000",
        "log.every=1",
        "eval.max_steps=5",
    )
    games = rows(
        "run", "train/return"
    )  # An invader is worth 5 to 30, and three lives last some 300 steps or more.
    assert games
    assert all(
        row["train/length"] > 250 and row["train/return"] % 2.5 == 0 < row["train/return"] for row in games
    )


def foraging_state(game):
    foods = np.zeros((game.max_num_food, 3), int)
    found = np.argwhere(game.field)[::-1]
    foods[: len(found)] = np.c_[found, game.field[tuple(found.T)]]
    players, levels = zip(*((player.position, player.level) for player in game.players), strict=True)
    state = {"players": players, "levels": levels, "foods": foods[:, :2], "sizes": foods[:, 2]}
    return {name: torch.tensor(np.array([values])) for name, values in state.items()} | {
        "total": torch.tensor([[game.field.sum()]])
    }


@pytest.mark.parametrize("name", [slow("5x5-2p-2f-coop"), "6x6-5p-3f", slow("5x5-3p-4f")])
def test_batched_foraging_plays_and_starts_as_the_package_does(name):
    arguments = f"Foraging-{name}-v3", {"penalty": 0.1}
    real, batched, random, paid = (
        Foraging(*arguments),
        BatchedForaging(*arguments),
        np.random.default_rng(0),
        0,
    )
    for seed in range(12 + 60 * ("coop" in name)):
        real.reset(seed=seed)
        state = foraging_state(real.game)
        while real.agents:
            actions = random.integers(1, 8, len(real.agents)).clip(max=5) % random.integers(5, 30)
            seen, rewards, terminated, _, _ = real.step(dict(zip(real.agents, actions, strict=True)))
            state, own_rewards, over = batched.advance(state, torch.tensor(actions[None]), None)
            np.testing.assert_equal(batched.observe(state)[0].numpy(), list(seen.values()))
            assert own_rewards[0].tolist() == pytest.approx(list(rewards.values()))
            assert over.item() == terminated["player_0"]
            paid += max(rewards.values()) > 0
    assert paid
    theirs = np.array([real.reset(seed=seed)[0]["player_0"] for seed in range(400)])
    uniforms = torch.rand(4000, batched.num_uniforms, generator=torch.Generator().manual_seed(0))
    ours = batched.observe(batched.start(uniforms))[:, 0].numpy()
    assert (abs(ours.mean(0) - theirs.mean(0)) <= 0.02 + 4 * theirs.std(0) / 20).all()
