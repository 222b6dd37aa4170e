"""`fork=RUN_DIR`: a new run from all of another's last checkpoint, with other keys or another seed."""

import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from torch import nn

import rl
from rl.core.errors import ConfigError
from rl.loggers import Logger
from rl.runs.checkpoints import Checkpoints
from tests.agents.test_changing_keys import FLAGS, OTHER, SETUPS, Sets, fit, keys_of, same
from tests.agents.test_schedules import OWN, Mine, PlainOptimizer, Windowed, cut_back, schedules
from tests.commands import QUICK, ROOT, SMALL, curve, merged, rows, run_here, slow, summary, sweep
from tests.training.test_ranks import finished

PPO_ = (*SMALL["ppo"], "agent.learning_rate_schedule=constant", "log.every=1")


def fork(parent, *overrides, **objects):
    return rl.fit(f"fork={parent.folder}", *overrides, **objects)


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def record(folder):
    return json.loads(Path(folder, "provenance.json").read_text())


def back_to_its_start(folder):
    """Leaves a fork as if it had been killed before its second checkpoint."""
    for path in sorted(Path(folder, "checkpoints").glob("step-*"))[1:]:
        path.unlink()
    Path(folder, "summary.json").unlink()


def table(*arguments):
    run_here("rl.report", *arguments, "--output", "report")
    with open("report/table.csv") as file:
        return {row["Variant"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Shared, since no fork may change it."""
    folder = tmp_path_factory.mktemp("parent")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run = fit(*PPO_, folder=folder / "run")
    before = files(run.folder)
    yield run
    assert files(run.folder) == before


class Hears(Logger):
    heard = []  # noqa: RUF012

    def log(self, row):
        self.heard.append(row)


def test_an_unchanged_fork_is_a_resume_in_a_new_folder(parent):
    Hears.heard.clear()
    child = fork(parent, "total_steps=300", f"logger._target_={__name__}.Hears")
    resumed = rl.fit(f"resume={parent.folder}", "total_steps=300", folder="copy")
    assert same(child, resumed) and child.summary["exact"] and curve(child.folder) == curve(resumed.folder)
    assert rows(child.folder)[: len(rows(parent.folder))] == rows(parent.folder)
    assert Hears.heard == rows(child.folder) and child.folder.parent == Path("runs").resolve()
    origin, theirs = record(child.folder)["forked_from"], record(parent.folder)
    assert (origin["id"], origin["path"]) == (theirs["id"], str(parent.folder))
    assert origin["env_steps"] == parent.summary["env_steps"] and record(child.folder)["id"] != theirs["id"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *(SETUPS[name] for name in ("sac", "rainbow", "td7", "qmix", "her", "separate_ippo", "iql")),
        (*SETUPS["ppo"], "compile=true", *schedules(entropy_coef=[0.1, 0.0])),
        (*SETUPS["td3"], "num_workers=1", "policy_lag=1"),
    ],
    ids=lambda settings: f"{settings[0]}-{settings[-1]}",
)
def test_a_fork_of_a_killed_run_ends_as_that_would_have(settings):
    whole = fit(*settings, "total_steps=250", "checkpoint.every=100", "checkpoint.keep=9", "log.every=30")
    shutil.copytree(whole.folder, "killed")
    cut_back("killed")
    before, child = files("killed"), rl.fit("fork=killed")
    assert child.summary["exact"] and same(child, whole) and curve(child.folder) == curve(whole.folder)
    assert files("killed") == before and record(child.folder)["forked_from"]["due_at"] == 100


@pytest.mark.slow
def test_changed_keys_act_as_assignments_at_that_step_and_the_child_resumes(parent):
    values = {"learning_rate": 0.01, "gamma": 0.5, "entropy_coef": 0.3}
    child = fork(parent, "total_steps=300", *(f"agent.{name}={value}" for name, value in values.items()))
    by_hand = fit(*PPO_, "total_steps=300", callbacks=[Sets(at=150, **values)])
    assert same(child, by_hand) and child.summary["exact"] and keys_of(child)["gamma"] == 0.5
    assert record(child.folder)["forked_from"]["changed"]["agent.gamma"] == keys_of(parent)["gamma"]
    back_to_its_start(child.folder)
    resumed = rl.fit(f"resume={child.folder}")
    assert resumed.summary["exact"] and same(resumed, by_hand)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_every_changeable_key_acts_as_its_assignment(setup):
    # A live DroQ draws its masks in another way once its rate has changed. The others would be idle.
    left_out = "dropout", "advantage_statistics", "learn_temperature"

    class Finds(rl.Callback):
        def on_start(self, run):
            agent, self.values = run.agent, {}
            for name in (name for name in (*OTHER, *FLAGS) if agent.can_change(name)):
                if name not in (*agent.idle_keys(), *left_out):
                    self.values[name] = OTHER[name] if name in OTHER else not getattr(agent, name)

    keys = keys_of(fit(*SETUPS[setup], "total_steps=1", callbacks=[found := Finds()]))
    values = {name: value for name, value in found.values.items() if name in keys}
    settings = (*SETUPS[setup], "total_steps=250", "checkpoint.every=100", "checkpoint.keep=9")
    killed = fit(*settings)
    cut_back(killed.folder)
    child = fork(killed, *(f"agent.{name}={value}" for name, value in values.items()))
    by_hand = fit(*settings, callbacks=[Sets(at=100, **values)])
    assert child.summary["exact"] and same(child, by_hand)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "word"),
    [
        *(("ppo", f"agent.{word}") for word in ("rollout_steps=32", "minibatch_size=32")),
        ("ppo", "agent.separate_grad_norms=true"),
        ("ppo", "clip_rewards=true"),
        *(("dqn", f"agent.{word}") for word in ("batch_size=8", "rollout_steps=4", "loss=huber")),
        ("dqn_with_memory", "agent.sequence_length=5"),
        ("droq", "agent.dropout=0.3"),
        ("rainbow", "agent.most_return=3"),
        ("rainbow", "buffer.alpha=0.9"),
        ("her", "buffer.goals_per_step=1"),
        ("ppo optimizer=adamw", "optimizer.weight_decay=0.5"),
        ("ppo optimizer=adamw optimizer.amsgrad=true", "optimizer.weight_decay=0.5"),
    ],
)
def test_a_fork_changes_other_keys_too(setup, word):
    name, *more = setup.split()
    first = fit(*SETUPS[name], *more)
    plain, child = fork(first, "total_steps=300"), fork(first, "total_steps=300", word)
    assert child.summary["exact"] and not same(child, plain)
    whole = child.summary["weights_sha256"]
    back_to_its_start(child.folder)
    assert rl.fit(f"resume={child.folder}").summary["weights_sha256"] == whole


@pytest.mark.slow
def test_a_subclasss_keys_change_wherever_it_keeps_them():
    """A fork at step 0 must equal the run that is built with these keys."""
    words = [f"agent.{name}={value}" for name, value in (OWN | {"halved": 3.0}).items()]
    untrained = fit(*SETUPS["ppo"], "total_steps=1", "checkpoint.keep=9", agent=Mine)
    max(Path(untrained.folder, "checkpoints").glob("step-*")).unlink()

    class Looks(rl.Callback):
        def on_end(self, run):
            assert run.agent.half == 1.5

    child = fork(untrained, "total_steps=150", *words, agent=Mine, callbacks=[Looks()])
    assert same(child, fit(*SETUPS["ppo"], *words, agent=Mine))


@pytest.mark.slow
def test_a_plain_optimiser_takes_the_new_rate_and_keeps_its_moments():
    first = fit(*PPO_, agent=PlainOptimizer)
    child = fork(first, "total_steps=300", "agent.rate=0.25")
    logged = rows(child.folder, "learn/rate")
    assert [row["learn/rate"] for row in logged] == [0.5] * 3 + [0.25] * 2
    assert [row["learn/steps"] for row in logged] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_typed_key_replaces_what_a_callback_had_made_of_it():
    first = fit(*PPO_, "agent.learning_rate=0.5", callbacks=[Sets(learning_rate=0.125)])
    gone = "total_steps=200", "callbacks.Sets=null"
    for words, rate in (((), 0.125), (("agent.learning_rate=0.5",), 0.5)):
        child = fork(first, *gone, *words)
        assert rows(child.folder, "learn/kl")[-1]["learn/learning_rate"] == rate and child.summary["exact"]


@pytest.mark.slow
def test_a_learned_value_goes_on_unless_its_key_changes():
    first = fit(*SETUPS["sac"], "agent.temperature=0.5")
    assert same(fork(first, "total_steps=200", "agent.temperature=0.5"), fork(first, "total_steps=200"))
    child = fork(first, "total_steps=200", "agent.temperature=2")
    start = Checkpoints(child.folder).load(first.summary["env_steps"])["agent"]
    assert start["log_temperature"].exp() == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", ["false", "true"])
def test_a_fork_adds_changes_and_ends_schedules(compiles):
    settings = (*SMALL["ppo"], "log.every=1", f"compile={compiles}", "agent.learning_rate=0.001")
    first = fit(*settings, *schedules(learning_rate=[0.01, 0.02], inner=[2.0, 3.0]), agent=Mine)
    with pytest.raises(ConfigError, match=r"Add schedules\.learning_rate=null"):
        fork(first, "total_steps=300", "agent.learning_rate=0.1")
    ended = "schedules.learning_rate=null", "schedules.inner=null"
    child = fork(first, "total_steps=400", *ended, *schedules(gamma=[0.5, 0.9]))
    *_, before, last = rows(child.folder, "learn/kl")
    done = before["env_steps"] / 400
    assert last["learn/learning_rate"] == pytest.approx(0.001 * (1 - done))  # The preset's is linear.
    assert last["schedule/gamma"] == pytest.approx(0.5 + 0.4 * done) and "schedule/inner" not in last
    assert Checkpoints(child.folder).load()["agent"]["scale.factor"] == 1 and child.summary["exact"]
    whole = curve(child.folder)
    back_to_its_start(child.folder)
    assert curve(rl.fit(f"resume={child.folder}").folder) == whole


class Draws(rl.Callback):
    """Notes what each of the run's streams gives in its first round."""

    def __init__(self):
        self.seen = None

    def on_round(self, run):
        if self.seen is None:
            rollout, replays = run.buffer.rollout, not run.agent.needs.on_policy
            self.seen = {
                "torch": torch.rand(()).item(),
                "numpy": np.random.random(),
                "episodes": rollout["observation"][-1].sum().item(),
                "acting": rollout["actions"][0].sum().item(),
            } | ({"buffer": run.buffer.sample()[1].tolist()} if replays else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "ppo",
        slow("sac buffer=per"),
        slow("ppo vec=gpu"),
        slow("ppo vec=gpu compile=true"),
        slow("ppo vec=subproc num_workers=1"),
    ],
)
def test_a_new_seed_starts_new_streams_and_episodes(words, parent):
    name, *more = words.split()
    first = fit(*SMALL[name], *more) if more else parent
    seen = []
    for seed in (0, 1, *[2] * bool(more)):
        child = fork(first, "total_steps=300", f"seed={seed}", callbacks=[draws := Draws()])
        assert all(draws.seen[stream] != other[stream] for other in seen for stream in other)
        seen.append(draws.seen)
    start = Checkpoints(child.folder).load(first.summary["env_steps"])["agent"]
    weights = Checkpoints(first.folder).load()["agent"]
    assert all(torch.equal(start[name], value) for name, value in weights.items() if torch.is_tensor(value))
    whole = curve(child.folder)
    back_to_its_start(child.folder)
    resumed = rl.fit(f"resume={child.folder}", callbacks=[Draws()])
    assert resumed.summary["exact"] and curve(resumed.folder) == whole


@pytest.mark.slow
def test_a_new_seed_samples_a_dataset_otherwise():
    first = fit(*SMALL["iql"], "total_steps=20")
    one, other = (fork(first, "total_steps=40", f"seed={seed}") for seed in (0, 1))
    assert other.summary["exact"] and not same(one, other)


@pytest.mark.slow
@pytest.mark.parametrize("vec", ["sync", "gpu", "envpool"])
def test_the_episodes_that_a_new_seed_cuts_off_do_not_count(vec):
    first = fit(*PPO_, f"vec={vec}", "total_steps=1000")
    child = fork(first, "total_steps=2800", "seed=1")
    later = [row for row in rows(child.folder, "train/length") if row["env_steps"] > 1100]
    assert later and {row["train/length"] for row in later} == {200}


class Enclosed(nn.Module):
    """Its constructor draws a number that no checkpoint holds."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, shift = nn.Linear(inputs, outputs), torch.randn(()).item()
        self.shifted = lambda features: features + shift

    def forward(self, features):
        return self.shifted(self.layer(features))


@pytest.mark.slow
def test_what_a_constructor_drew_outlasts_new_seeds():
    run = first = fit(*PPO_, net=Enclosed)
    for seed in (1, 2):
        run = fork(run, f"total_steps={150 + 150 * seed}", f"seed={seed}", "agent.learning_rate=1e-12")
    observation = np.ones(3, np.float32)
    assert run.policy.module.actor.shifted(0) == first.policy.module.actor.shifted(0)
    assert rl.load_policy(run.folder)(observation) == run.policy(observation) and run.summary["exact"]
    assert [origin["seed"] for origin in record(run.folder)["forked_from"]["earlier"]] == [0]


class Pays(gymnasium.Wrapper):
    def __init__(self, env, reward=1.0):
        super().__init__(env)
        self.reward = reward

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, self.reward, *rest


@pytest.mark.slow
def test_a_fork_changes_the_env_and_forgets_the_best_score():
    pays = f"+wrappers.pays._target_={__name__}.Pays", "+wrappers.pays.reward=${env.kwargs.g}"
    first = fit(*PPO_, *pays, "+env.kwargs.g=10", "+env.kwargs.max_episode_steps=7")
    child = fork(first, "total_steps=300", "env.kwargs.g=3")
    returns = [row["train/return"] for row in rows(child.folder, "train/return")]
    assert returns == [70] * 3 + [21] * (len(returns) - 3) and child.summary["exact"]
    assert (first.summary["best_eval_return"], child.summary["best_eval_return"]) == (20, 6)
    whole = curve(child.folder)
    back_to_its_start(child.folder)
    assert curve(rl.fit(f"resume={child.folder}").folder) == whole


class Writes(rl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_start(self, run):
        self.files = [os.path.join(self.folder, "note"), os.path.join(run.folder, "other")]

    def on_end(self, run):
        for file in self.files:
            Path(file).write_text(str(run.env_steps))


@pytest.mark.slow
def test_paths_in_the_runs_folder_move_to_the_forks():
    node = f"+callbacks.own._target_={__name__}.Writes", "+callbacks.own.folder=${hydra:runtime.output_dir}"
    first = fit(*SMALL["a2c"], *node)
    before, child = files(first.folder), fork(first, "total_steps=200")
    assert files(first.folder) == before and (child.folder / "note").exists() and child.summary["exact"]
    run_here("train.py", f"fork={first.folder}", "total_steps=200")
    assert [run.name.endswith("_cartpole_a2c") for run in Path("runs").iterdir()] == [True] * 2


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["copy", "first/inner"])
def test_paths_in_the_runs_folder_move_to_a_copys(folder):
    node = f"+callbacks.own._target_={__name__}.Writes", "+callbacks.own.folder=${hydra:runtime.output_dir}"
    Path("link").symlink_to(Path.cwd())
    fit(*SMALL["a2c"], *node, folder="link/first")
    before = files("first")
    rl.fit("resume=first", "total_steps=200", folder=folder)
    again = rl.fit(f"resume={folder}", "total_steps=300").summary
    assert before.items() <= files("first").items() and again["exact"]
    assert {Path(folder, name).read_text() for name in ("note", "other")} == {str(again["env_steps"])}
    saved = yaml.safe_load(Path(folder, "config.yaml").read_text())
    assert saved["callbacks"]["own"]["folder"] == str(Path(folder).resolve())


class Freezes(rl.Callback):
    def on_start(self, run):
        run.agent.policy.requires_grad_(False)
        run.log({"frozen": 1})


@pytest.mark.slow
def test_a_new_callback_starts_on_the_restored_run(parent):
    child = fork(parent, "total_steps=300", callbacks=[Freezes()])
    pairs = zip(parent.policy.module.parameters(), child.policy.module.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)
    assert [row["env_steps"] for row in rows(child.folder, "frozen")] == [parent.summary["env_steps"]]


@pytest.mark.slow
def test_a_key_that_the_checkpoint_would_undo_is_refused():
    first = fit(*PPO_, agent=Windowed)
    with pytest.raises(ConfigError, match=r"cannot change agent\.window: the checkpoint's recent\.maxlen"):
        fork(first, "total_steps=400", "agent.window=5")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("net.hidden=[8]", r"cannot change net\.hidden.*shape.*init_from"),
        (
            "agent.gamma=0.5 agent.memory=4",
            r"cannot change agent\.memory: .* in the checkpoint, and would be",
        ),
        slow("vec.num_envs=2", r"cannot change vec\.num_envs"),
        slow("num_workers=1", "cannot change num_workers"),
        slow("buffer.capacity=99", r"cannot change buffer\.capacity"),
        slow("net.activation=tanh", r"cannot change net\.activation"),
        slow("init_from=other", "cannot change init_from"),
        slow("agent=sac", "agent=sac contradicts"),
        slow("agent.normalize_observations=false", r"cannot change agent\.normalize_observations"),
        slow("agent.normalize_rewards=false", r"cannot change agent\.normalize_rewards"),
        slow("agent.learning_rate_schedule=adaptive", r"cannot change agent\.learning_rate_schedule"),
        slow("agent.log_std_init=-1", r"agent\.log_std_init: it sets only the start of .*log_std"),
        slow("env.id=MountainCarContinuous-v0", r"cannot change env\.id.*observation_space: shape"),
        slow("agent.desired_kl=0.5", "has no effect"),
        slow("agent.gama=0.5", "Did you mean.*gamma"),
        slow("agent.gamma=2", "from 0 to 1"),
        slow("total_steps=100", "would not train. Give a larger total_steps"),
        slow("total_steps=150 agent.gamma=0.5", "would not train"),
        slow("resume=other", "Give only one"),
        slow("fork=nowhere", "nowhere is not a run folder"),
    ],
)
def test_what_cannot_change_is_refused_and_leaves_no_folder(words, message, parent):
    with pytest.raises(ConfigError, match=message):
        fork(parent, "total_steps=300", *words.split(), folder="child")
    assert not Path("child").exists()


@pytest.mark.slow
def test_a_fork_never_takes_its_parents_folder(parent):
    with pytest.raises(ConfigError, match="a folder of its own"):
        fork(parent, "total_steps=300", folder=parent.folder)


@pytest.mark.slow
def test_a_finished_run_forks_into_a_finished_one(parent):
    child = fork(parent)
    assert child.summary["weights_sha256"] == parent.summary["weights_sha256"]
    assert rows(child.folder) == rows(parent.folder)


@pytest.mark.slow
def test_a_fork_that_died_before_its_first_checkpoint_or_is_repeated_forks_again():
    first = fit(*PPO_, "checkpoint.keep=2")
    child = fork(first, "total_steps=300", "seed=1", "agent.gamma=0.5")
    whole = curve(child.folder)
    rl.fit(f"resume={first.folder}", "total_steps=200")  # The parent has moved on.
    assert curve(rl.fit(f"repeat={child.folder}").folder) == whole
    shutil.rmtree(child.folder / "checkpoints")
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        rl.fit(f"resume={child.folder}")
    os.truncate(child.folder / "metrics.jsonl", 900)
    (child.folder / "summary.json").unlink()
    again = rl.fit(f"resume={child.folder}")
    assert curve(again.folder) == whole and again.summary["exact"]
    rl.fit(f"resume={first.folder}", "total_steps=300")
    with pytest.raises(ConfigError, match="that checkpoint is gone"):
        rl.fit(f"repeat={child.folder}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_of_the_first_format_forks(name):
    shutil.copytree(ROOT / "tests/data/format-1" / name, "old")
    child = rl.fit("fork=old", "total_steps=500", "logger=none", folder="child")
    assert same(child, rl.fit("resume=old", "total_steps=500", "logger=none", folder="copy"))
    other = rl.fit("fork=old", "total_steps=500", "logger=none", "seed=9", "agent.gamma=0.5")
    assert not same(child, other)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "joblib", "batched"])
def test_forks_are_swept_and_the_sweep_goes_on(launcher, parent):
    words = f"fork={os.path.relpath(parent.folder)}", "agent.learning_rate=1e-4,3e-4", "total_steps=300"
    words += (f"hydra/launcher={launcher}", "seed=0,1", "eval.episodes=1")
    sweep("sweep", *words)
    hashes = [summary(f"sweep/{job}")["weights_sha256"] for job in range(4)]
    alone = fork(parent, "total_steps=300", "agent.learning_rate=3e-4", "seed=1")
    assert len(set(hashes)) == 4 and hashes[3] == alone.summary["weights_sha256"]
    back_to_its_start("sweep/1")
    finished = files("sweep/0/checkpoints")
    sweep("sweep", *words)
    assert summary("sweep/1")["weights_sha256"] == hashes[1] and files("sweep/0/checkpoints") == finished


@pytest.mark.slow
def test_forks_of_several_parents_share_a_batch():
    parents = [fit(*SMALL["sac"], f"seed={seed}", f"total_steps={100 + 30 * seed}") for seed in (0, 1)]
    words = "total_steps=200", "agent.tau=0.1,0.2", "eval.episodes=1", "hydra/launcher=batched"
    sweep("sweep", f"fork={parents[0].folder},{parents[1].folder}", *words)
    assert json.loads(Path("sweep/batches.json").read_text())["batches"] == [["0", "1", "2", "3"]]
    alone = fork(parents[1], "total_steps=200", "agent.tau=0.1")
    assert summary("sweep/2")["weights_sha256"] == alone.summary["weights_sha256"]


@pytest.mark.slow
def test_each_rank_forks_its_own_checkpoint():
    def on_two_ranks(folder, *words):
        finished(ROOT / "train.py", *words, f"hydra.run.dir={folder}")
        return summary(folder)

    on_two_ranks("parent", *merged(*QUICK, *PPO_, "total_steps=500", "checkpoint.every=200"))
    whole = summary("parent")["weights_sha256"]
    for folder in ("parent", "parent/ranks/1"):
        cut_back(folder)
    assert on_two_ranks("child", "fork=parent")["weights_sha256"] == whole and summary("child")["exact"]
    with pytest.raises(ConfigError, match="had 2 rank"):
        rl.fit("fork=parent")


@pytest.mark.slow
def test_a_report_keeps_forks_apart_and_compares_them_after_the_fork():
    sweep("runs/parents", *PPO_, "total_steps=150", "eval.max_steps=2", "seed=0,1")
    sweep("runs/scratch", *PPO_, "total_steps=300", "eval.max_steps=2", "seed=0,1", "agent.gamma=0.5")
    sweep("runs/forks", "fork=runs/parents/0,runs/parents/1", "total_steps=300", "agent.gamma=0.5,0.9")
    found = table("runs")
    forks = [f"ppo forked_at=150 total_steps=300 agent.gamma={gamma}" for gamma in (0.5, 0.9)]
    assert {frozenset(name.split()) for name in found} == {
        frozenset(name.split())
        for name in (*forks, "ppo total_steps=150", "ppo total_steps=300 agent.gamma=0.5")
    }
    assert all(
        row["Runs"] == "2" and not row.get("Seeds left out") and "forks" not in row["Notes"]
        for row in found.values()
    )
    (row,) = (row for name, row in found.items() if "0.9" in name)
    assert float(row["Mean"]) == pytest.approx(np.mean([summary(f"runs/forks/{n}")["score"] for n in (1, 3)]))
    run_here("train.py", "-m", *shlex.split(row["Overrides"]), "hydra.sweep.dir=again")
    assert summary("again/1")["weights_sha256"] == summary("runs/forks/3")["weights_sha256"]

    sweep("seeds", "fork=runs/parents/0,runs/parents/1", "total_steps=300", "seed=0,5")
    (row,) = table("seeds").values()
    assert row["Runs"] == "4" and "forks of 2 independent runs" in row["Notes"]


@pytest.mark.slow
def test_a_report_tells_forks_apart_by_their_parents_keys():
    for gamma in (0.5, 0.6):
        fork(fit(*PPO_, f"agent.gamma={gamma}"), "total_steps=300", "agent.gamma=0.9")
    assert set(table("runs")) == {f"ppo parent.agent.gamma={gamma}@150" for gamma in (0.5, 0.6)}


@pytest.mark.slow
def test_a_search_over_forks_follows_the_parents_score(capsys):
    first = fit(*PPO_, "score.lower_is_better=true")
    search = (
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.seeds=[7]",
        "hydra.sweeper.fresh_seeds=[8]",
    )
    words = f"fork={first.folder}", "total_steps=200", "agent.learning_rate=interval(0.01,0.1)"
    sweep("search", *search, *words)
    scores = [summary(f"search/trials/{trial}/seed7")["score"] for trial in (0, 1)]
    said = capsys.readouterr().err
    assert f"Trial {np.argmin(scores)} won" in said and "To fork it again" in said


@pytest.mark.slow
def test_population_based_training_finds_a_better_rate():
    run_here("examples/population.py", "logger=none", "compile=false", "eval.episodes=10")
    runs = sorted(Path("runs").iterdir())
    winner = max(runs[-4:], key=lambda run: summary(run)["score"])
    assert len(runs) == 20 and len(record(winner)["forked_from"]["earlier"]) == 3
    assert yaml.safe_load((winner / "config.yaml").read_text())["agent"]["learning_rate"] > 1e-4
    assert len(rows(winner, "eval/return")) >= 5 and summary(winner)["exact"]
    assert summary(winner)["score"] > max(summary(run)["score"] for run in runs[:4])
    assert sum("forked_at=2000,4000,6000,8000" in name for name in table("runs")) >= 2
