"""`log.info_sum`, from each kind of env to the logged rows."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.batched_probes import batched
from tests.commands import SMALL, curve, refusal, resume, rows, run_here, slow, train
from tests.metrics.own_envs import Errands, Race, own_vector

SHORT = (*SMALL["ppo"], "agent.epochs=1", "total_steps=190", "log.every=60", "eval.episodes=12")
SUMS = "log.info_sum=[cost,deep.time,rare]"


class Tolls(Errands):
    """Pays 1 a step. Each step costs 0.5 more than that, and only step 3 has `rare`. A reset's info lies."""

    def reset(self, **keys):
        return super().reset(**keys)[0], {"cost": -100.0, "rare": 50}

    def step(self, action):
        *result, _ = super().step(action)
        info = {"cost": self.cost or np.float32(1.5), "deep": {"time": [2]}}
        return *result, info | {3: {"rare": True}, 1: {"rare": np.nan}}.get(self.time, {})


gymnasium.register("Tolls-v0", Tolls)
TOLLS = ("env=gym", f"env.id={__name__}:Tolls-v0")


def tolls(num_envs, mode):
    return SyncVectorEnv([Tolls] * num_envs, autoreset_mode=mode)


def external(mode):
    return (*own_vector("vector", mode=mode), f"env._target_={__name__}.tolls")


def parallel_env():
    return Race()


RACE = ("agent=ippo", "env=pettingzoo", f"env.id={__name__}", "log.info_sum=[stats.time]")


@pytest.mark.parametrize(
    "vec",
    [
        TOLLS,
        slow([*TOLLS, "vec=thread"]),
        slow([*TOLLS, "vec=subproc", "num_workers=2"]),
        slow([*TOLLS, "compile=true"]),
        slow(external("NextStep")),
        slow(external("SameStep")),
        slow(external("Disabled")),
    ],
)
def test_a_sum_has_each_step_of_the_episode_and_no_reset(vec, capsys):
    result = train("run", *SHORT, *vec, SUMS, "log.info=[cost]")
    for kind in ("train", "eval"):
        for row in (found := rows("run", f"{kind}/return")):  # Episodes last 2 or 3 steps.
            steps = row[f"{kind}/return"]
            wanted = {"cost_sum": 1.5 * steps, "cost_count": steps, "deep.time_sum": 2 * steps, "cost": 1.5}
            wanted |= {"rare_sum": steps - 2, "rare_count": steps - 2}
            assert {name: row[f"{kind}/{name}"] for name in wanted} == pytest.approx(wanted)
        assert 2 < found[0][f"{kind}/return"] < 3
        assert result[f"{kind}/cost_sum"] == found[-1][f"{kind}/cost_sum"]
    assert "cost_sum" in capsys.readouterr().out
    run_here("rl.evaluate", "run", "--json", "--episodes=5")
    scored = json.loads(capsys.readouterr().out)
    assert scored["cost_sum"] == pytest.approx(1.5 * scored["mean"])


@pytest.mark.parametrize(
    "more",
    [
        (),
        slow(["vec=subproc"]),
        slow(["+wrappers.present._target_=rl.envs.team_wrappers.AlwaysPresent"]),
    ],
)
def test_a_teams_sum_is_the_mean_over_its_agents(more):
    result = train("run", *SHORT, *RACE, *more)
    hare, tortoise = 1 + 2, 1 + 2 + 3 + 4
    assert result["train/stats.time_sum"] == result["eval/stats.time_sum"] == (hare + tortoise) / 2


