"""`vec=envpool` plays the episodes of `vec=sync`, and scores them alike."""

import contextlib
import shutil

import numpy as np
import optree
import pytest
import torch
from gymnasium.vector.utils import batch_space

from rl.buffers.memory import slot_bytes
from rl.buffers.uniform import UniformBuffer
from rl.config.vector_envs import for_envpool
from rl.core.agent import Needs, Progress
from rl.core.outcomes import UNSHAPED_RETURN
from rl.core.rows import real_steps, stacked
from rl.envs.atari import make_atari
from rl.system.recipe import Recipe
from rl.vec.envpool import EnvPoolEnvs
from rl.vec.envpool.tasks import make_pool, pool_task
from rl.vec.host import HostEnvs
from tests.commands import ROOT, SMALL, refusal, resume, rows, slow, train
from tests.rollouts import CPU


def played(envs, steps, action=None):
    """The rows of random play, and the outcomes."""
    spec, outcomes = envs.spec, []
    space = batch_space(spec.action_space, spec.num_envs)
    space.seed(0)
    with contextlib.closing(envs):
        every, actions = [envs.reset(list(range(spec.num_envs)))], []
        for _ in range(steps + 1):
            actions.append(torch.as_tensor(space.sample() if action is None else [action] * spec.num_envs))
            every.append(envs.step(actions[-1][:, None]))
            outcomes += envs.outcomes.values()
    return stacked(every[:-1]) | {"actions": torch.stack(actions)[:, :, None]}, outcomes


def pooled(id, num_envs=1, **kwargs):
    return EnvPoolEnvs(pool_task(id, kwargs), CPU, num_envs, 1)


def atari(num_envs=1, **keys):
    return EnvPoolEnvs(for_envpool(Recipe(make_atari, keys)), CPU, num_envs, 1)


def first_end(played_rows):
    ended = played_rows["terminated"] | played_rows["truncated"]
    step = int(ended[:, 0, 0].int().argmax())
    return step, *(played_rows[name][step].item() for name in ("terminated", "truncated", "rewards"))


@pytest.mark.parametrize(
    "id",
    [
        *("CartPole-v1", "FrozenLake-v1", "MiniGrid-LavaGapS5-v0", "Intersection-v1"),
        *map(slow, ("Hopper-v5", "LunarLander-v3", "Op3Joystick-v1", "Breakout-v5", "Snake-v1")),
        slow("Racetrack-v0"),
    ],
)
def test_a_termination_on_the_last_allowed_step_is_both(id):
    step, terminated, truncated, reward = first_end(
        played(pooled(id), 400 if id == "Breakout-v5" else 150)[0]
    )
    assert terminated and not truncated
    assert first_end(played(pooled(id, max_episode_steps=step), step)[0]) == (step, True, True, reward)
    assert first_end(played(pooled(id, max_episode_steps=step - 1), step)[0])[:3] == (step - 1, False, True)


@pytest.mark.parametrize(
    ("id", "kwargs", "steps"),
    [
        ("CartPole-v1", {"max_episode_steps": 15}, 80),
        ("FrozenLake-v1", {"max_episode_steps": 5}, 60),
        ("MiniGrid-Empty-5x5-v0", {}, 420),
        ("Exit-v0", {"duration": 3}, 20),
        slow("Hopper-v5", {"max_episode_steps": 20}, 100),
        slow("FetchReach-v4", {}, 110),
        slow("LevelBasedForaging-v0", {}, 110),
    ],
)
def test_only_the_terminations_differ_from_envpools_own_steps(id, kwargs, steps):
    ours = played(pooled(id, 6, **kwargs), steps)[0]
    pool = make_pool(id, kwargs, num_envs=6, seed=list(range(6)))
    pool.reset()
    for step in range(1, steps + 1):
        observations, rewards, terminated, truncated, _ = pool.step(ours["actions"][step - 1, :, 0].numpy())
        seen = [field[step].double().sum() for name, field in ours.items() if name.startswith("observation")]
        assert sum(seen) == pytest.approx(
            sum(x.sum(dtype=float) for x in optree.tree_leaves(observations)), abs=1e-4
        )
        np.testing.assert_array_equal(ours["rewards"][step, :, 0], rewards)
        np.testing.assert_array_equal(ours["truncated"][step, :, 0], truncated)
        np.testing.assert_array_equal(ours["terminated"][step, :, 0].numpy() & ~truncated, terminated)
    assert ours["truncated"].any()


