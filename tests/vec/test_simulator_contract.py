"""What a `TorchSimulator` and a `TorchEnv` may give, and what a run promises them."""

import copy
import json
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rl
from rl.agents.critic import Critic
from rl.agents.ppo import PPO
from rl.agents.sac import SAC
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Needs, Progress
from rl.core.errors import ConfigError, TrainingError, warn_once
from rl.core.rows import stacked, step_infos
from rl.core.spec import EnvSpec
from rl.nets.mlp import MLP
from rl.state import torch_flags
from rl.system import signals
from rl.training.collector import Collector
from rl.training.metrics import MetricTracker
from rl.vec.device import make_device_envs
from rl.vec.device.building import Seeded
from tests.batched_probes import Clock, ClockRules, OnlyOne, batched
from tests.commands import (
    CONTINUOUS,
    MEMORY,
    QUICK,
    SMALL,
    Started,
    curve,
    has_logged,
    refusal,
    resume,
    rows,
    run_here,
    slow,
    summary,
    sweep,
    train,
    until,
)

CPU, NAN = torch.device("cpu"), float("nan")
NET = partial(MLP, hidden=[8])
HERE = "eval.process=false", "eval.episodes=4", "eval.num_envs=4"


def collecting(env, steps, *keys, compiles=False, stagger=False, **arguments):
    envs = make_device_envs(env, CPU, 4, stagger)
    agent = PPO(envs.spec, NET, rollout_steps=steps, minibatch_size=4 * steps, **arguments)
    collector = Collector(envs, CPU, 0)
    collector.start(agent.policy, steps, Accelerator(compiles), None, keys, keys)
    return collector, agent


def assert_values(tensor, wanted):
    torch.testing.assert_close(tensor.flatten().float(), torch.tensor(wanted).float(), equal_nan=True)


def test_a_cost_critic_gets_each_steps_cost_and_leaves_the_normalisers_alone():
    collector, agent = collecting(Clock, 3, "cost", gamma=0.5, gae_lambda=0.0)
    collected, critic = collector.collect().rows, Critic(collector.spec, NET, agent.policy.encoder)
    costs = step_infos(collected, "cost")
    assert costs[..., 0].T.tolist() == [[0, 1, 2, 1], [0, 11, 12, 13], [0, 21, 22, 23], [0, 31, 32, 33]]
    agent.samples(collected)
    before = copy.deepcopy(agent.state_dict())
    critic.net.weights[-1].data.zero_(), critic.net.biases[-1].data.fill_(100)
    advantages, returns = agent.advantages.of(costs, collected, agent.policy, critic)
    assert returns.view(3, 4).T[:2].tolist() == [[1 + 50, 2, 1 + 50], [11 + 50, 12 + 50, 13 + 50]]
    assert torch.equal(advantages, returns - 100)
    torch.testing.assert_close(agent.state_dict(), before)
    scaled = Critic(collector.spec, NET, agent.policy.encoder, normalize=True)
    scaled.net.weights[-1].data.zero_()
    wanted = costs[1:].flatten()  # All values are 0.
    advantages, returns = agent.advantages.of(costs, collected, agent.policy, scaled)
    torch.testing.assert_close(advantages, wanted / wanted.std(correction=0))
    torch.testing.assert_close(returns, (wanted - wanted.mean()) / wanted.std(correction=0))
    restarting = collecting(ClockRules, 5, "cost")[0].collect().rows
    assert step_infos(restarting, "cost")[:, 0, 0].tolist() == [0, 11, 12, 13, 0, 11]


def test_ppo_bootstraps_a_time_out_from_its_last_observation():
    keys = {"gamma": 0.5, "gae_lambda": 0.0, "normalize_rewards": False, "normalize_observations": False}
    collector, agent = collecting(Clock, 3, **keys)
    batch, _ = agent.advantages(collector.collect().rows, agent.policy, agent.critic)
    one, two, three = agent.critic.net(torch.tensor([[1.0, 10], [2, 20], [3, 30]])).flatten().tolist()
    returns = batch["returns"].view(3, 4)
    assert batch["valid"].all()
    assert_values(returns[:, 0], [1 + one / 2, 2, 1 + one / 2])
    assert_values(returns[:, 1], [1 + one / 2, 2 + two / 2, 3 + three / 2])


