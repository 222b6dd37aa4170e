"""What counts as a success, where an evaluation's episode ends, and what a changed env changes."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from rl.core.outcomes import with_failures
from rl.training import scoring
from rl.vec.host import HostEnvs
from tests.commands import SMALL, probe, refusal, resume, rows, run_here, slow, train
from tests.metrics.own_envs import OWN, Errands, Race, own_vector
from tests.metrics.test_outcomes import scored as means_of
from tests.probes import Clock
from tests.rollouts import CPU
from tests.training.test_evaluation import Counting

SHORT = (*SMALL["ppo"], "total_steps=200", "log.every=60", "eval.episodes=12")


class Flags(Errands):
    """Episodes of 3 steps flag a success at the step `at`, and say nothing otherwise. Those of 2 never do."""

    def __init__(self, at=3, **kwargs):
        super().__init__(**kwargs)
        self.at = at

    def reset(self, **keys):
        return super().reset(**keys)[0], {"success": True}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"success": 1.0} if self.length == 3 and self.time == self.at else {}


def flags_vector(num_envs, mode, at):
    return SyncVectorEnv([partial(Flags, at)] * num_envs, autoreset_mode=mode)


gymnasium.register("Flags-v0", f"{__name__}:Flags")


def flags(at):
    return "env=gym", f"env.id={__name__}:Flags-v0", f"+env.kwargs.at={at}"


def outside(mode):
    return *own_vector("vector", mode=mode, at=1), f"env._target_={__name__}.flags_vector"


@pytest.mark.parametrize(
    ("overrides", "at_the_end"),
    [
        (flags(3), True),
        (flags(1), False),
        slow([*flags(1), "vec=subproc", "num_workers=2"], False),
        slow([*flags(1), f"+train_wrappers.a._target_={OWN}.Affine"], False),
        *(slow(outside(mode), False) for mode in ("NextStep", "SameStep", "Disabled")),
    ],
)
def test_an_episode_without_the_flag_has_failed_and_one_in_mid_episode_counts_once(overrides, at_the_end):
    result = train(
        "run", *SHORT, *overrides, "+eval.envs.never.kwargs.lengths=[2]" if at_the_end else "seed=0"
    )
    for kind in ("train", "eval"):
        for row in (found := rows("run", f"{kind}/return")):
            assert 0 < (rate := row[f"{kind}/return"] - 2) < 1
            assert row[f"{kind}/success_once_rate"] == pytest.approx(rate)
            assert row[f"{kind}/success_rate"] == pytest.approx(rate * at_the_end)
        assert result[f"{kind}/success_once_rate"] == found[-1][f"{kind}/success_once_rate"]
    assert result.get("eval/never/success_rate") == (0 if at_the_end else None)


@pytest.mark.slow
def test_a_success_before_a_resume_still_counts():
    overrides = *SHORT, *flags(1), "+env.kwargs.lengths=[3]", "agent.rollout_steps=5", "log.every=1"
    train("run", *overrides, "total_steps=1")
    resume("run", "total_steps=40")
    assert {row["train/success_once_rate"] for row in rows("run", "train/return")} == {1}


def test_an_evaluation_without_a_success_has_a_rate_only_if_the_env_has_had_one():
    row = {"eval/return": 1.0, "eval/other/return": 1.0}
    assert with_failures(row, row) == row
    assert with_failures(row, ["eval/success_rate"]) == row | {
        "eval/success_rate": 0,
        "eval/success_once_rate": 0,
    }


class QuietRace(Race):
    def step(self, actions):
        *result, infos = super().step(actions)
        infos = {agent: own if own["is_success"] else {} for agent, own in infos.items()}
        return *result, {"tortoise": {"success": True}} if self.time == 3 else infos


def scored(make, max_steps=None):
    scorer = scoring.Scorer(partial(HostEnvs, make, CPU, "sync", 2), Counting(), [0, 1], max_steps)
    return scorer.episodes(Counting().state_dict())


def test_an_agent_without_the_flag_has_failed():
    means = means_of(QuietRace)
    assert (means["success_rate"], means["success_once_rate"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("make", "max_steps", "length", "cut"),
    [
        (lambda: TimeLimit(Clock(10**9), 70), None, 70, 0),
        (partial(Clock, 30, ending="truncated"), None, 30, 0),
        (partial(Clock, 10**9), None, 10, 2),
        (lambda: TimeLimit(Clock(10**9), 70), 20, 20, 2),
        (partial(Clock, 20), 20, 20, 0),
    ],
)
def test_by_default_only_an_env_with_no_time_limit_is_cut_off(make, max_steps, length, cut, monkeypatch):
    monkeypatch.setattr(scoring, "ENDLESS_STEPS", 10)
    monkeypatch.setattr(scoring, "_LOOK_AHEAD", 50)
    found = scored(make, max_steps).metrics("eval")
    assert (found["eval/return"], found["eval/length"], found["eval/cut_episodes"]) == (length, length, cut)


@pytest.mark.slow
@pytest.mark.parametrize("vec", ["sync", "external", "envpool"])
def test_a_time_limit_over_10_000_steps_is_played_out(vec, capsys):
    overrides = "env=gym", "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=10050", "eval.episodes=1"
    train("run", *SHORT, *overrides, f"vec={vec}")
    assert [(r["eval/length"], r["eval/cut_episodes"]) for r in rows("run", "eval/return")] == [(10050, 0)]


def test_an_interpolation_follows_the_changed_env(capsys):
    wrapper = (
        f"+wrappers.a._target_={OWN}.Affine",
        "+_pay='${env.kwargs.length}'",
        "+wrappers.a.times=${_pay}",
    )
    result = train("run", *SHORT, *probe("Clock", length=3), *wrapper, "+eval.envs.long.kwargs.length=5")
    assert (result["eval_return"], result["eval/long/return"]) == (3 * 3, 5 * 5)
    capsys.readouterr()
    run_here("rl.evaluate", "run", "env.kwargs.length=7", "--json", "--episodes=2")
    assert json.loads(capsys.readouterr().out)["mean"] == 7 * 7
    assert "would change nothing" in refusal(run_here, "rl.evaluate", "run", "env.batched.g=1")


def test_a_key_of_log_info_that_never_came_stops_the_run_and_loses_nothing():
    assert "log.info has cots" in refusal(train, "run", *SHORT, *flags(3), "log.info=[success,cots]")
    steps = json.loads(Path("run/summary.json").read_text())["env_steps"]
    result = resume("run", "log.info=[success]")
    assert (result["status"], result["env_steps"]) == ("finished", steps)
    assert steps >= 200
