"""env=playground and env=craftax. Nearly all of the time is JAX's compiling, so every batch has two envs."""

import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rl
from rl.core.errors import ConfigError
from rl.envs.jax.craftax import Craftax
from rl.envs.jax.playground import Playground
from tests import test_manual
from tests.commands import curve, refusal, resume, rows, run_here, train
from tests.simulators.test_jax import CPU, SMALL, assert_resumes, assert_same, played

pytestmark = pytest.mark.simulators

ROBOT = "tests.simulators.playground_probes:StandInRobot"
HEALTH = 7 * 9 * 21 + 12  # Its place in the observation of Craftax-Classic, after the view and inventory.
STILL = torch.zeros(2, 2)


@pytest.fixture(scope="module", autouse=True)
def compiled_once(tmp_path_factory):
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(tmp_path_factory.mktemp("jax"))
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder)
        yield


def edit(simulator, changes):
    """Overwrites the saved arrays whose names end in these keys."""
    state = simulator.state_dict()
    for ending, values in changes.items():
        (name,) = [name for name in state if name.endswith(ending)]
        state[name] = torch.tensor(values).to(state[name])
    simulator.load_state_dict(state)


@pytest.fixture(scope="module")
def cartpole():
    return Playground("CartpoleBalance", 2, CPU)


def test_cartpole_moves_as_in_mujoco_and_shows_its_last_observation(cartpole):
    import mujoco

    first = cartpole.reset(0)
    edit(cartpole, {"steps": [995, 0]})
    model = cartpole._task.mj_model
    data, (position, cosine, sine, *velocities) = mujoco.MjData(model), first[0].tolist()
    data.qpos, data.qvel, data.ctrl = [position, math.atan2(sine, cosine)], velocities, 1
    mujoco.mj_step(model, data, 5)
    steps = played(cartpole, torch.ones(5, 2, 1))
    observations, _, terminated, truncated, infos = steps[-1]
    assert (terminated.tolist(), truncated.tolist()) == ([False, False], [True, False])
    np.testing.assert_allclose(infos["final_obs"][0, [0, 3, 4]], [data.qpos[0], *data.qvel], atol=1e-4)
    assert infos["final_obs"][0, 3] > 0.3 > observations[0, 3].abs()
    assert observations[0, 0] != first[0, 0]  # Playground's own wrapper would start from there again.
    torch.testing.assert_close(infos["reward/upright_sum"], sum(step[4]["reward/upright"] for step in steps))


def test_cartpole_resumes_to_the_bit(cartpole):
    actions = torch.rand((12, 2, 1), generator=torch.Generator().manual_seed(0))
    cartpole.reset(1)
    edit(cartpole, {"steps": [992, 998]})
    assert any(step[3].any() for step in assert_resumes(cartpole, actions[:4], actions[4:]))


def test_an_action_is_repeated_until_the_task_terminates():
    robot = Playground(
        ROBOT, 2, CPU, {"action_repeat": 2, "falls_at": 3, "reward": {"scales": {"push": 10.0}}}
    )
    robot.reset(0)
    steps = played(robot, [STILL] * 3)
    assert [step[1][0].item() for step in steps] == [10 + 20, 30, 10 + 20]
    assert [(step[2][0].item(), step[3][0].item()) for step in steps] == [(0, 0), (1, 0), (0, 0)]
    assert [step[4]["reward/push_sum"][0].item() for step in steps] == [30, 60, 30]
    assert [step[4]["step"][0].item() for step in steps] == [2, 3, 2]


def test_a_time_out_has_the_critics_last_entry_and_a_new_episode_new_dynamics():
    robot = Playground(ROBOT, 2, CPU)
    assert (robot.actor_keys, robot.critic_keys) == (["state"], ["privileged_state"])
    frictions = robot.reset(0)["privileged_state"][:, 1]
    observations, _, terminated, truncated, infos = played(robot, [STILL] * 5)[-1]
    assert truncated.all() and not terminated.any()
    assert_same(infos["final_obs"]["privileged_state"], torch.stack([torch.full((2,), 5.0), frictions], 1))
    assert (observations["privileged_state"][:, 1] != frictions).all()


def test_a_robot_trains_resumes_evaluates_and_exports(capsys):
    common = "env=playground", f"env.task={ROBOT}", *SMALL, "log.every=16", "eval.every=32"
    common += ("agent.learning_rate_schedule=constant",)
    train("whole", *common, "total_steps=64")
    for name in ("eval/return", "eval/reward/push_sum", "train/reward/push_sum"):
        assert {row[name] for row in rows("whole", name)} == {15}
    train("parts", *common, "total_steps=32")
    resume("parts", "total_steps=64")
    assert curve("parts") == curve("whole")
    assert rl.load_policy("whole")({"state": np.float32([1])}).shape == (2,)
    capsys.readouterr()
    run_here("rl.evaluate", "whole", "--episodes=2")
    assert "15" in capsys.readouterr().out
    run_here("rl.export", "whole")
    assert list(Path("whole").rglob("*.onnx"))