def test_replay_ends_its_windows_at_last_observations_that_begin_to_come_late():
    collector, _ = collecting(Clock, 1)
    buffer = UniformBuffer(
        collector.spec, Needs(False, 1, 1.0, batch_size=500, n_step=2, gamma=0.5), CPU, 0, capacity=500
    )
    for _ in range(6):
        buffer.add(collector.collect().rows, Progress(4, 0, 1))
    (batch, _), name = buffer.sample(), "observation['critic']"
    columns = batch.observations[name], batch.rewards, batch.discounts, batch.next_observations[name]
    found = {tuple(row) for row in torch.stack([column.flatten() for column in columns], 1).tolist()}
    assert {row for row in found if row[2]} == {(0, 2, 0.25, 20), (10, 3.5, 0.25, 30), (20, 3, 0.5, 30)}
    assert {row[:2] for row in found if not row[2]} == {(0, 2), (10, 2)}


def test_a_simulators_info_belongs_to_the_episode_that_it_ends():
    found = collecting(Clock, 4, "cost", "absent")[0].collect().rows
    assert_values(found["info.cost"][:, 1], [NAN, 11, 12, NAN, 11])
    assert_values(found["final.info.cost"][1:, 1], [11, 12, 13, 11])
    assert_values(found["final.info.cost"][1:, 0], [1, 2, 1, 2])
    assert found["info.absent"].isnan().all()


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_a_torch_envs_infos_reach_rows_and_metrics(compiles):
    collector, tracker = collecting(ClockRules, 5, "cost", compiles=compiles)[0], MetricTracker((), ["cost"])
    tracker.accelerate(Accelerator(compiles))
    rounds = [collector.collect() for _ in range(3)]
    assert_values(rounds[0].rows["info.cost"][:, 0], [NAN, 11, 12, 13, NAN, 11])
    list(map(tracker.add_round, rounds))
    row = tracker.row()
    assert [row[f"train/{name}"] for name in ("cost", "success_rate", "success_once_rate")] == [13, 0, 1]
    assert not any(step["eager"] for step in collector._wrap.histories.values())


def test_a_first_episode_that_stagger_cuts_has_no_outcome():
    collector = collecting(ClockRules, 12, "cost", stagger=True)[0]
    tracker = MetricTracker((), ["cost"], staggered=True)
    collected = collector.collect()
    tracker.add_round(collected)
    assert collected.rows["truncated"][1:3].any()
    assert tracker.row()["train/cost"] == 13


# In 6 steps, sub-env 0 ends 3 episodes and each of the others 2.
TRAINING = {"cost": (3 * 2 + 2 * (13 + 23 + 33)) / 9, "success_rate": 2 / 9, "success_once_rate": 4 / 9}
LOGGED = {"clock/latest": (1 + 2 + 3 + 2 + 2 + 3) / 6, "ends": (1 + 3 + 1 + 4) / 4}
EVALUATION = {
    "cost": (2 + 13 + 23 + 33) / 4,
    "success_rate": 1 / 4,
    "success_once_rate": 2 / 4,
    "return": 21 / 4,
}
SHORT = (*SMALL["ppo"], "agent.rollout_steps=1", "agent.minibatch_size=4", "log.every=24", "log.info=[cost]")


def assert_logged(row, prefix, wanted):
    assert {name: row[f"{prefix}/{name}"] for name in wanted} == pytest.approx(wanted)


