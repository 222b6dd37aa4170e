from pathlib import Path

import pytest

import rl
from tests.commands import SMALL, refusal, resume, rows, summary, sweep, train
from tests.extending.own_code import Leveller, Raising, SavingLeveller, Stopping, named
from tests.training.test_repeatability import assert_resumes_exactly

LEVELS = (*SMALL["ppo"], "env=gym", "env.id=tests.habits:Plain-v0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides", "envs"),
    [
        (Leveller, (), 4),
        (Leveller, ("vec=subproc", "vec.num_processes=1"), 4),
        (SavingLeveller, (), 4),
        (Leveller, ("num_workers=2", "policy_lag=1", "vec.num_envs=2"), 4),
    ],
)
def test_a_resumed_run_makes_the_same_calls_and_has_the_same_weights(kind, overrides, envs):
    assert_resumes_exactly(*LEVELS, named("callbacks.own", kind), *overrides)
    logged = rows("cut", "own/rounds")
    assert [row["own/rounds"] for row in logged] == list(range(1, len(logged) + 1))
    assert [row["own/before"] for row in logged] == [-1, *range(1, len(logged))]
    assert {row["own/envs"] for row in logged} == {envs}
    assert Path("cut/rounds.txt").read_text() == str(len(logged))
    heard = [(row["env_steps"], row["own/heard"]) for row in rows("cut", "own/heard")]
    assert heard == [(row["env_steps"], 0) for row in rows("cut", "eval/return")]  # Its envs are left alone.


def test_a_compiled_shipped_agent_sees_what_a_callback_sets(trace_only):
    settings = (*LEVELS, named("callbacks.own", Leveller), "total_steps=300")
    eager, traced = (train(mode, *settings, f"compile={mode}") for mode in ("false", "true"))
    assert eager["weights_sha256"] == traced["weights_sha256"]


@pytest.mark.slow
def test_a_callbacks_keys_can_be_swept():
    sweep("runs", *LEVELS, named("callbacks.own", Leveller), "+callbacks.own.factor=2,3", "total_steps=100")
    assert [rows(f"runs/{job}", "own/before")[1]["own/before"] for job in "01"] == [2, 3]


@pytest.mark.parametrize(("hook", "steps"), [("on_start", 0), ("on_round", 128), ("on_evaluation", 192)])
def test_one_that_raises_fails_the_run_with_its_traceback_after_a_checkpoint(hook, steps):
    own = (named("callbacks.own", Raising), f"+callbacks.own.hook={hook}")
    with pytest.raises(KeyError, match="my mistake") as caught:
        train("run", *SMALL["ppo"], *own, "eval.every=150")
    assert caught.traceback[-1].name == "fail"
    assert summary("run")["status"] == "failed"
    assert rl.load_policy("run").env_steps == steps


def test_stop_ends_the_run_as_finished():
    result = train("run", *SMALL["ppo"], named("callbacks.own", Stopping))
    assert (result["status"], result["env_steps"]) == ("finished", 128)
    assert result["eval_return"] == rows("run")[-1]["eval/return"]
    assert resume("run") == result


def test_what_is_no_callback_is_refused():
    assert "subclass of rl.Callback" in refusal(train, "run", "+callbacks.own._target_=torch.nn.Identity")
    assert "+callbacks.own._target_=" in refusal(train, "run", "callbacks.own._target_=rl.Callback")
