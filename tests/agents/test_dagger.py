"""`agent=dagger`: what the student is taught, on each backend, and which teachers are refused."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.agents.dagger import DAgger
from rl.compile.accelerator import Accelerator
from rl.core.errors import ConfigError
from rl.runs.checkpoints import Checkpoints
from tests.commands import (
    QUICK,
    SMALL,
    merged,
    probe,
    refusal,
    resume,
    rows,
    run_here,
    slow,
    summary,
    sweep,
    team_probe,
    train,
)
from tests.study.test_batched import batches
from tests.team_probes import Recall
from tests.training.test_repeatability import assert_resumes_exactly

PARTS = ("env=pendulum_parts", "tuned=none", "+env.env.kwargs.max_episode_steps=7", "net.hidden=[8]")
MEMORY = ("agent.memory=4", "agent.sequence_length=4")
STUDENT = (*SMALL["dagger"], "agent.teacher=teacher", "total_steps=128")
BLIND = (*STUDENT, *PARTS, *MEMORY, "agent.actor_keys=[angle]")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher") / "run"
    train(folder, *SMALL["ppo"], *PARTS, *MEMORY, "total_steps=64", "agent.learning_rate=0.03")
    return folder


@pytest.fixture
def teacher(trained):
    """It has memory and a normaliser."""
    return shutil.copytree(trained, Path("teacher"))


class Noting(DAgger):
    """Keeps each round's rows and labels, which without a student's memory are [time x env x agent, part]."""

    def batch(self, rows):
        batch = super().batch(rows)
        steps = {name: field[:-1].clone() for name, field in rows.items()}
        self.note(steps | {"labels": batch["labels"].unflatten(0, steps["first"].shape)})
        return batch


def taught(monkeypatch, *overrides, **objects):
    rounds = []
    monkeypatch.setattr(Noting, "note", staticmethod(rounds.append), raising=False)
    rl.fit(
        *merged(*QUICK, *STUDENT, "eval.episodes=0", *overrides), agent=Noting, folder="student", **objects
    )
    assert len(rounds) > 1
    return {name: torch.cat([each[name] for each in rounds]) for name in rounds[0]}


def replayed(found, last_actions=None):
    """What the saved teacher does on each sub-env's observations, one at a time."""
    policy, envs = rl.load_policy("teacher"), []
    for env in range(found["first"].shape[1]):
        envs.append([])
        for time, first in enumerate(found["first"][:, env, 0]):
            if first:
                policy.reset()
            parts = [found[name][time, env, 0].numpy() for name in policy.spec.observation_fields]
            envs[-1].append(np.ravel(policy(policy.spec.layout.join(parts))))
            if last_actions is not None:
                policy._carry["action"] = last_actions[time, env][None]
    return np.swapaxes(envs, 0, 1)


@pytest.mark.parametrize(
    "backend",
    ["vec=sync", "vec=gpu", slow("vec=subproc"), slow("num_workers=2 policy_lag=1 total_steps=300")],
)
def test_the_teachers_memory_follows_the_students_episodes(teacher, monkeypatch, backend):
    found = taught(monkeypatch, *PARTS, "agent.actor_keys=[angle]", *backend.split())
    assert found["first"][1:].any() and found["labels"].std() > 0.01
    np.testing.assert_allclose(2 * found["labels"][:, :, 0], replayed(found), atol=1e-5)  # The bound is 2.


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "td3", "td7", "crossq", "a2c", "dqn", "rainbow", "pqn", "dagger"])
def test_any_agent_can_teach(monkeypatch, agent):
    env = "env=cartpole" if "env=cartpole" in SMALL[agent] else "env=pendulum"
    train("teacher", *SMALL[agent], "agent.normalize_observations=true", "total_steps=100")
    found = taught(monkeypatch, env)
    scale = 2 if env == "env=pendulum" else 1
    np.testing.assert_allclose(scale * found["labels"][:, :, 0], replayed(found), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "env"), [("sac", "pendulum"), ("td3", "pendulum"), ("sac", "cartpole")])
def test_a_teacher_that_remembers_actions_remembers_the_students(monkeypatch, agent, env):
    train("teacher", *SMALL[agent], f"env={env}", *MEMORY, "total_steps=1")
    found = taught(monkeypatch, f"env={env}", "total_steps=512")
    labels, taken = found["labels"][:, :, 0], found["actions"]
    if env == "pendulum":  # The env gets a clipped action.
        labels, taken = 2 * labels, taken.clamp(-1, 1)
    else:
        taken = torch.eye(2)[taken[..., 0]]
    np.testing.assert_allclose(labels, replayed(found, taken), atol=1e-5)
    assert not np.allclose(labels, replayed(found), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "transformer memory_net.window=3"])