def test_a_run_logs_outcomes_and_numbers_and_resumes_within_a_row():
    class Stop(rl.Callback):
        def on_round(self, run):
            if run.env_steps == 4 and not Path("stopped").exists():
                Path("stopped").touch()
                raise ZeroDivisionError

    overrides = *QUICK[::3], *SHORT, *HERE, "vec=gpu", "total_steps=24"
    overrides = [o for o in overrides if o not in ("agent.rollout_steps=16", "agent.minibatch_size=16")]
    with pytest.raises(ZeroDivisionError):
        rl.fit(*overrides, env=Clock, callbacks=[Stop()], folder="run")
    assert rl.fit("resume=run", env=Clock, callbacks=[Stop()]).summary["exact"]
    training, evaluation = rows("run")
    assert_logged(training, "train", TRAINING | LOGGED)
    assert_logged(evaluation, "eval", EVALUATION)
    assert "train/unknown" not in training


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_agents_infos_and_time_outs_resume_exactly(name, monkeypatch):
    monkeypatch.setattr({"ppo": PPO, "sac": SAC}[name], "info_keys", ("cost",))
    overrides = *SMALL[name], *batched("Clock"), "eval.episodes=0", "checkpoint.every=64"
    whole = train("whole", *overrides, "total_steps=192")
    shutil.copytree("whole", "parts")
    Path("parts/summary.json").unlink()
    max(Path("parts/checkpoints").glob("step-*")).unlink()
    parts = resume("parts")
    assert (parts["weights_sha256"], parts["exact"]) == (whole["weights_sha256"], True)
    assert curve("parts") == curve("whole")


@pytest.mark.slow
def test_an_envs_own_keys_are_logged_unasked(monkeypatch):
    monkeypatch.setattr(Clock, "log_info", ["cost"])
    train("run", *SHORT, *batched("Clock"), *HERE, "log.info=[]", "total_steps=24")
    assert_logged(rows("run")[0], "train", TRAINING)
    assert_logged(rows("run")[1], "eval", EVALUATION)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "vec"),
    [
        ("batched: {_target_: %s.ClockRules, agents: [a, b]}", "gpu"),
        ("_target_: %s.clock_team", "sync"),
    ],
)
def test_a_teams_infos_are_the_same_batched_and_unbatched(node, vec):
    Path("env").mkdir()
    Path("env/team.yaml").write_text(node % Clock.__module__)
    keys = "agent=ippo", "agent.rollout_steps=16", "agent.minibatch_size=16", "vec.num_envs=2"
    train("run", "--config-dir=.", "env=team", f"vec={vec}", *keys, "log.info=[cost]", "total_steps=40")
    for row, prefix in zip(rows("run"), ("train", "eval"), strict=True):
        assert_logged(row, prefix, {"cost": 13, "success_rate": 0, "success_once_rate": 0.5})


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        SMALL["ppo"],
        (*SMALL["ppo"], "agent.memory=4", "agent.sequence_length=4"),
        (*SMALL["sac"], "agent.n_step=3"),
        (*SMALL["dqn"], *MEMORY, "+env.discrete=true"),
        (*SMALL["pqn"], "+env.discrete=true"),
    ],
)
def test_compiled_runs_follow_eager_ones_when_last_observations_begin_after_the_first_updates(agent):
    class Late(Clock):
        def step(self, actions):
            self.kind.fill_(1)
            observations, rewards, *rest = super().step(actions)
            return observations, rewards / 40, *rest

    overrides = (
        "logger=none",
        "eval.episodes=0",
        "vec=gpu",
        "total_steps=400",
        "log.every=100",
        "env.limit=40",
    )
    words = [word.removeprefix("+") for word in agent if word != "env=cartpole"]
    for mode in ("false", "true"):
        rl.fit(*words, *overrides, f"compile={mode}", env=Late, folder=mode)
    assert curve("true") == [pytest.approx(row, rel=1e-2, abs=1e-3) for row in curve("false")]


def changed(change):
    class Changed(Clock):
        def step(self, actions):
            *results, extras = super().step(actions)
            return *results, change(extras)

    return Changed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda extras: [extras], "optionally a dict"),
        (lambda _: {"final_obs": dict.fromkeys(("actor", "critic"), torch.ones(1, 1))}, "for every sub-env"),
        (lambda _: {"final_obs": {"actor": torch.ones(4, 1)}}, "Nest it like the observations"),
        (
            lambda _: {"final_obs": dict.fromkeys(("actor", "critic"), torch.full((4, 1), NAN))},
            "finite final",
        ),
        (lambda _: {"cost": torch.ones(4, 2)}, r"info\['cost'\] must be a tensor of shape \[4\]"),
        (lambda _: {"log": {"task": "walk"}}, "logs a str as 'task'"),
        (lambda _: {"log": {"return": 1}}, "train/return is another metric"),
        (lambda extras: extras | {"log": {"success_rate": 1}}, "train/success_rate is another metric"),
    ],
)
def test_a_bad_fifth_value_is_refused(change, cause):
    with pytest.raises((ConfigError, TrainingError), match=cause):
        MetricTracker().add_round(collecting(changed(change), 3, "cost")[0].collect())


