"""Hindsight goals, against a plain list of the episodes."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rl.buffers.hindsight import ACHIEVED, DESIRED, HindsightBuffer
from rl.compile.accelerator import Accelerator, as_block
from rl.core.agent import Needs, Progress
from rl.core.rows import stacked, valid_transitions
from rl.envs.bit_flipping import BitFlipping
from rl.envs.goals import GoalRules
from rl.envs.point_maze import make_point_maze
from rl.vec.host import HostEnvs
from tests.commands import CONTINUOUS, DQN_FAMILY, MEMORY, SMALL, refusal, rows, slow, train
from tests.goal_probes import Stairs
from tests.rollouts import AGENTS, CPU, Trial

GAMMA = 0.5
STAIRS = ("env=gym", "env.id=tests.goal_probes:Stairs-v0", "buffer=her")


class Replayed:
    def __init__(self, strategy, n_step, depth, batch, longest=8, seed=0):
        make = partial(Stairs, longest, tolls=True)
        self.envs, self.depth = HostEnvs(make, CPU, "sync", 2), depth
        self.envs.show_infos({"toll": ()})
        self.steps = [self.envs.reset([seed, seed + 1000])]
        self.make = partial(
            HindsightBuffer,
            *(
                self.envs.spec,
                Needs(False, 1, 1.0, batch, n_step, GAMMA),
                CPU,
                0,
                GoalRules(make()),
                2 * depth,
            ),
            strategy=strategy,
            info_keys=["toll"],
        )
        self.buffer = self.make()

    def add(self, steps):
        start = len(self.steps) - 1
        self.steps += [self.envs.step(torch.zeros(2, 1, 1)) for _ in range(steps)]
        names = torch.arange(2 * start, 2 * len(self.steps)).view(-1, 2, 1, 1)
        self.buffer.add(stacked(self.steps[start:]) | {"actions": names}, Progress(2 * steps, 0, 0))
        self.buffer, state = self.make(), self.buffer.state_dict()
        self.buffer.load_state_dict(state)

    def episode(self, time, env):
        """The times of its rows that a step has led to and the buffer still holds."""
        first = [time for time, step in enumerate(self.steps) if step["first"][env]] + [len(self.steps)]
        start, end = max(t for t in first if t <= time), min(t for t in first if t > time)
        return list(range(max(start + 1, len(self.steps) - 1 - self.depth), end))

    def place(self, time, env, field=ACHIEVED):
        return self.steps[time][field][env, 0].tolist()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["future", "final", "episode"]),
    st.tuples(st.integers(1, 3), st.sampled_from([2, 8, 30]), st.integers(0, 99)),
    st.lists(st.integers(1, 6), min_size=1, max_size=9),
)
def test_goals_come_from_the_same_episode_with_their_own_rewards_and_ends(strategy, sizes, lengths):
    n_step, longest, seed = sizes
    replayed = Replayed(strategy, n_step, 6, 10, longest, seed)
    for steps in lengths:
        replayed.add(steps)
        batch, _ = replayed.buffer.sample()
        for sample, name in enumerate(batch.actions.flatten().tolist()):
            (time, env), goal = divmod(name, 2), batch.observations[DESIRED][sample, 0].tolist()
            episode = replayed.episode(time, env)
            later = [t for t in episode if t > time]
            allowed = {"future": later, "final": later[-1:], "episode": episode}[strategy]
            real = [replayed.place(time, env, DESIRED)]
            assert goal in ([replayed.place(t, env) for t in allowed] if sample < 8 else real)
            assert batch.next_observations[DESIRED][sample, 0].tolist() == goal
            reward, discount = 0.0, 1.0
            for place in (replayed.place(t, env) for t in later[:n_step]):
                reward += discount * (10 * (place == goal) - place[1])
                discount *= GAMMA * (place != goal) * (sum(place) % 11 != 0 or [place] == real)
            assert (batch.rewards[sample].item(), batch.discounts[sample].item()) == (reward, discount)
            assert not discount or batch.next_observations[ACHIEVED][sample, 0].tolist() == place


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_every_possible_goal_is_as_likely(strategy):
    replayed = Replayed(strategy, 1, 5000, 10_000)
    replayed.add(12)
    batch, _ = replayed.buffer.sample()
    goals = map(tuple, batch.observations[DESIRED][:8000, 0].tolist())
    counts, wanted = Counter(zip(batch.actions.flatten().tolist(), goals, strict=False)), {}
    for time, env, _ in valid_transitions(stacked(replayed.steps)).nonzero().tolist():
        times = [t for t in replayed.episode(time, env) if t > time or strategy == "episode"]
        wanted |= {(2 * time + env, tuple(replayed.place(t, env))): 1 / len(times) for t in times}
    expected = np.array(list(wanted.values())) * 8000 / sum(wanted.values())
    assert stats.chisquare([counts[key] for key in wanted], expected).pvalue > 0.001


def test_a_compiled_draw_calls_the_envs_methods_anew_each_time():
    eager, compiled = (Replayed("future", 2, 30, batch=20) for _ in range(2))
    for each in (eager, compiled):
        each.add(20)
    sample = as_block(Accelerator(compiles=True), HindsightBuffer.sample)
    for extra in range(4):
        for each in (eager, compiled):
            each.buffer._rules._methods["compute_reward"] = lambda a, d, info, extra=extra: (
                info["toll"] + extra
            )
        torch.testing.assert_close(sample(compiled.buffer), eager.buffer.sample(), equal_nan=True)
    ((graph,),) = sample._graphs.values()
    assert "manyfold_host.call.default" in graph._program.in_torch


def test_methods_are_called_on_whole_batches_only_where_that_gives_the_same():
    rules = GoalRules(make_point_maze("PointMaze_UMaze-v3", {"continuing_task": False}))
    rewards, terminated = rules(np.float32([[0, 0], [1, 1]]), np.float32([[0, 0.4], [1, 0.5]]), {})
    assert (rewards.tolist(), terminated.tolist()) == ([1, 0], [True, False])
    assert rules._batched == {"compute_reward": True, "compute_terminated": False}


def test_a_method_may_edit_its_arguments_or_take_batches_alone():
    class Own(Stairs):
        def compute_reward(self, achieved_goal, desired_goal, info):
            achieved_goal -= desired_goal
            return -np.linalg.norm(achieved_goal, axis=1)

    rewards, terminated = GoalRules(Own())(np.array([[3.0, 5], [1, 1]]), np.array([[0.0, 1], [1, 1]]), {})
    assert (rewards.tolist(), terminated.tolist()) == ([-5, 0], [False, True])


def test_normalisers_see_the_new_goals():
    class FarGoal(Stairs):
        def reset(self, **keys):
            super().reset(**keys)
            self.place, self.goal = np.zeros(2), np.array([0, 1000.0])
            return self._observed(), {}

    def buffer(spec, needs, device, seed, capacity):
        return HindsightBuffer(spec, needs, device, seed, GoalRules(FarGoal()), capacity)

    trial = Trial(AGENTS["td3"], FarGoal, buffer, normalize_observations=True, learning_starts=9999)
    trial.run(20)
    desired = trial.agent.policy.encoder.parts[list(trial.spec.observation_fields).index(DESIRED)]
    assert desired.moments.mean[1].item() == pytest.approx(0.2 * 1000 + 0.8 * 4.5, rel=0.1)


@pytest.mark.parametrize("agent", [a if a == "sac" else slow(a) for a in (*DQN_FAMILY, *CONTINUOUS)])
@pytest.mark.parametrize("how", [(), slow(("vec=subproc", "num_workers=2", "policy_lag=1", "compile=true"))])
def test_every_replay_agent_takes_it(agent, how):
    tolls = (*STAIRS, "+env.kwargs.tolls=true", "buffer.info_keys=[toll]")
    env = tolls if agent in CONTINUOUS else ("env=bit_flipping", "buffer=her")
    train("run", *SMALL[agent], *env, *how, "total_steps=200", "agent.normalize_observations=true")
    assert rows("run", "learn/critic_loss")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("buffer=her",), "lacks observation['achieved_goal'], observation['desired_goal'], compute_reward("),
        ((*STAIRS, "env.id=tests.goal_probes:RewardOnly-v0"), "lacks compute_terminated("),
        ((*STAIRS, "+env.kwargs.tolls=true"), "buffer.info_keys=[toll]"),
        (
            (
                *STAIRS,
                "+train_wrappers.a._target_=gymnasium.wrappers.ClipReward",
                "+train_wrappers.a.max_reward=1",
            ),
            "gave reward=1 and terminated=True, where its compute_reward and compute_terminated give 10",
        ),
        (
            (*STAIRS, "env.id=tests.goal_probes:ByItsOwnGoal-v0", "buffer.info_keys=[toll]"),
            "whatever its desired",
        ),
        ((*STAIRS, "env.id=tests.goal_probes:NeverSaysSo-v0"), "end whenever their goal is met"),
        ((*STAIRS, "env.frame_stack=2"), "such as a frame stack"),
        (("env=two_step", "agent=dqn", "buffer=her"), "is for one agent"),
        ((*STAIRS, "buffer.strategy=random"), "buffer.strategy cannot be 'random'"),
        ((*STAIRS, "vec=external", "vec.autoreset_mode=same_step"), "reset within a step"),
        (("env=bit_flipping", "buffer=her", "agent=dqn", *MEMORY), "agent.memory=0"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(overrides, words):
    assert words in refusal(train, "run", *SMALL["sac"], *overrides, "total_steps=400")


def test_bit_flipping_keeps_the_interface():
    env = BitFlipping(3)
    observation, _ = env.reset(seed=0)
    *others, last = np.flatnonzero(observation["achieved_goal"] != observation["desired_goal"])
    assert [env.step(bit)[1:3] for bit in (*others, last)] == [(-1, False)] * len(others) + [(0, True)]