def test_each_memory_is_taught_resumed_fine_tuned_and_exported(memory):
    own = *MEMORY, *f"memory_net={memory}".split()
    train("teacher", *SMALL["sac"], *PARTS, *own, "total_steps=1")
    assert_resumes_exactly(*BLIND, *own, "total_steps=700")
    train("student", *BLIND, *own)
    tuning = *SMALL["ppo"], *PARTS, "agent.actor_keys=[angle]", "init_from=student", "total_steps=50"
    assert "memory_net" in refusal(train, "gru", *tuning, *MEMORY)
    train("tuned", *tuning, *own)
    student, tuned = (rl.load_policy(run).batch({"angle": np.eye(2)}) for run in ("student", "tuned"))
    np.testing.assert_array_equal(tuned, student)  # Its one round was the critic's.
    for run in ("student", "tuned"):
        run_here("rl.export", run)
        assert Path(run, "policy.onnx").exists()


def lopsided():
    env = gymnasium.Wrapper(gymnasium.make("Pendulum-v1"))
    env.action_space = spaces.Box(-2, 6, (1,))
    return env


def test_labels_go_from_the_teachers_units_to_the_students(finished_run, monkeypatch):
    shutil.copytree(finished_run, "teacher")
    found = taught(monkeypatch, env=lopsided)
    np.testing.assert_allclose(2 + 4 * found["labels"][:, :, 0], replayed(found), atol=1e-5)


class Told(Recall):
    """The entry `side` always shows what `cue` shows once. Its actions count from 5."""

    observation_space = spaces.Dict(cue=Recall.observation_space, side=spaces.Discrete(2))
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        return {"cue": super().reset(seed=seed)[0], "side": self.side}, {}

    def step(self, action):
        cue, *outcome = super().step(action - 5)
        return {"cue": cue, "side": self.side}, *outcome


@pytest.mark.slow
def test_a_student_with_memory_learns_what_its_teacher_is_told():
    common = (*QUICK, "eval.episodes=40", "net.hidden=[8]", "agent.learning_rate=0.02")
    teaching = merged(*common, *SMALL["ppo"], "agent.actor_keys=[side]", "total_steps=1500")
    assert rl.fit(*teaching, env=Told, folder="teacher").summary["eval_return"] == 1
    learning = merged(*common, *STUDENT, "agent.actor_keys=[cue]", "total_steps=1000")
    assert rl.fit(*learning, *MEMORY, env=Told, folder="with").summary["eval_return"] == 1
    assert rl.fit(*learning, env=Told, folder="without").summary["eval_return"] < 0.75
    assert rows("with", "learn/action_error")[-1]["learn/action_error"] < 0.4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (("env=gym", "env.id=tests.role_probes:Secretive-v0", "+env.kwargs.observations=images"), "ppo"),
        (probe("Sampler", actions="dict"), "ppo"),
        (team_probe("Shifts"), "qmix"),
        ((*team_probe("Shifts"), *MEMORY), "mappo"),
    ],
)
def test_images_nested_actions_and_teams_resume_exactly(env, agent):
    train("teacher", *SMALL[agent], *env, "total_steps=64")
    assert_resumes_exactly(*STUDENT[:-1], *env)


@pytest.mark.slow
def test_a_choice_that_the_mask_forbids_is_not_taught():
    masked = ("env=gym", "env.id=tests.role_probes:Secretive-v0", "+env.kwargs.observations=masked")
    masked += ("+env.kwargs.actions=discrete",)
    train("teacher", *SMALL["ppo"], *masked, "total_steps=1", "agent.action_masks=false")
    train("student", *STUDENT, *masked)
    assert rows("student", "learn/policy_loss")[-1]["learn/policy_loss"] < 5


@pytest.mark.parametrize("more", [slow(""), slow("compile=true"), slow("vec=gpu"), slow("num_workers=1")])
def test_it_resumes_exactly_in_mid_episode(teacher, more):
    assert_resumes_exactly(*BLIND, "total_steps=700", *more.split())


