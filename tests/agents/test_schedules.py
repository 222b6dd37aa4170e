"""`+schedules.KEY=[...]` sets a key as a callback would, with no retrace, or is refused at the start."""

import collections
import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rl
from rl.accel.optimizer import Optimizer
from rl.agents.dqn import DQN
from rl.agents.on_policy import Advantages
from rl.agents.ppo import PPO
from rl.compile.accelerator import Step
from rl.core.errors import ConfigError
from rl.ops.schedules import through
from tests.agents.test_changing_keys import SETUPS, Sets, fit, keys_of, same
from tests.commands import SMALL, curve, rows, run_here, slow, summary, sweep

# The numeric keys that set a shape, or only a value's start. Every other one must take a schedule.
FIXED = {"rollout_steps", "batch_size", "minibatch_size", "num_minibatches", "memory", "sequence_length"}
FIXED |= {"burn_in", "critics", "quantiles", "atoms", "embedding", "mixer", "hypernetwork"}
FIXED |= {"log_std_init", "least_return", "most_return", "noise"}
SHAPES = {"epochs", "dropped"}  # They can change, and each of their values is traced.
VALUES = {"n_step": [2, 4], "epochs": [1, 3], "dropped": [4, 2], "learning_starts": [40, 60]}
VALUES |= {"target_kl": None, "target_entropy": [-0.5, 0.3], "assess_from": [60, 90]}
SETUPS = SETUPS | {
    "td7": SMALL["td7"],
    "fixed_temperature": (*SETUPS["sac"], "agent.learn_temperature=false"),
}


def schedules(**values):
    return [f"+schedules.{name}={list(each)}".replace(" ", "") for name, each in values.items()]


def cut_back(folder):
    """Leaves a finished run as if it had been killed after its second checkpoint."""
    for path in sorted(Path(folder, "checkpoints").glob("step-*"))[2:]:
        path.unlink()
    Path(folder, "summary.json").unlink(missing_ok=True)


class Follows(rl.Callback):
    """A schedule, as a user would write it by hand."""

    def __init__(self, total, **values):
        self.total, self.values = total, values

    def on_start(self, run):
        self.on_round(run)

    def on_round(self, run):
        for name, values in self.values.items() if run.env_steps < self.total else ():
            value = through(values, run.env_steps / self.total)
            setattr(run.agent, name, math.floor(value + 0.5) if type(values[0]) is int else value)


class FindsKeys(rl.Callback):
    """Notes values for each numeric key that is not idle, not trained and not in FIXED."""

    def on_end(self, run):
        agent, self.values = run.agent, {}
        for name, value in keys_of(run).items():
            if isinstance(value, (bool, str, list)) or name.endswith("_keys") or name in FIXED:
                continue
            if name not in agent.idle_keys() and (name != "temperature" or not agent.learn_temperature):
                usual = (
                    [value + 1, value + 3] if type(value) is int and value else [0.7 * (value or 0.1), 0.0]
                )
                usual[1] = usual[1] or usual[0] / 2
                self.values[name] = VALUES.get(name, usual)
        self.values = {name: values for name, values in self.values.items() if values}