def test_a_simulator_without_a_flag_may_log_its_own_success_rate():
    tracker = MetricTracker()
    tracker.add_round(collecting(changed(lambda _: {"log": {"success_rate": 0.25}}), 3)[0].collect())
    assert tracker.row()["train/success_rate"] == 0.25
    assert not tracker.flags_success


def test_an_envs_roles_reach_the_stored_spec(monkeypatch):
    monkeypatch.setattr(Clock, "actor_keys", ["actor"])
    spec = EnvSpec.from_json(make_device_envs(Clock, CPU, 1).spec.to_json())
    assert (spec.actor_keys, spec.critic_keys) == (("actor",), None)
    monkeypatch.setattr(Clock, "critic_keys", ["state"])
    with pytest.raises(ConfigError, match=r"Clock\.critic_keys must list .* has actor, critic"):
        make_device_envs(Clock, CPU, 1)


@pytest.mark.slow
@pytest.mark.parametrize("agent", CONTINUOUS)
def test_unbounded_actions_are_refused_where_they_would_be_squashed(agent, monkeypatch):
    monkeypatch.setattr(Clock, "action_space", spaces.Box(-np.inf, np.inf, (1,)))
    message = refusal(train, "run", f"agent={agent}", *batched("Clock"), "vec.num_envs=2")
    assert "finite bounds" in message and "Give it bounds" in message


def test_rows_keep_their_actions_although_the_simulator_zeroes_them():
    assert collecting(Clock, 3)[0].collect().rows["actions"][:-1].all()


def test_a_time_out_without_its_last_observation_is_masked_and_named(caplog):
    warn_once.cache_clear()
    keys = {"gamma": 0.5, "gae_lambda": 1.0, "normalize_rewards": False, "normalize_observations": False}
    collector, agent = collecting(changed(lambda _: {}), 3, **keys)
    batch, _ = agent.advantages(collector.collect().rows, agent.policy, agent.critic)
    two = agent.critic.net(torch.tensor([[2.0, 20]])).item()
    assert_values(batch["valid"].view(3, 4)[:, 1], [1, 1, 0])
    assert_values(batch["returns"].view(3, 4)[:2, 1], [1 + 2 / 2 + two / 4, 2 + two / 2])
    assert "Changed gave no last observation at a time-out" in caplog.text


def test_no_step_reads_a_value():
    """Tensors on the meta device have no values, so any read raises."""
    envs = make_device_envs(Clock, torch.device("meta"), 4)
    envs.outcome_keys = ["cost"]
    envs.show_infos({"cost": ()})
    steps = [envs.reset([0]), *(envs.step(torch.zeros(4, 1, 1, device="meta")) for _ in range(2))]
    assert all(field.is_meta for field in stacked(steps).values())
    assert envs.reports().outcomes["cost"].shape == (2, 4, 1)


def test_rewards_of_the_wrong_shape_are_refused():
    class Column(Clock):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards[:, None], *rest

    with pytest.raises(ConfigError, match=r"rewards must have shape \(4,\), not \(4, 1\)"):
        collecting(Column, 1)[0].collect()


def mistaken(**members):
    return type("Mine", (Clock,), members)


def resetting(change):
    return mistaken(reset=lambda self, seed: change(Clock.reset(self, seed)))


def stepping(change):
    return mistaken(step=lambda self, actions: change(*Clock.step(self, actions)))


