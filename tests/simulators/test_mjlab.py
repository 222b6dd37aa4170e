"""`env=mjlab` on mjlab itself. `make test-mjlab` builds the environment that these need."""

import json
import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rl
from rl.core.errors import ConfigError
from rl.envs.robots.mjlab import Mjlab
from rl.runs.checkpoints import Checkpoints
from rl.vec.device import make_device_envs
from tests.commands import QUICK, refusal, resume, rows, run_here, summary, train
from tests.simulators.manual import ROBOTS, robots_commands, run_small
from tests.test_manual import write_files

pytestmark = pytest.mark.simulators

CPU = torch.device("cpu")
CARTPOLE, GO1 = "Mjlab-Cartpole-Balance", "Mjlab-Velocity-Flat-Unitree-Go1"
OWN = "tests.simulators.own_task:Own-Go1"
SHORT = ("vec.num_envs=4", "+env.cfg.episode_length_s=0.2", "net.hidden=[16]", "log.every=1")


@pytest.fixture(scope="module")
def pair():
    """The user's task behind the adapter, and as rsl_rl gets it, where mjlab resets the envs itself."""
    ours = Mjlab(OWN, 3, CPU)

    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks import registry

    config = registry.load_env_cfg("Own-Go1")
    config.scene.num_envs, config.seed = 3, ours._env.cfg.seed
    theirs = RslRlVecEnvWrapper(
        ManagerBasedRlEnv(config, "cpu"), registry.load_rl_cfg("Own-Go1").clip_actions
    )
    for env in (ours._env, theirs.env):  # The two draw for their resets at different points of the step.
        env._reset_idx = lambda ids, reset=env._reset_idx: (torch.manual_seed(int(ids.sum())), reset(ids))
    return ours, theirs


def side_by_side(pair, our_clocks, their_clocks, steps):
    ours, theirs = pair
    ours.reset(5), theirs.env.reset(seed=5)
    ours._env.episode_length_buf[:], theirs.episode_length_buf[:] = map(
        torch.tensor, (our_clocks, their_clocks)
    )
    for step, actions in enumerate(torch.randn(steps, 3, 12, generator=torch.Generator().manual_seed(0))):
        yield [(torch.manual_seed(step), env.step(actions))[1] for env in pair]


def test_the_task_does_what_it_does_under_rsl_rl(pair):
    ends = 0
    for (observations, rewards, terminated, truncated, infos), theirs in side_by_side(
        pair, *[(0, 3, 7)] * 2, 22
    ):
        torch.testing.assert_close(observations, dict(theirs[0].items()), atol=0, rtol=0)
        assert rewards.equal(theirs[1]) and (terminated | truncated).equal(theirs[2].bool())
        assert truncated.equal(theirs[3]["time_outs"]) and infos["log"].keys() == theirs[3]["log"].keys()
        for name, value in infos["log"].items():
            # A command's errors, summed over the episode, have the last step's too, which is one in eleven.
            assert float(value) == pytest.approx(float(theirs[3]["log"][name]), rel=0.5 * ("twist" in name))
        running = ~(terminated | truncated)
        errors = [env.command_manager.get_term("twist").metrics for env in (pair[0]._env, pair[1].env)]
        assert errors[0]["error_vel_xy"][running].equal(errors[1]["error_vel_xy"][running])
        ends += int(truncated.sum())
    assert ends == len(pair[0]._env.recorded) == 6
    assert torch.stack(pair[0]._env.recorded).equal(torch.stack(pair[1].env.recorded))


def test_a_last_observation_is_what_a_longer_episode_shows(pair):
    *_, ((observations, _, _, truncated, infos), (longer, *_)) = side_by_side(pair, (6, 0, 0), (0, 0, 0), 4)
    assert truncated.tolist() == [True, False, False]
    for group in ("actor", "critic", "height"):
        assert infos["final_obs"][group][0].equal(longer[group][0])
        assert not observations[group][0].equal(longer[group][0])


def test_the_roles_are_the_tasks_own(pair):
    assert (pair[0].actor_keys, pair[0].critic_keys) == (["actor"], ["critic", "height"])


def test_a_seed_gives_the_same_episodes_whatever_came_before():
    env = Mjlab(GO1, 2, CPU)

    def episode(seed):
        env.reset(seed)
        return torch.stack([env.step(torch.ones(2, 12))[0]["critic"] for _ in range(5)])

    first, other, again = map(episode, (1, 2, 1))
    assert first.equal(again) and not first.equal(other)