@pytest.fixture
def traces(monkeypatch, trace_only):
    """Counts each step's traces, and its going eager."""
    counts = collections.Counter()
    for method in ("_new_graph", "_go_eager"):
        original = getattr(Step, method)

        def counted(step, *arguments, method=method, original=original):
            counts[method, step._name] += 1
            return original(step, *arguments)

        monkeypatch.setattr(Step, method, counted)
    return counts


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=6), st.floats(0, 1.5))
def test_values_are_evenly_spaced_and_linear_in_between(values, done):
    value = through(values, done)
    assert value == pytest.approx(np.interp(done, np.linspace(0, 1, len(values)), values), abs=1e-6)
    assert min(values) <= value <= max(values) and through(values, 0) == values[0]


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_every_numeric_key_follows_its_schedule_and_resumes(setup):
    settings = (*SETUPS[setup], "checkpoint.every=60", "checkpoint.keep=9", "log.every=30")
    plain = fit(*settings, callbacks=[found := FindsKeys()])
    shapes = [f"agent.{name}=constant" for name in keys_of(plain) if name.endswith("_schedule")]
    scheduled = fit(*settings, *schedules(**found.values))
    by_hand = fit(*settings, *shapes, callbacks=[Follows(150, **found.values)])
    assert "learning_rate" in found.values and same(scheduled, by_hand) and not same(scheduled, plain)
    whole = curve(scheduled.folder)
    assert {f"schedule/{name}" for name in found.values} <= whole[0].keys()
    cut_back(scheduled.folder)
    resumed = rl.fit(f"resume={scheduled.folder}")
    assert resumed.summary["exact"] and same(resumed, by_hand) and curve(resumed.folder) == whole


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_no_schedule_causes_a_retrace(setup, traces):
    settings = (*SETUPS[setup], "total_steps=250", "compile=true", "log.every=1")
    fit(*settings, "compile=false", "total_steps=1", callbacks=[found := FindsKeys()])
    windows = setup in (
        "vdn",
        "qmix",
        "maddpg",
        "dqn_with_memory",
        "separate_dqn",
    )  # Their length is a shape.
    values = {
        n: each for n, each in found.values.items() if n not in SHAPES | ({"n_step"} if windows else set())
    }
    first = [f"++agent.{name}={each[0]}" for name, each in values.items()]
    fit(*settings, *first)
    without = traces.copy()
    traces.clear()
    compiled = fit(*settings, *schedules(**values))
    # A block has a trace for each branch that its update count takes, which a period decides.
    periods = {("_new_graph", name) for _, name in traces if name.endswith("._replayed")}
    assert set(traces - without) <= periods and all(traces[key] <= 4 for key in periods), (traces, without)
    eager = fit(*settings, "compile=false", *schedules(**values))
    for name in (name for name in rows(eager.folder, "train/episodes")[-1] if name.endswith("loss")):
        one, other = ([row[name] for row in rows(run.folder, name)] for run in (eager, compiled))
        assert other == pytest.approx(one, rel=2e-2, abs=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "values"),
    [("ppo", {"epochs": [1, 3]}), ("tqc", {"dropped": [4, 2]}), ("vdn", {"n_step": [4, 2]})],
)
def test_an_integer_that_sets_a_shape_stays_compiled_and_resumes(setup, values, trace_only, caplog):
    settings = (*SETUPS[setup], *schedules(**values), "total_steps=300", "checkpoint.every=140")
    with caplog.at_level(logging.WARNING):
        logging.getLogger("rl.compile").addHandler(caplog.handler)
        try:
            run = fit(*settings, "checkpoint.keep=9", "compile=true")
        finally:
            logging.getLogger("rl.compile").removeHandler(caplog.handler)
    assert "without compile" not in caplog.text
    cut_back(run.folder)
    resumed = rl.fit(f"resume={run.folder}").summary
    assert resumed["exact"] and resumed["weights_sha256"] == run.summary["weights_sha256"]


def test_gamma_and_n_step_reach_the_buffer_with_no_retrace(traces):
    class Samples(rl.Callback):
        def on_round(self, run):
            gamma, steps, batch = run.agent.gamma, run.agent.n_step, run.buffer.ring.gather(torch.arange(2))
            if run.buffer.steps_added <= 200:  # CartPole pays 1 a step, and cannot end within five.
                assert batch.discounts.flatten().tolist() == pytest.approx([gamma**steps] * 2)
                assert batch.rewards.flatten().tolist() == pytest.approx(
                    [(1 - gamma**steps) / (1 - gamma)] * 2
                )

    values = schedules(gamma=[0.5, 0.9], n_step=[5, 1, 1])
    run = fit(*SETUPS["dqn"], *values, "compile=true", "log.every=1", callbacks=[Samples()])
    assert traces["_new_graph", "DQN._replayed"] == 1 and not any("eager" in kind for kind, _ in traces)
    logged = rows(run.folder, "schedule/gamma")
    starts = np.array([0, *(row["env_steps"] for row in logged[:-1])])
    assert [row["schedule/gamma"] for row in logged] == pytest.approx(0.5 + 0.4 * starts / 150)
    assert list(dict.fromkeys(row["schedule/n_step"] for row in logged)) == [5, 4, 3, 2, 1]