@pytest.mark.slow
@pytest.mark.parametrize(("vec", "agent"), [("sync", "ppo"), ("gpu", "sac")])
def test_all_of_it_compiles_and_learns_as_it_does_eagerly(trace_only, monkeypatch, vec, agent):
    train("teacher", *SMALL[agent], *PARTS, *MEMORY, "total_steps=1")
    histories, close = {}, Accelerator.close
    train("eager", *BLIND, f"vec={vec}")
    monkeypatch.setattr(Accelerator, "close", lambda self: (histories.update(self.histories), close(self)))
    train("compiled", *BLIND, f"vec={vec}", "compile=true")
    assert any("batch" in name for name in histories)
    assert not [own["eager"] for own in histories.values() if own["eager"]]
    eager, compiled = (rl.load_policy(run).module.state_dict() for run in ("eager", "compiled"))
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_batchs_members_each_have_their_own_teacher_and_warm_up():
    for seed in (0, 1):
        train(f"teachers/{seed}", *SMALL["ppo"], *PARTS, *MEMORY, "total_steps=1", f"seed={seed}")
    learning = *BLIND, "agent.teacher=teachers/${seed}", "compile=true"
    tuning = *SMALL["ppo"], *PARTS, *MEMORY, "agent.actor_keys=[angle]", "init_from=students/${seed}"
    for folder, overrides in ("students", learning), ("tuned", (*tuning, "total_steps=200", "compile=true")):
        sweep(folder, *overrides, "hydra/launcher=batched", "seed=0,1")
        assert batches(folder) == [["0", "1"]]
        alone = train(f"{folder}-alone", *overrides, "seed=1")
        assert summary(f"{folder}/1")["weights_sha256"] == alone["weights_sha256"]


@pytest.mark.slow
def test_a_resume_needs_the_same_teacher_and_the_saved_student_needs_none(teacher):
    train("student", *BLIND)
    assert not [name for name in Checkpoints(Path("student")).load()["agent"] if "teacher.policy" in name]
    resume(teacher, "total_steps=130")
    assert "The teacher teacher has changed" in refusal(resume, "student", "total_steps=200")
    shutil.rmtree(teacher)
    assert "The teacher teacher cannot be opened" in refusal(resume, "student", "total_steps=200")
    policy = rl.load_policy("student")
    assert policy.observation_space.keys() == {"angle"} and policy({"angle": [1, 0]}).shape == (1,)
    assert policy.module.head.log_stds == -1
    run_here("rl.evaluate", "student", "--episodes=2")


@pytest.mark.slow
def test_a_kept_checkpoint_teaches_while_its_run_goes_on(teacher):
    steps = Checkpoints(teacher).steps()[0]
    train("student", *BLIND, f"agent.teacher_policy={steps}")
    resume(teacher, f"total_steps={steps + 1}")
    assert resume("student", "total_steps=200")["exact"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("agent.teacher=null",), "agent.teacher is missing"),
        (("agent.teacher=no/such=run",), "The teacher no/such=run cannot be opened"),
        slow(("agent.teacher_policy=5",), "The run has no policy 5"),
        (("env.entries.velocity=[1,2]",), "another observation_space than the policy is for: ['velocity']"),
        slow(("~env.entries.velocity",), "parts ['angle'] against ['angle', 'velocity']"),
        (
            ("+wrappers.late._target_=gymnasium.wrappers.DelayObservation", "+wrappers.late.delay=1"),
            "trained with no wrappers, and this run has wrappers.late=",
        ),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_by_name(teacher, overrides, message):
    assert message in refusal(train, "student", *BLIND, *overrides)
    assert not Path("student").exists()


@pytest.mark.slow
def test_a_wrappers_keys_count_and_its_name_does_not():
    def delay(name, steps):
        return (
            f"+wrappers.{name}._target_=gymnasium.wrappers.DelayObservation",
            f"+wrappers.{name}.delay={steps}",
        )

    train("teacher", *SMALL["ppo"], *delay("a", 1), "total_steps=1")
    assert train("same", *STUDENT, *delay("b", 1))["status"] == "finished"
    assert "'delay': 1}, and this run has wrappers.a=" in refusal(train, "other", *STUDENT, *delay("a", 2))


@pytest.mark.slow
def test_other_actions_are_refused_and_further_entries_are_not(teacher):
    assert train("more", *BLIND, "+env.entries.height=[0]")["status"] == "finished"
    rl.fit(*QUICK, *SMALL["ppo"], "total_steps=1", env=lopsided, folder="wide")
    assert "other bounds for its actions" in refusal(train, "narrow", *STUDENT, "agent.teacher=wide")
    with pytest.raises(ConfigError, match="share_parameters=true"):
        rl.fit(
            *merged(*QUICK, *STUDENT, *team_probe("Shifts"), "+agent.share_parameters=false"), folder="team"
        )
