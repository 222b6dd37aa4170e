"""`hydra/launcher=batched` on a CPU, where a member has the bits of a lone compiled run."""

import json
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rl
from rl.compile import batched_programs
from rl.study import batch_room
from rl.study.batch_plan import BatchPlan, groups
from rl.system import batch
from tests.batched_probes import batched
from tests.commands import (
    DATASETS,
    REPLAY_TEAMS,
    SMALL,
    Started,
    curve,
    refusal,
    resume,
    run_here,
    summary,
    sweep,
    train,
)

BATCHED = "hydra/launcher=batched"
SHORT = ("total_steps=200", "log.every=60", "eval.max_steps=5", "checkpoint.every=60")
PPO = (*SMALL["ppo"], *SHORT)
DRAWING = "+callbacks.draw._target_=tests.member_probes.Drawing"
ENDING = "+callbacks.end={_target_:tests.member_probes.Ending,seed:${seed},how:%s}"


@pytest.fixture(autouse=True)
def a_turn_for_each_round(monkeypatch):
    monkeypatch.setattr(batch, "_TURN_SECONDS", 0)


def weights(*folders):
    return [summary(folder)["weights_sha256"] for folder in folders]


def is_as_alone(folder, *overrides):
    train(f"alone-{Path(folder).name}", *overrides)
    assert curve(folder) == curve(f"alone-{Path(folder).name}")
    assert weights(folder) == weights(f"alone-{Path(folder).name}")


def batches(folder="sweep"):
    return json.loads(Path(folder, "batches.json").read_text())["batches"]


@pytest.mark.slow
def test_members_keep_their_own_streams_global_variables_and_class_attributes(capsys):
    overrides = *PPO, DRAWING, "agent._target_=tests.member_probes.ReadsGlobals"
    overrides += ("+callbacks.set._target_=tests.member_probes.SetsGlobals",)
    sweep("sweep", *overrides, BATCHED, "+callbacks.set.rate=0.5,3.0")
    assert "Training 2 jobs as one batch: differing in callbacks.set.rate." in capsys.readouterr().err
    is_as_alone("sweep/0", *overrides, "+callbacks.set.rate=0.5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, ()) for name in SMALL if name not in REPLAY_TEAMS),
        *((name, ("vec=gpu", "tuned_vec=none")) for name in ("ppo", "sac", "dqn", "dagger")),
        ("qmix", ()),
        ("sac", (f"dataset={DATASETS / 'pendulum'}", "dataset_share=0.5")),
        ("ppo", ("vec=subproc",)),
        ("ppo", ("vec=thread", "eval.process=true", "hydra.job.chdir=true")),
        ("sac", ("num_workers=1", "buffer=per")),
        ("sac", ("precision=bf16", "net.hidden=[64,64]")),
        ("sac", ("net._target_=tests.member_probes.Normalised", "++net.hidden=8")),
    ],
    ids=str,
)
def test_every_agents_members_have_the_bits_of_lone_compiled_runs(name, more, monkeypatch):
    monkeypatch.setattr(batched_programs, "_LONG_SECONDS", 0)  # So that every program goes to a thread.
    overrides = *SMALL[name], *SHORT, *more, DRAWING
    key, values = ("learning_rate", (1e-3, 3e-3)) if name in ("bc", "dagger") else ("gamma", (0.9, 0.97))
    sweep("sweep", *overrides, BATCHED, "compile=auto", "seed=0,1", f"agent.{key}={values[0]},{values[1]}")
    assert batches() == [["0", "1", "2", "3"]]
    is_as_alone("sweep/2", *overrides, "compile=true", "seed=1", f"agent.{key}={values[0]}")


def test_jobs_are_grouped_by_all_that_may_change_a_shape():
    def job(seed=0, total_steps=9, hidden=8, **agent):
        agent = {"gamma": 0.9, "batch_size": 4, "policy_delay": 1, "max_grad_norm": 0.5} | agent
        return {"seed": seed, "total_steps": total_steps, "net": {"hidden": [hidden]}, "agent": agent}

    alike = [job(), job(seed=1), job(total_steps=5), job(gamma=1), job(policy_delay=2)]
    unlike = [job(hidden=9), job(batch_size=5), job(max_grad_norm=None), job(rollout_steps=3)]
    assert groups(dict(enumerate(alike + unlike))) == [[0, 1, 2, 3, 4], [5], [6], [7], [8]]


@given(st.permutations("abcdef"), st.integers(1, 5), st.sets(st.sampled_from("abcdefgh"), min_size=1))
def test_a_job_keeps_its_slots_and_every_job_is_planned_once(tmp_path_factory, jobs, cut, open_jobs):
    plan = BatchPlan(folder := tmp_path_factory.mktemp("plan"))
    for each in (first := jobs[:cut]), (second := jobs[cut:]):
        plan.add(each)
    planned = BatchPlan(folder).split(sorted(open_jobs), None)
    assert sorted(job for each in planned for job in each.jobs) == sorted(open_jobs)
    for each in planned:
        assert all(
            each.slots == (first if j in first else second if j in second else None) for j in each.jobs
        )


