import gymnasium
import numpy as np
import pytest

from rl.vec.mujoco import TASKS, Locomotion
from tests.commands import SMALL, refusal, train
from tests.training.test_repeatability import assert_resumes_exactly


@pytest.mark.parametrize("id", TASKS)
def test_it_gives_the_bits_of_gymnasiums_envs(id):
    ours, theirs = Locomotion(id, 3, 40, threads=2), gymnasium.make_vec(id, 3, "sync", max_episode_steps=40)
    np.testing.assert_array_equal(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
    theirs.action_space.seed(0)
    ends = np.zeros(2)
    for time in range(200):
        actions = theirs.action_space.sample() * (
            time < 100
        )  # Without torque, a body stands until the limit.
        step, wanted = ours.step(actions), theirs.step(actions)
        for own, other in zip(step[:4], wanted[:4], strict=True):
            np.testing.assert_array_equal(own, other)
        np.testing.assert_array_equal(step[4]["x_position"], wanted[4]["x_position"])
        ends += step[2].sum(), step[3].sum()
    assert ends[1] and (ends[0] or id == "HalfCheetah-v5")


@pytest.mark.slow
def test_a_run_resumes_exactly():
    assert_resumes_exactly(*SMALL["ppo"], "env=hopper", "vec=mujoco", "log.info=[x_position]")


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [("env=ant",), ("env=hopper", "+env.kwargs.ctrl_cost_weight=1")])
def test_another_task_is_refused(overrides):
    assert "vec=mujoco has" in refusal(train, "run", "vec=mujoco", *overrides)
