import os
from functools import partial

import gymnasium
import pytest
import torch

import rl
from rl.compile.accelerator import Accelerator
from rl.core.agent import Policy
from rl.core.seeding import Role, derived_seeds
from rl.core.settings import Evaluation
from rl.system.signals import StopRequest
from rl.training.collector import Collector
from rl.training.evaluator import Evaluator
from rl.training.metrics import MetricTracker
from rl.training.scoring import Scorer
from rl.vec.host import HostEnvs
from tests.commands import SMALL, probe, refusal, resume, rows, summary, train
from tests.probes import Clock, Faulty, Guess, LongOrShort, Sampler
from tests.rollouts import CPU


class Counting(Policy):
    """Remembers how often it has acted in this episode. Its env action is its one weight."""

    def __init__(self):
        super().__init__()
        self.register_buffer("push", torch.zeros(()))

    def noise(self, shape, generator):
        return torch.zeros(shape)

    def initial_carry(self, shape):
        return {"count": torch.zeros(*shape, 1)}

    def act(self, step, carry, noise):
        return carry["count"], {"count": carry["count"] + 1}

    def env_actions(self, actions):
        return actions * 0 + self.push


@pytest.mark.parametrize("num_envs", [1, 4, 30])
def test_short_episodes_are_not_favoured(num_envs):
    env, policy, wanted = LongOrShort(), Counting(), []
    for seed in range(21):
        env.reset(seed=seed)
        wanted.append(env.length)
    scorer = Scorer(partial(HostEnvs, LongOrShort, CPU, "sync", num_envs), policy, list(range(21)), 100)
    assert scorer.episodes(policy.state_dict()) == (wanted, wanted, {}, 0)


def test_an_episode_lost_to_a_crash_is_played_again_and_an_endless_one_cut_off():
    make = partial(HostEnvs, partial(Faulty, "kill", once="failed"), CPU, "subproc", 2, max_restarts=1)
    scorer = Scorer(make, Counting(), [1, 2], max_steps=9)
    assert scorer.episodes(Counting().state_dict()) == ([9, 9], [9, 9], {}, 2)
    scorer.close()


@pytest.mark.slow
def test_the_evaluators_process_scores_the_weights_it_was_given_while_learning_goes_on():
    policy, env = Counting(), Guess()
    evaluator = Evaluator(
        partial(HostEnvs, Guess, CPU, "sync", 2), policy, 0, Evaluation(1, 4, None, 9, True)
    )
    sides = [env.reset(seed=seed)[0] for seed in derived_seeds(0, Role.EVAL_ENV, range(4))]
    wanted, stop = [], StopRequest()
    for step, push in ((100, -1.0), (200, 1.0)):
        policy.push.fill_(push)
        evaluator.submit(policy.state_dict(), {"env_steps": step})
        assert not list(evaluator.scores(False, stop))  # Its process is still starting.
        wanted += [step, -sum(env.miss(side, push) for side in sides) / 4]
    got = [row[key] for row, _ in evaluator.scores(True, stop) for key in ("env_steps", "eval/return")]
    evaluator.close()
    stop.close()
    assert got == pytest.approx(wanted)


def test_the_carry_runs_across_rounds_and_is_reset_at_episode_starts():
    collector = Collector(HostEnvs(partial(Clock, 3), CPU, "sync", 1), CPU, 0)
    collector.start(Counting(), 3, Accelerator(), None)
    counts = [collector.collect().rows["actions"][:-1].flatten().tolist() for _ in range(3)]
    assert counts == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]


def test_the_tally_counts_real_steps_and_whole_episodes():
    collector, tally = (
        Collector(HostEnvs(partial(Sampler, longest=9), CPU, "sync", 3), CPU, 0),
        MetricTracker(),
    )
    collector.start(Counting(), 4, Accelerator(), None)
    for _ in range(10):
        tally.add_round(collector.collect())
    steps, episodes = 0, []
    for seed in derived_seeds(0, Role.TRAIN_ENV, range(3)):
        env, rewards = Sampler(longest=9), []
        env.reset(seed=seed)
        for _ in range(40):
            if env.left == 0:
                env.reset()
                continue
            rewards.append(env.step(env.action_space.sample())[1])
            steps += 1
            if env.left == 0:
                episodes, rewards = [*episodes, rewards], []
    row = tally.row()
    assert (row["env_steps"], row["train/episodes"]) == (steps, len(episodes))
    assert row["train/return"] == pytest.approx(sum(map(sum, episodes)) / len(episodes), abs=1e-6)
    assert row["train/length"] == pytest.approx(sum(map(len, episodes)) / len(episodes))


def test_a_saved_policy_earns_the_summarys_return_on_a_plain_env(finished_run):
    policy, env, total = rl.load_policy(finished_run), gymnasium.make("Pendulum-v1"), 0.0
    for seed in derived_seeds(0, Role.EVAL_ENV, range(2)):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(200):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
    assert total / 2 == pytest.approx(summary(finished_run)["eval_return"], rel=1e-4)
    best = max(rows(finished_run, "eval/return"), key=lambda row: row["eval/return"])
    assert rl.load_policy(finished_run, "best").env_steps == best["env_steps"]
    with pytest.raises(ValueError, match=r"one observation.*shape \(3,\)"):
        policy([observation, observation])


def test_a_failed_evaluation_does_not_cost_the_training():
    # Training takes 16 steps of each env, so only an evaluation reaches the 50th.
    assert "simulator broke" in refusal(
        train, "run", *SMALL["ppo"], *probe("Faulty", at=50, once="x"), "total_steps=64"
    )
    assert rl.load_policy("run").env_steps == 64
    assert resume("run")["eval_return"] == 100


def test_a_signal_does_not_wait_for_an_evaluation():
    env = probe("Signalling", inner="Pendulum-v1", at=50, once="sent", pid=os.getpid())
    with pytest.raises(SystemExit, match="143"):
        train("run", *SMALL["ppo"], *env, "total_steps=64")
    assert (summary("run")["status"], rows("run", "eval/return")) == ("interrupted", [])
    assert resume("run")["eval_return"] == rows("run")[-1]["eval/return"]


def test_evaluation_leaves_the_global_streams_alone():
    class Seeding(Clock):
        def reset(self, *, seed=None, options=None):
            torch.manual_seed(0)
            return super().reset(seed=seed)

    policy, before = Counting(), torch.manual_seed(1).get_state()
    Scorer(partial(HostEnvs, Seeding, CPU, "sync", 1), policy, [0], 9).episodes(policy.state_dict())
    assert torch.equal(torch.get_rng_state(), before)