@pytest.mark.slow
def test_batches_are_no_larger_than_the_size_or_the_memory_and_change_no_bit(monkeypatch, capsys):
    overrides = *SMALL["sac"], *SHORT, BATCHED, "seed=range(5)", "buffer.capacity=10000000"
    sweep("sized", *overrides, "hydra.launcher.size=3")
    assert batches("sized") == [["0", "1", "2"], ["3", "4"]]
    monkeypatch.setattr(batch_room, "usable_memory", lambda: 2.2e9)  # A ring claims 0.64 GB.
    sweep("fitted", *overrides)
    assert batches("fitted") == [["0", "1"], ["2", "3"], ["4"]]
    assert "No more fit in the memory." in capsys.readouterr().err
    assert weights(*(f"sized/{n}" for n in range(5))) == weights(*(f"fitted/{n}" for n in range(5)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "raise", "diverge"])
def test_a_member_that_diverges_raises_or_stops_ends_alone(how):
    overrides = *PPO, BATCHED, "seed=1,2", ENDING % how
    if how == "stop":
        sweep("sweep", *overrides)
    else:
        message = refusal(sweep, "sweep", *overrides)
        assert "1 of 2 jobs did not finish" in message
        assert ("my fault" if how == "raise" else "finite") in message
    assert summary("sweep/0")["env_steps"] < 200
    is_as_alone("sweep/1", *PPO, "seed=2")


@pytest.mark.slow
def test_a_members_output_has_only_its_own_lines_and_its_exit_is_reported_at_once(capsys):
    overrides = *PPO, BATCHED, "seed=0,1,2", "+callbacks.out._target_=tests.member_probes.Prints"
    with pytest.raises(SystemExit):
        sweep("sweep", *overrides, ENDING % "exit")
    assert [set(Path(f"sweep/{job}/out.txt").read_text().split()) for job in "012"] == [{"0"}, {"1"}, {"2"}]
    assert [summary(f"sweep/{job}")["status"] for job in "02"] == ["finished"] * 2
    output = capsys.readouterr()
    assert "step " in output.out
    assert "Job 1 has failed: my exit" in output.err


@pytest.mark.slow
def test_a_job_that_is_refused_ends_alone():
    assert "gamma" in refusal(sweep, "sweep", *PPO, BATCHED, "agent.gamma=1.5,0.9")
    assert summary("sweep/1")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
def test_a_killed_sweep_goes_on_exactly(how):
    overrides = *SMALL["sac"], *SHORT, BATCHED, "compile=auto", "vec=subproc", "seed=range(3)"
    with Started.sweep("cut", *overrides, ENDING % how) as run:
        assert run.wait() == (-signal.SIGKILL if how == "SIGKILL" else 143), run.output
        assert run.leaves_nothing()
    assert summary("cut/1")["status"] == ("running" if how == "SIGKILL" else "interrupted")
    sweep("cut", *overrides, ENDING % how)
    sweep("whole", *overrides, ENDING % "none")
    for job in range(3):
        assert curve(f"cut/{job}") == curve(f"whole/{job}")
        assert summary(f"cut/{job}")["exact"]


@pytest.mark.slow
def test_a_members_folder_is_an_ordinary_run(capsys):
    overrides = *PPO, "agent.learning_rate_schedule=constant"
    sweep("sweep", *overrides, BATCHED, "compile=auto", "seed=0,1")
    run_here("rl.report", "sweep")
    assert "seed=0,1" in Path("sweep/report/table.md").read_text()
    run_here("rl.evaluate", "sweep/1")
    run_here("rl.export", "sweep/1", "--output", "policy.onnx")
    assert rl.load_policy("sweep/1")([1.0, 0.0, 0.0]).shape == (1,)
    longer = train("longer", *overrides, "compile=true", "seed=1", "total_steps=400")
    assert resume("sweep/1", "total_steps=400")["weights_sha256"] == longer["weights_sha256"]


@pytest.mark.slow
def test_a_search_trains_its_trials_and_their_seeds_together_and_finds_what_it_would_alone():
    search = *PPO, "hydra/sweeper=optuna", "agent.learning_rate=interval(0.001,0.01)"
    settings = {"n_trials": 4, "n_jobs": 2, "seeds": "[7,8]", "fresh_seeds": "[0,1]"}
    search += tuple(f"hydra.sweeper.{key}={value}" for key, value in settings.items())
    sweep("batched", *search, BATCHED)
    sweep("plain", *search)
    assert list(map(len, batches("batched"))) == [4, 4, 2]
    assert Path("batched/experiment/best.yaml").read_text() == Path("plain/experiment/best.yaml").read_text()


@pytest.mark.slow
def test_jobs_with_a_simulator_train_alone(capsys):
    overrides = *PPO, "vec=gpu", *batched("Clock"), "eval.episodes=0"
    sweep("sweep", *overrides, BATCHED, "seed=0,1")
    assert "Job 0 trains alone, because a process may hold only one" in capsys.readouterr().err
    is_as_alone("sweep/1", *overrides, "seed=1")


@pytest.mark.parametrize("size", ["0", "two"])
def test_a_bad_size_is_refused(size):
    assert "hydra.launcher.size" in refusal(sweep, "sweep", BATCHED, f"hydra.launcher.size={size}")
    assert not Path("sweep").exists()
