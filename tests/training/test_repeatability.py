"""One seed gives one result: on any backend, and however often the run is stopped."""

import os
import shutil

import pytest

import rl
from tests.commands import (
    MEMORY,
    REPLAY_TEAMS,
    ROOT,
    SMALL,
    curve,
    probe,
    resume,
    rows,
    slow,
    summary,
    team_probe,
    train,
)

BUDGET = ("total_steps=700", "log.every=100", "eval.every=250", "eval.max_steps=50")


def test_every_agent_has_small_settings():
    """So that a new agent joins the tests below."""
    assert set(SMALL) == {path.stem for path in (ROOT / "conf/agent").glob("*.yaml")}


def test_the_backend_changes_nothing_and_the_seed_everything():
    settings = (*SMALL["ppo"], *BUDGET, "+env.kwargs.max_episode_steps=30")
    reference = train("sync", *settings, "vec=sync")
    variants = (("vec=thread",), ("vec=subproc", "vec.num_processes=3"))
    for place, variant in enumerate((*variants, ("eval.every=0", "checkpoint.every=100"))):
        result = train(str(place), *settings, *variant)
        assert [result[key] for key in ("weights_sha256", "eval_return", "env_steps")] == [
            reference[key] for key in ("weights_sha256", "eval_return", "env_steps")
        ]
    assert train("other", *settings, "seed=1")["weights_sha256"] != reference["weights_sha256"]


def assert_resumes_exactly(*overrides):
    """As after a crash: the last checkpoints and the summary are gone, and the metrics have run ahead."""
    whole = train("whole", *BUDGET, "checkpoint.every=300", "checkpoint.keep=9", *overrides)
    shutil.copytree("whole", "cut")
    for path in sorted(os.listdir("cut/checkpoints"))[-2:]:
        os.remove(f"cut/checkpoints/{path}")
    os.remove("cut/summary.json")
    assert 300 <= rl.load_policy("cut").env_steps < 600
    resumed = resume("cut")
    assert resumed | {"train_seconds": 0} == whole | {"train_seconds": 0}
    assert resumed["exact"]
    assert curve("cut") == curve("whole")
    assert rl.load_policy("cut", "best").env_steps == rl.load_policy("whole", "best").env_steps


@pytest.mark.parametrize("agent", [a if a in ("ppo", "dqn", "sac") else slow(a) for a in SMALL])
@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_every_agent_resumes_exactly(agent, compiled):
    if agent in ("ippo", "mappo"):
        own = (*team_probe("Motley"), "agent.memory=4", f"agent.share_parameters={agent == 'mappo'}")
    elif agent in REPLAY_TEAMS:
        own = ("buffer=per", "agent.n_step=2", f"agent.share_parameters={agent == 'qmix'}")
    else:
        own = (
            ("buffer=per", "agent.n_step=2")
            if agent not in ("ppo", "a2c", "pqn", "dagger") and len(agent) % 2
            else ()
        )
        own += ("+env.kwargs.max_episode_steps=23",)
    changing = ("agent.learning_rate_schedule=linear", "agent.normalize_observations=true")
    assert_resumes_exactly(*SMALL[agent], *own, *changing, f"compile={compiled}")


@pytest.mark.parametrize(
    "overrides",
    [
        slow((*SMALL["ppo"], "env=hopper", "vec=subproc", "vec.num_processes=1")),
        slow((*SMALL["ppo"], "env=lunar_lander", "vec=thread")),
        (*SMALL["a2c"], "vec=gpu"),
        slow((*SMALL["td3"], "vec=gpu", "buffer=per")),
        slow((*SMALL["ppo"], *probe("DriftingWithState", length=9, max_episode_steps=7))),
        (*SMALL["ppo"], *probe("Clock", length=1)),
        slow((*SMALL["sac"], "buffer=per", "num_workers=2", "policy_lag=1", "eval.process=false")),
        slow((*SMALL["ppo"], "num_workers=1")),
        (*SMALL["dqn"], "env=bit_flipping", "buffer=her", "agent.n_step=2"),
        slow(
            (
                *SMALL["sac"],
                "env=point_maze",
                "buffer=her",
                "compile=true",
                "agent.normalize_observations=true",
            )
        ),
        slow((*SMALL["rainbow"], *MEMORY, "vec=subproc", "compile=true")),
        slow((*SMALL["dqn"], *MEMORY, *team_probe("Shifts"), "agent.share_parameters=false", "compile=true")),
        slow((*SMALL["qmix"][:1], *SMALL["qmix"][4:], "env=mpe", "vec=gpu")),
    ],
    ids=[
        *("mujoco", "box2d", "batched", "batched-per", "native-state", "at-an-end", "lag", "evaluator"),
        *("hindsight", "maze", "memory", "separate", "batched-team"),
    ],
)
def test_every_kind_of_env_and_collection_resumes_exactly(overrides):
    assert_resumes_exactly(*overrides)


def test_a_signal_stops_the_run_and_it_goes_on_as_if_never_stopped():
    def settings(at):
        return (
            *SMALL["ppo"],
            *BUDGET,
            *probe("Signalling", inner="Pendulum-v1", at=at, once="sent", pid=os.getpid()),
        )

    whole = train("whole", *settings(-1))
    with pytest.raises(SystemExit, match="143"):
        train("cut", *settings(75))
    assert summary("cut")["status"] == "interrupted"
    assert rl.load_policy("cut").env_steps == summary("cut")["env_steps"] == 320
    assert resume("cut")["weights_sha256"] == whole["weights_sha256"]
    assert curve("cut") == curve("whole")


@pytest.mark.slow
def test_a_larger_budget_extends_a_finished_run():
    settings = (*SMALL["sac"], "agent.learning_rate_schedule=constant")
    train("halves", *settings, "total_steps=300")
    logged = rows("halves")
    assert resume("halves")["status"] == "finished"
    assert rows("halves") == logged
    extended = resume("halves", "total_steps=6e2")
    assert extended["weights_sha256"] == train("whole", *settings, "total_steps=600")["weights_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ((*SMALL["sac"], *probe("Counting", length=7)), "some envs could not be restored"),
        ((*SMALL["sac"], "checkpoint.buffer=false"), "the buffer was not saved"),
    ],
)
def test_an_inexact_resume_says_so_and_goes_on(overrides, reason, capsys):
    train("run", *overrides, "total_steps=200", "log.every=50")
    result = resume("run", "total_steps=400")
    assert (result["status"], result["exact"]) == ("finished", False)
    assert f"not exact: {reason}" in capsys.readouterr().err
    assert {row["train/length"] for row in rows("run", "train/length")} <= {7, 200}