def test_a_schedule_replaces_a_presets_and_reaches_the_reward_normaliser():
    settings = (*SETUPS["ppo"], "env=pendulum")
    linear = fit(
        *settings, "agent.learning_rate=0.01", "agent.learning_rate_schedule=linear", "agent.gamma=0.5"
    )
    scheduled = fit(*settings, *schedules(learning_rate=[0.01, 0], gamma=[0.5, 0.5]))
    assert keys_of(scheduled)["learning_rate_schedule"] == "linear" and same(linear, scheduled)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.register_buffer("factor", torch.tensor(float(factor)))


class Mine(PPO):
    """Keeps its own keys in the ways in which people do, and declares none."""

    def __init__(
        self, spec, net, plain=1.0, private=1.0, inner=1.0, listed=1.0, enclosed=1.0, repeats=1, width=3,
        halved=1.0, unused=1.0, rate=0.1, **keys,
    ):  # fmt: skip
        super().__init__(spec, net, **keys)
        self.plain, self._own, self.scale, self.weights = plain, private, Scale(inner), {"a": listed}
        self.times, self.repeats = lambda loss: enclosed * loss, repeats
        self.width, self.head = width, nn.Linear(width, 1)
        self.halved, self.half = halved, halved / 2
        self.costs = Advantages(spec, keys["gamma"], 0.9, normalize_rewards=True)
        self.other = nn.Parameter(torch.ones(()))
        self.other_optimizer = Optimizer([self.other], rate)

    def learn(self, buffer, progress):
        self.other_optimizer.minimize(self.other.square())
        costs = self.costs(buffer.rollout, self.policy, self.critic)[0]["returns"].mean()
        return super().learn(buffer, progress) | {"costs": costs}

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        for _ in range(self.repeats):
            loss = (
                loss + self.plain * metrics["entropy"] + self._own * self.head(torch.ones(3)).sum().square()
            )
        extra = self.scale.factor * metrics["value_loss"] + self.weights["a"] * metrics["policy_loss"]
        return self.times(loss + extra), metrics


OWN = {"plain": 0.2, "private": 0.3, "inner": 0.4, "listed": 0.6, "enclosed": 0.7, "repeats": 2}
OWN |= {"rate": 0.01, "gamma": 0.5}


@pytest.mark.slow
def test_a_subclasss_keys_follow_wherever_it_keeps_them():
    given = fit(*SETUPS["ppo"], *(f"agent.{name}={value}" for name, value in OWN.items()), agent=Mine)
    scheduled = fit(*SETUPS["ppo"], *schedules(**{n: [v, v] for n, v in OWN.items()}), agent=Mine)
    assert same(given, scheduled)


@pytest.mark.slow
def test_a_subclasss_keys_compile_and_resume(traces):
    values = schedules(**{name: [value, 2 * value] for name, value in OWN.items()})
    settings = (*SETUPS["ppo"], *values, "total_steps=400", "checkpoint.every=150", "checkpoint.keep=9")
    eager, compiled = (fit(*settings, f"compile={mode}", agent=Mine) for mode in ("false", "true"))
    assert not any("eager" in kind for kind, _ in traces)
    last = [rows(run.folder, "learn/costs")[-1] for run in (eager, compiled)]
    assert last[0]["learn/value_loss"] == pytest.approx(last[1]["learn/value_loss"], rel=1e-3)
    assert last[0]["schedule/repeats"] == 4
    cut_back(compiled.folder)
    resumed = rl.fit(f"resume={compiled.folder}", agent=Mine).summary
    assert resumed["exact"] and resumed["weights_sha256"] == compiled.summary["weights_sha256"]


class TwoCosts(PPO):
    def __init__(self, spec, net, cost_gamma=0.9, **keys):
        super().__init__(spec, net, **keys)
        self.shared, self.own = (Advantages(spec, gamma, 0.9, True) for gamma in (keys["gamma"], cost_gamma))
        self.listed = nn.ModuleList([Advantages(spec, keys["gamma"], 0.9, True)])