@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("ClockRules", ()),
        slow("ClockRules", ["compile=true"]),
        slow("ClockRules", ["compile=true", "agent=ippo", "+env.agents=[a,b]"]),
        slow("Unread", ["eval.process=false"]),
        slow("Unread", ["eval.process=true"]),
    ],
)
def test_a_batched_envs_sum(env, more):
    train("run", *SHORT, *batched(env), "log.info_sum=[cost]", *more)
    for kind in ("train", "eval"):
        found = {
            (row[f"{kind}/cost_sum"], row[f"{kind}/cost_count"]) for row in rows("run", f"{kind}/return")
        }
        assert found == {(11 + 12 + 13, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("vec", ["sync", "mujoco", "envpool"])
def test_hoppers_reward_terms_sum_to_its_return(vec):
    terms = ["x_velocity"] + ["reward_ctrl", "reward_survive"] * (vec != "envpool")
    result = train("run", *SHORT, "env=hopper", f"vec={vec}", f"log.info_sum=[{','.join(terms)}]")
    for kind in ("train", "eval"):
        row = rows("run", f"{kind}/return")[-1]
        total = sum(result[f"{kind}/{term}_sum"] for term in terms)
        if vec == "envpool":  # It has no info for the 1 that each healthy step earns.
            assert total + row[f"{kind}/length"] - 1 == pytest.approx(row[f"{kind}/return"], abs=0.2)
        else:
            assert total == pytest.approx(row[f"{kind}/return"], rel=1e-5)


def test_an_episode_that_evaluation_cuts_off_has_its_sum_so_far():
    result = train("run", *SHORT, *TOLLS, "+env.kwargs.lengths=[9]", "eval.max_steps=4", SUMS)
    assert (result["eval/cost_sum"], result["train/cost_sum"]) == (6, 13.5)


def test_a_run_in_which_no_episode_ends_lacks_no_key():
    endless = ("+env.kwargs.lengths=[999]", "total_steps=50", "eval.episodes=0")
    assert train("run", *SHORT, *TOLLS, *endless, SUMS, "log.info=[cost]")["status"] == "finished"


LONG = {
    "sync": lambda: (*TOLLS, "+env.kwargs.lengths=[11,14]", "log.info_sum=[cost]"),
    "workers": lambda: (*LONG["sync"](), "num_workers=1", "policy_lag=1"),
    "team": lambda: RACE,
    "batched": lambda: (*batched("ClockRules"), "log.info_sum=[cost]"),
    "simulator": lambda: (*batched("Clock"), "log.info_sum=[cost]", "eval.process=false"),
    "mujoco": lambda: ("env=hopper", "vec=mujoco", "log.info_sum=[x_velocity]"),
}
ROUNDS = ("agent.rollout_steps=7", "agent.minibatch_size=14", "log.every=1", "eval.every=0", "tuned=none")


@pytest.mark.slow
@pytest.mark.parametrize("kind", LONG)
def test_a_resume_in_mid_episode_keeps_the_sums(kind):
    command = (*SHORT, *ROUNDS, *LONG[kind]())
    train("whole", *command)
    train("parts", *command, "total_steps=50")
    assert resume("parts", "total_steps=190")["exact"]
    whole, parts = ([row for row in curve(run) if "train/return" in row] for run in ("whole", "parts"))
    assert whole == parts and all(any(key.endswith("_sum") for key in row) for row in whole)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "wanted"), [("sync", 1.5 * 11), ("batched", 36), ("team", 6.5)])
def test_a_sum_that_a_resume_adds_leaves_out_the_running_episodes(kind, wanted):
    *env, sums = LONG[kind]()
    train("run", *SHORT, *ROUNDS, *env, *["+env.kwargs.lengths=[11]"] * (kind == "sync"), "total_steps=50")
    resume("run", "total_steps=190", sums)
    found = {value for row in rows("run") for key, value in row.items() if key.endswith("_sum")}
    assert found == {wanted}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["log.info_sum=[cost]", "log.info=[cost_sum]"], "logs too"),
        slow(["log.info_sum=3"], "must be a list of keys"),
        slow(["log.info_sum=[cost]", "+env.kwargs.cost=dear"], "log.info_sum takes numbers"),
        slow(["log.info_sum=[deep]"], "log.info_sum takes numbers"),
        (["log.info_sum=[cost,csot]"], "log.info_sum has csot, which no episode's infos had"),
    ],
)
def test_refusals(overrides, words):
    assert words in refusal(train, "run", *SHORT, *TOLLS, *overrides)