def test_sac_trains_on_a_robot():
    small = "vec.num_envs=2", "net.hidden=[8]", "agent.learning_starts=20", "agent.batch_size=8"
    small += "buffer.capacity=200", "total_steps=64", "eval.process=false"
    assert (
        train("run", "env=playground", f"env.task={ROBOT}", "vec=gpu", "agent=sac", *small)["eval_return"]
        == 15
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.task=CartpoleBalanse"], "Did you mean CartpoleBalance?"),
        (["+env.kwargs.action_repeet=2"], "Did you mean action_repeat?"),
        (["+env.kwargs.action_repeat=0"], "env.kwargs.action_repeat must be a whole number of at least 1"),
        (["+env.kwargs.ctrl_dt=fast"], "env.kwargs.ctrl_dt must be like 0.01, not 'fast'"),
        (["+env.kwargs.impl=warp"], "Leave out impl and vision"),
        (["+env.kwargs.vision=true"], "Leave out impl and vision"),
        (["env=craftax", "+env.kwargs.day_lenght=2"], "Did you mean day_length?"),
        (["env=craftax", "+env.kwargs.map_size=9"], "env.kwargs.map_size must be a list like [64, 64]"),
    ],
)
def test_a_mistake_gets_one_message(overrides, message):
    assert message in refusal(train, "run", "env=playground", *SMALL, *overrides)


def test_robots_without_their_assets_get_the_command_and_start_no_download(monkeypatch, tmp_path):
    from mujoco_playground import locomotion, manipulation
    from mujoco_playground._src import mjx_env

    downloads = []
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "menagerie")
    monkeypatch.setattr(mjx_env, "_clone_with_progress", lambda *arguments: downloads.append(arguments))
    for task in locomotion.ALL_ENVS + manipulation.ALL_ENVS:
        with pytest.raises(ConfigError, match=f"task {task} needs the robots of MuJoCo Menagerie"):
            Playground(task, 2, CPU)
    (tmp_path / "menagerie/.git").mkdir(parents=True)
    message = refusal(train, "run", "env=playground", "env.task=Go1JoystickFlatTerrain", *SMALL)
    assert "Remove that folder" in message and not downloads
    (tmp_path / "menagerie/.git").rmdir(), (tmp_path / "menagerie").rmdir()
    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path)
    exec(re.search(r'python -c "(.*)"', message)[1])
    assert len(downloads) == 1


@pytest.fixture(scope="module")
def game():
    return Craftax("Craftax-Classic-Symbolic-v1", 2, CPU)


@pytest.mark.parametrize("steps", [5, 9999])
def test_a_death_terminates_and_only_the_time_limit_truncates(game, steps):
    first = game.reset(0)
    edit(game, {"steps": [steps] * 2, ".timestep": [steps] * 2, ".player_health": [-1, 9]})
    observations, _, terminated, truncated, infos = game.step(torch.zeros(2).long())
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, steps == 9999])
    assert infos["final_obs"][0, HEALTH] <= 0 and observations[0, HEALTH] > 0.89
    assert (observations[0] != first[0]).any()  # A new world.


def test_achievements_are_reported_as_they_are_earned_and_the_game_resumes_to_the_bit(game):
    actions = torch.randint(7, (160, 2), generator=torch.Generator().manual_seed(0))
    game.reset(2)
    edit(game, {"steps": [9900, 0], ".timestep": [9900, 0]})
    steps = assert_resumes(game, actions[:0], actions)
    end = next(n for n, step in enumerate(steps) if step[2][0] | step[3][0])
    earned = sum(steps[end - 1][4][name][0] for name in game.log_info) / 100
    lost_health = 0.9 - steps[end - 1][0][0, HEALTH]
    assert len(game.log_info) == 22 and earned >= 1
    assert abs(sum(step[1][0] for step in steps[:end]) - (earned - lost_health)) < 1e-3


def test_the_manuals_commands_run(monkeypatch):
    monkeypatch.setattr(test_manual, "TINY", (*test_manual.TINY, "eval.episodes=2", "eval.num_envs=2"))
    blocks = {tuple(lines): page for page, lines in (case.values for case in test_manual.blocks())}
    chosen = [(page, lines) for lines, page in blocks.items() if test_manual.JAX.search(" ".join(lines))]
    assert len(chosen) >= 2
    for page, lines in chosen:
        test_manual.test_the_commands_run(page, lines)