@pytest.mark.slow
def test_an_assigned_gamma_reaches_the_advantages_that_were_built_with_it():
    class Looks(rl.Callback):
        def on_end(self, run):
            parts = run.agent.shared, run.agent.shared.normalizer, run.agent.listed[0], run.agent.own
            assert [part._gamma for part in parts] == [0.5, 0.5, 0.5, 0.9]

    fit(*SETUPS["ppo"], "agent.gamma=0.9", agent=TwoCosts, callbacks=[Sets(at=1, gamma=0.5), Looks()])


class PlainOptimizer(PPO):
    def __init__(self, spec, net, rate=0.5, **keys):
        super().__init__(spec, net, **keys)
        self.other = nn.Parameter(torch.ones(()))
        self.adam = torch.optim.Adam([self.other], rate)

    def learn(self, buffer, progress):
        self.adam.zero_grad()
        self.other.square().backward()
        self.adam.step()
        rate, steps = torch.tensor(self.adam.param_groups[0]["lr"]), self.adam.state[self.other]["step"]
        return super().learn(buffer, progress) | {"rate": rate, "steps": steps.clone()}


@pytest.mark.slow
def test_a_schedule_still_reaches_a_plain_optimiser_after_a_resume():
    settings = "total_steps=400", "checkpoint.every=100", "checkpoint.keep=9", "log.every=1"
    run = fit(*SETUPS["ppo"], *settings, *schedules(rate=[0.5, 0.1]), agent=PlainOptimizer)
    cut_back(run.folder)
    logged = rows(rl.fit(f"resume={run.folder}").folder, "learn/rate")
    assert [row["learn/rate"] for row in logged] == pytest.approx([row["schedule/rate"] for row in logged])


class Periodic(PPO):
    def __init__(self, spec, net, every=50, weight=1, rate=0.1, **keys):
        super().__init__(spec, net, **keys)
        self.every = self.due = every
        self.weight, self.other = weight, nn.Parameter(torch.ones(()))
        self.other_optimizer = Optimizer([self.other], rate, "linear")

    def learn(self, buffer, progress):
        self.due += self.every
        self.other_optimizer.learning_rate.set(progress.before)
        self.other_optimizer.minimize(self.other.square())
        return super().learn(buffer, progress)


@pytest.mark.slow
def test_a_schedule_does_not_overwrite_state_that_only_starts_as_its_key():
    with pytest.raises(ConfigError, match=r"schedules\.every sets the agent's due"):
        fit(*SETUPS["ppo"], "total_steps=400", *schedules(every=[50, 60]), agent=Periodic)


@pytest.mark.slow
def test_a_weight_that_is_written_as_an_integer_falls_smoothly():
    values = schedules(weight=[1, 0], rate=[0.1, 0.2])
    run = fit(*SETUPS["ppo"], "total_steps=400", "log.every=1", *values, agent=Periodic)
    logged = rows(run.folder, "schedule/weight")
    wanted = [1, *(1 - row["env_steps"] / 400 for row in logged[:-1])]
    assert [row["schedule/weight"] for row in logged] == pytest.approx(wanted) and len(logged) > 2


class Windowed(PPO):
    def __init__(self, spec, net, window=3, **keys):
        super().__init__(spec, net, **keys)
        self.window, self.recent = window, collections.deque(maxlen=window)

    def learn(self, buffer, progress):
        self.recent.append(progress.after)
        return super().learn(buffer, progress)


class Discounting(DQN):
    def __init__(self, **keys):
        super().__init__(**keys)
        self.last_discount = keys["gamma"] ** keys["n_step"]