class LostEntry(ClockRules):
    observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)), critic=spaces.Box(0, 9, (1,)))

    def observe(self, state):
        return {"policy": torch.zeros(4, 1)}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (resetting(lambda seen: (seen, {})), "Mine.reset must return only the observations"),
        (resetting(lambda seen: seen | {"debug": 0}), "Mine's observation must be a dict with keys .*debug"),
        (resetting(lambda seen: seen | {"critic": np.zeros((4, 1))}), r"\['critic'\] must be a tensor"),
        (LostEntry, r"LostEntry's observation must be a dict .* not keys \['policy'\]"),
        (stepping(lambda *_: None), "Mine.step must return observations, rewards"),
        (
            stepping(lambda seen, paid, fell, late, more: (seen, paid, fell | late, more)),
            "dones & ~time_outs",
        ),
        (stepping(lambda seen, paid, *rest: (seen, paid.numpy(), *rest)), "rewards must be a tensor"),
        (stepping(lambda seen, paid, fell, *_: (seen, paid, fell, False)), "truncated must be a tensor"),
        (mistaken(action_space=None), "Mine needs an action_space"),
        (mistaken(__init__=lambda self, num_envs: None), "constructor must take num_envs and device"),
        (mistaken(reset=lambda self, *, seed=None: None), r"Write reset\(self, seed\)"),
        (
            mistaken(observation_space=batch_space(Clock.observation_space, 4)),
            "The spaces must be one sub-env's",
        ),
    ],
)
def test_the_habits_of_other_interfaces_are_refused_with_their_fix(env, cause):
    with pytest.raises(ConfigError, match=cause):
        envs = make_device_envs(env, CPU, 4)
        envs.reset([0])
        envs.step(torch.zeros(4, 1, 1))


def test_ppos_defaults_on_a_thousand_envs_are_refused_with_the_preset_that_suits_them():
    with pytest.raises(ConfigError, match=r"\(512 x 1,024\).* tuned=legged/ppo"):
        rl.fit("vec=gpu", "logger=none", env=Clock)


@pytest.mark.parametrize(
    ("key", "value", "ours"), [("num_envs", 7, "vec.num_envs"), ("device", "cuda", "device")]
)
def test_a_size_or_device_in_the_simulators_file_is_not_ignored(key, value, ours):
    command = *batched("Clock", **{key: value}), "vec.num_envs=4"
    assert f"env.{key} is given by {ours}." in refusal(train, "run", *command)


def meddle(newer_api):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, True
    if newer_api:
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    else:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
        torch.set_float32_matmul_precision("medium")
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch.set_default_dtype(torch.float64), torch.set_default_device("meta")
    torch.set_num_threads(3), torch.set_grad_enabled(False)


def process_state():
    flags = (
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.allow_tf32,
    )
    modes = torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
    made = torch.ones(1).dtype, torch.ones(1).device, torch.get_num_threads(), torch.is_grad_enabled()
    streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return flags, modes, made, streams, torch_flags._read()


@pytest.mark.parametrize(
    ("when", "newer_api"), [slow("__init__", False), slow("step", True), slow("close", False)]
)
def test_a_simulators_seeds_and_flags_stay_its_own(when, newer_api):
    seen = []

    def meddling(self, *arguments, **keys):
        result = getattr(Clock, when)(self, *arguments, **keys)
        meddle(newer_api)
        return result

    def look(self):
        seen.append((torch.get_default_dtype(), torch.backends.cudnn.benchmark, torch.get_num_threads()))

    before = process_state()
    envs = make_device_envs(type("Meddler", (Clock,), {when: meddling, "look": look}), CPU, 4)
    for act in (partial(envs.reset, [0]), partial(envs.step, torch.zeros(4, 1, 1)), envs.close):
        act()
        assert process_state() == before
    envs.call("look")
    assert seen == [(torch.float64, True, 3)]


def test_a_constructor_that_draws_runs_once_and_follows_the_seed(monkeypatch):
    def bias(seed):
        monkeypatch.setattr(OnlyOne, "is_built", False)
        envs = make_device_envs(Seeded(OnlyOne, seed), CPU, 4)
        envs.reset([seed])
        return envs._env.bias

    assert bias(1) == bias(1) != bias(2)
    with pytest.raises(ConfigError, match=r"a second time in this process: .*already exists.* train.py -m"):
        make_device_envs(OnlyOne, CPU, 4)


def builds():
    """The sizes of the simulators that were built, once it is checked that no process built two."""
    processes, sizes = zip(*map(str.split, Path("builds.txt").read_text().splitlines()), strict=True)
    Path("builds.txt").unlink()
    assert len(set(processes)) == len(processes)
    return sorted(map(int, sizes))