def test_a_reset_keeps_the_terrains_loaded_levels():
    small = {"scene": {"terrain": {"terrain_generator": {"num_rows": 3, "size": [4.0, 4.0]}}}}
    env = Mjlab("Mjlab-Velocity-Rough-Unitree-Go1", 2, CPU, small)
    state = env.state_dict() | {"step": 500, "levels": torch.tensor([2, 1])}
    env.load_state_dict(state)
    env.reset(0)
    torch.testing.assert_close(env.state_dict(), state)
    scene = env._env.scene
    tiles = scene.terrain.terrain_origins[state["levels"], state["types"]]
    assert (scene["robot"].data.root_link_pos_w - tiles).abs().max() < 1


def test_the_learners_streams_and_flags_are_untouched(capfd):
    def globals_():
        flags = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.get_num_threads()
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), flags

    before = globals_()
    envs = make_device_envs(partial(Mjlab, CARTPOLE), CPU, 2, stagger=True)
    envs.reset([3, 4])
    envs.step(torch.zeros(2, 1, 1))
    envs.close()
    assert globals_() == before and not capfd.readouterr().out


def test_cartpole_learns_under_its_preset():
    found = train("run", "env=mjlab", f"env.task={CARTPOLE}", "vec=gpu")
    assert found["eval_return"] > 45  # Of 50. The first policy earns under 10.


def test_the_manuals_commands_run():
    write_files(ROBOTS)
    lines = [line for line in robots_commands() if not re.search("env=(isaaclab|maniskill)", line)]
    for number, line in enumerate(lines):
        run_small(line, "RUN_DIR" if number == 0 else f"run-{number}", SHORT[1], "eval.process=false")
    assert summary("RUN_DIR")["env_steps"] >= 48 and Path("RUN_DIR/policy.onnx").exists()


def test_go1_trains_resumes_evaluates_and_exports(capfd):
    run_here("examples/go1.py", *QUICK, *SHORT, "total_steps=96", "env.curriculum_step=119_980")
    (run,) = Path("runs").iterdir()
    printed = json.loads(capfd.readouterr().out.rpartition(":")[2])
    policy, observation = rl.load_policy(run), np.zeros(48, np.float32)
    observation[[8, 45]] = -1, 0.5
    assert printed == pytest.approx(policy({"actor": observation}).tolist(), abs=1e-3)
    assert (
        policy({"actor": observation, "critic": np.ones(72)}).tolist()
        == policy({"actor": observation}).tolist()
    )
    shapes = {
        tuple(each.shape) for each in Checkpoints(run).load()["agent"].values() if torch.is_tensor(each)
    }
    assert {shape for shape in shapes if shape[1:] == (16,)} == {(48, 16), (72, 16)}

    found = resume(run, "total_steps=192")
    assert found["status"] == "finished" and "cannot save its episodes" in found["inexact"]
    assert {row["train/length"] for row in rows(run, "train/length")} == {10}  # None that was staggered.
    # The commands get faster at the task's step 120,000, and stay so after the resume.
    fastest = "train/Curriculum/command_vel/lin_vel_x_max"
    before, after, *_ = (row[fastest] for row in rows(run, fastest))
    assert 1 < before < after == 2
    assert rows(run, "train/Episode_Reward/track_linear_velocity")

    capfd.readouterr()
    unpaid = "+env.cfg.rewards.track_linear_velocity.weight=0"
    for changes in ((), (unpaid,)):
        run_here("rl.evaluate", run, "--episodes=2", "--json", *changes)
    paid, unpaid = (json.loads(line)["mean"] for line in capfd.readouterr().out.splitlines())
    assert paid > unpaid


def test_sac_needs_a_stated_scale():
    task = ("env=mjlab", f"env.task={CARTPOLE}", "vec=gpu", *SHORT, "agent=sac", "eval.episodes=0")
    task += ("total_steps=40", "agent.learning_starts=8", "agent.batch_size=8", "buffer.capacity=100")
    assert "env.action_bound" in refusal(train, "refused", *task)
    train("run", *task, "env.action_bound=2")
    assert rl.load_policy("run").action_space.high == 2 and rows("run", "learn/critic_loss")


@pytest.mark.parametrize(
    ("task", "cfg", "message"),
    [
        ("Mjlab-Cartpole-Balanse", {}, f"Did you mean {CARTPOLE}?"),
        ("Mjlab-Tracking-Flat-Unitree-G1", {}, "+env.cfg.commands.motion.motion_file=PATH"),
        (GO1, {"rewards": {"action_rate": {"weight": 0}}}, "Did you mean action_rate_l2?"),
        (GO1, {"rewards": {"upright": {"params": {"stdd": 1}}}}, "Did you mean std?"),
        (GO1, {"auto_reset": True}, "Leave it out"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(task, cfg, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Mjlab(task, 1, CPU, cfg)