@pytest.mark.parametrize(
    ("setup", "words", "agent", "message"),
    [
        ("ppo", "+schedules.rollout_steps=[8,16]", None, "agent.rollout_steps sets a shape"),
        ("ppo", "+schedules.gamma=[0.9,1.1]", None, "agent.gamma must be a number from 0 to 1"),
        ("ppo", "+schedules.width=[3,4]", Mine, "agent.width cannot change.*head"),
        slow("ppo", "+schedules.halved=[1.0,2.0]", Mine, "agent.halved cannot change.* half "),
        slow("ppo", "+schedules.unused=[1.0,2.0]", Mine, "agent.unused cannot change, as the agent does not"),
        slow("ppo", "+schedules.window=[3,9]", Windowed, r"agent.window cannot change.*recent\.maxlen"),
        slow("ppo", "+schedules.batch_size=[1,2]", Mine, "batch_size names no key"),
        slow("ppo", "+schedules.minibatch_size=[8,16]", Mine, "agent.minibatch_size sets a shape"),
        slow("dqn", "+schedules.n_step=[3,1]", Discounting, "agent.n_step cannot change.*last_discount"),
        slow("ppo", "schedules.gama=[0.9,1]", None, "Did you mean gamma"),
        slow("ppo", "+schedules.agent.gamma=[0.9,1]", None, "Name a key of the agent alone"),
        slow("ppo", "+schedules.gamma=0.9", None, "must be a list of numbers"),
        slow("ppo", "+schedules.gamma=[]", None, "must be a list of numbers"),
        slow("ppo", "+schedules.gamma=[0.9,high]", None, "schedules.gamma must be a finite number"),
        slow("ppo", "schedules=linear", None, "schedules"),
        slow("ppo", "+schedules.epochs=[1,2.5]", None, "agent.epochs takes whole numbers"),
        slow("ppo", "+schedules.normalize_advantages=[0,1]", None, "is not a number"),
        slow("ppo", "+schedules.desired_kl=[0.1,0.2]", None, "agent.desired_kl has no effect"),
        slow("ppo", "+schedules.clip_range=[1,0] agent.clip_range_schedule=linear", None, "would both set"),
        slow("ppo", "+schedules.learning_rate=[1e-3,0] agent.learning_rate_schedule=adaptive", None, "both"),
        slow("sac", "+schedules.temperature=[1,0.1]", None, "agent.learn_temperature=true"),
        slow("dqn", "+schedules.n_step=[1,500]", None, "buffer.capacity is at least 1002"),
    ],
)
def test_a_key_that_cannot_follow_is_refused_at_the_start(setup, words, agent, message):
    with pytest.raises(ConfigError, match=message):
        fit(*SETUPS[setup], *words.split(), agent=agent, folder="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("setup", ["ppo", slow("separate_ippo")])
def test_a_scheduled_key_cannot_also_be_assigned(setup):
    with pytest.raises(ConfigError, match=r"agent\.gamma cannot be assigned, as schedules\.gamma sets it"):
        fit(*SETUPS[setup], *schedules(gamma=[0.5, 0.9]), callbacks=[Sets(gamma=0.7)])


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_schedule_reaches_the_workers_and_resumes(lag):
    settings = (
        *SETUPS["td3"],
        "num_workers=1",
        f"policy_lag={lag}",
        "checkpoint.every=70",
        "checkpoint.keep=9",
    )
    scheduled = fit(*settings, *schedules(exploration_noise=[0.9, 0.3]))
    by_hand = fit(*settings, callbacks=[Follows(150, exploration_noise=[0.9, 0.3])])
    assert same(scheduled, by_hand)
    cut_back(scheduled.folder)
    assert same(rl.fit(f"resume={scheduled.folder}"), by_hand)


@pytest.mark.slow
def test_schedules_are_swept_reported_and_repeated_and_fixed_on_a_resume():
    values = "+schedules.gamma=[0.5,0.9],[0.9,0.5]"
    sweep("sweep", *SMALL["ppo"], "total_steps=150", "eval.max_steps=2", values, "seed=0,1")
    run_here("rl.report", "sweep")
    table = Path("sweep/report/table.csv").read_text()
    assert len(table.splitlines()) == 3 and "ppo schedules.gamma=[0.9,0.5]" in table
    assert rl.fit("repeat=sweep/0").summary["weights_sha256"] == summary("sweep/0")["weights_sha256"]
    for word in ("schedules.gamma=[0.5,0.8]", "+schedules.gae_lambda=[0.5,0.8]"):
        with pytest.raises(ConfigError, match="contradicts"):
            rl.fit("resume=sweep/0", "total_steps=300", word)