def command(*arguments):
    with Started(*arguments) as started:
        assert started.wait() == 0, started.output
        started.leaves_nothing()
        return started.output


@pytest.mark.slow
def test_one_simulator_for_each_process_through_a_runs_whole_life(monkeypatch, capsys):
    def anew():
        monkeypatch.setattr(OnlyOne, "is_built", False)

    overrides = *SMALL["ppo"], *batched("OnlyOne"), "vec.num_envs=8", "eval.num_envs=4", "eval.every=128"
    overrides += "agent.learning_rate_schedule=constant", "log.info=[cost]"
    anew()
    off = train("off", *overrides, "eval.episodes=0", "total_steps=384")
    assert builds() == [8]
    anew()
    train("on", *overrides, "eval.episodes=4", "total_steps=256", "+eval.envs.long.limit=5")
    assert builds() == [1, 4, 4, 8]
    anew()
    on = resume("on", "total_steps=384")
    builds()
    assert (on["weights_sha256"], on["exact"]) == (off["weights_sha256"], True)
    assert [row["env_steps"] for row in rows("on", "eval/return")] == [128, 256, 384]
    assert on["eval/long/return"] == pytest.approx((3 + 3 * 15) / 4, abs=0.01)
    assert (on["eval/cost"], on["eval/long/cost"]) == (EVALUATION["cost"], (2 + 15 + 25 + 35) / 4)

    anew()
    capsys.readouterr()
    run_here("rl.evaluate", "off", "env.limit=5", "--episodes=4", "--json")
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(12, abs=0.01)
    assert builds() == [1, 4]
    run_here("rl.export", "on")
    assert not Path("builds.txt").exists()


SCRIPT = """
import threading, torch, rl
from tests.batched_probes import Clock
ENGINES = []

class Mine(Clock):
    def __init__(self, num_envs, device):
        assert not ENGINES
        ENGINES.append(threading.Lock())
        super().__init__(num_envs, device)

result = rl.fit("vec=gpu", "vec.num_envs=4", "total_steps=64", "logger=none", "compile=false",
                "agent.rollout_steps=16", "agent.minibatch_size=16", env=Mine, folder="run")
"""


@pytest.mark.slow
def test_a_scripts_simulator_reaches_the_evaluator_as_it_was_before_it_was_built():
    Path("script.py").write_text(SCRIPT)
    command("script.py")
    assert summary("run")["eval_return"] == EVALUATION["return"]


@pytest.mark.slow
def test_a_slow_start_is_no_hang(monkeypatch):
    monkeypatch.setattr(OnlyOne, "is_built", False)
    monkeypatch.setattr(signals, "STARTING_SECONDS", 1.0)
    found = train("run", *SMALL["ppo"], *batched("OnlyOne", pause=4), "total_steps=64", "worker_timeout=2")
    assert found["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")])
def test_each_job_of_a_sweep_builds_its_simulator_in_another_process(launcher, monkeypatch):
    overrides = *SMALL["ppo"], *batched("OnlyOne"), "total_steps=64", "eval.episodes=0"
    monkeypatch.setattr(OnlyOne, "is_built", False)
    sweep("sweep", *overrides, *launcher, "seed=0,1")
    assert builds() == [4, 4]
    monkeypatch.setattr(OnlyOne, "is_built", False)
    alone = train("alone", *overrides, "seed=1")["weights_sha256"]
    assert summary("sweep/0")["weights_sha256"] != summary("sweep/1")["weights_sha256"] == alone


@pytest.mark.slow
def test_a_signal_stops_a_job_in_its_own_process_after_a_checkpoint():
    overrides = *SMALL["ppo"], *batched("OnlyOne"), "total_steps=64,10000000,128", "log.every=64"
    with Started.sweep("sweep", *overrides) as started:
        until(has_logged("sweep/1"), 300)
        started.process.send_signal(signal.SIGTERM)
        assert started.wait() == 128 + signal.SIGTERM, started.output
        started.leaves_nothing()
    assert summary("sweep/0")["eval_return"] == pytest.approx((3 + 6) / 2, abs=0.01)
    assert summary("sweep/1")["status"] == "interrupted"
    assert not Path("sweep/2/summary.json").exists()