def test_a_success_on_minigrids_own_last_step_terminates_and_pays_a_tenth():
    with contextlib.closing(pooled("MiniGrid-Empty-5x5-v0")) as envs:
        envs.reset([0])
        for action in [6] * 95 + [2, 2, 1, 2, 2]:  # Wait, and walk to the far corner.
            step = envs.step(torch.tensor([[action]]))
    assert [step[name].item() for name in ("terminated", "truncated", "rewards")] == [
        1,
        1,
        pytest.approx(0.1),
    ]


@pytest.mark.parametrize(
    "keys", [slow({"noop_max": 1}), slow({"noop_max": 1, "frame_skip": 1, "frame_stack": 2})]
)
def test_atari_starts_and_plays_as_under_sync(keys):
    keys = {"game": "Breakout", "sticky_actions": 0.0, **keys}
    ours = played(atari(**keys), 40)[0]
    theirs = played(HostEnvs(Recipe(make_atari, keys), CPU, "sync", 1), 40)[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "kwargs", [{"episodic_life": True, "max_episode_steps": 60}, slow({"max_episode_steps": 9})]
)
def test_replay_stores_each_atari_frame_once_and_gives_the_stacks_back(kwargs):
    envs, needs = (
        atari(game="Breakout", screen_size=32, kwargs=kwargs),
        Needs(False, 70, 1, batch_size=70),
    )
    spec, new = envs.spec, played(envs, 70)[0]
    assert slot_bytes(spec, needs) < 1.2 * 32 * 32 and new["first"].sum() > 2
    buffer = UniformBuffer(spec, needs, CPU, 0, 80)
    buffer.add(new, Progress(int(real_steps(new).sum()), 0, 0))
    true = {stack.numpy().tobytes() for stack in new["observation"]}
    for batch in (buffer.sample()[0] for _ in range(5)):
        for stacks in (batch.observations["observation"], batch.next_observations["observation"]):
            assert {stack.numpy().tobytes() for stack in stacks} <= true


@pytest.mark.slow
def test_shaped_atari_reports_each_whole_games_own_score():
    shaping = {"episodic_life": True, "reward_clip": True}
    new, outcomes = played(atari(game="SpaceInvaders", kwargs=shaping), 1500)
    scores = [outcome[UNSHAPED_RETURN] for outcome in outcomes if outcome]
    assert len(scores) == len(outcomes) // 3 > 0  # Three lives.
    assert new["rewards"].max() == 1 and all(score >= 5 and score % 5 == 0 for score in scores)


@pytest.mark.slow
def test_only_training_is_shaped():
    overrides = *SMALL["ppo"], "env=atari", "env.game=SpaceInvaders", "vec=envpool", "vec.num_envs=1"
    overrides += (
        "net=mlp",
        "net.hidden=[4]",
        "env.screen_size=8",
        "eval.max_steps=9999",
        "eval.stochastic=true",
    )
    shaping = "+env.kwargs.episodic_life=true", "+env.kwargs.reward_clip=true"
    frozen = "agent.learning_rate=1e-30"
    plain = train("plain", *overrides, frozen, "total_steps=16")
    assert (
        train("brief", *overrides, *shaping, frozen, "total_steps=16")["eval_return"] == plain["eval_return"]
    )
    train("long", *overrides, *shaping, "total_steps=1500")
    games = rows("long", "train/return")
    assert games and all(row["train/return"] > 4 * row["train/shaped_return"] for row in games)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["env=atari", "env.noop_max=0"], "Use env.noop_max=1"),
        slow(["env=atari", "env.frame_skip=0"], "env.frame_skip"),
        slow(["env=gym", "env.id=Pong-v5", "+env.kwargs.noop_max=-1"], "noop_max"),
        slow(["env=atari", "+env.kwargs.zero_discount_on_life_loss=true"], "would have no effect"),
        slow(["env=gym", "env.id=Basic-v1", "+env.kwargs.episodic_life=true"], "when a whole game ends"),
        slow(["env=gym", "env.id=TicTacToe-v1"], "several players"),
    ],
)
def test_refusals(overrides, words):
    assert words in refusal(train, "run", *SMALL["ppo"], "vec=envpool", *overrides)


@pytest.mark.slow
def test_a_stored_run_with_whole_stacks_and_an_idle_key_resumes():
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/backends.zip", ".")
    assert resume("pooled", "total_steps=200")["env_steps"] >= 200
