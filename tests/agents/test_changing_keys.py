"""`run.agent.KEY = value` acts as the key would on the command line, or raises."""

import itertools
from pathlib import Path

import pytest
import torch
import yaml

import rl
from rl.agents.dqn import DQN
from rl.agents.ppo import PPO
from rl.core.errors import ConfigError
from rl.runs.checkpoints import Checkpoints
from tests.commands import QUICK, SMALL, merged, rows, slow, team_probe

SEPARATE = ("agent.share_parameters=false",)
SETUPS = {name: (*own, *["agent.n_step=2"] * ("buffer.capacity=200" in own)) for name, own in SMALL.items()}
SETUPS |= {
    "discrete_sac": (*SETUPS["sac"], "env=cartpole"),
    "separate_ippo": (*SETUPS["ippo"], *SEPARATE),
    "separate_dqn": (*SETUPS["dqn"], *team_probe("Shifts"), *SEPARATE),
    "dqn_with_memory": (*SETUPS["dqn"], "agent.memory=4", "agent.sequence_length=3"),
    "her": (*SETUPS["dqn"], "env=bit_flipping", "buffer=her"),
    "td7": (*SETUPS["td7"], "agent.assessed_episodes=0", "agent.assess_from=750000"),
}
# Each differs from every agent's usual value.
OTHER = {
    **dict.fromkeys(("gamma", "gae_lambda", "q_lambda", "td_lambda", "tau", "final_epsilon"), 0.6),
    **dict.fromkeys(("value_coef", "entropy_coef", "temperature", "target_entropy", "reward_scale"), 0.35),
    **dict.fromkeys(("target_noise", "exploration_noise", "output_penalty", "exploration_fraction"), 0.9),
    **dict.fromkeys(("learning_rate", "max_grad_norm", "clip_range", "target_noise_clip"), 1e-4),
    **dict.fromkeys(("learning_rate_schedule", "clip_range_schedule"), "cosine"),
    **dict.fromkeys(("policy_delay", "target_period", "dropped", "noise_repeat"), 4),
    **dict.fromkeys(("alpha", "beta", "expectile", "max_weight"), 0.45),
    "epochs": 3,
    "target_kl": 1e-9,
    "value_clip_range": 1e-4,
    "advantage_statistics": "rollout",
    "replay_ratio": 0.2,
    "n_step": 4,
    "learning_starts": 70,
    "dropout": 0.3,
}
FLAGS = ("normalize_advantages", "double", "learn_temperature")
_folders = itertools.count()


class Sets(rl.Callback):
    def __init__(self, at=0, **values):
        self.at, self.values = at, values

    def on_start(self, run):
        self.on_round(run)

    def on_round(self, run):
        if run.env_steps >= self.at:
            for name, value in self.values.items():
                setattr(run.agent, name, value)
            self.values = {}


def fit(*overrides, **objects):
    settings = merged(*QUICK, "eval.episodes=1", "eval.max_steps=2", "total_steps=150", *overrides)
    return rl.fit(*settings, folder=objects.pop("folder", f"run{next(_folders)}"), **objects)


def same(one, other):
    """Of two runs' networks and statistics."""
    one, other = (Checkpoints(run.folder).load()["agent"] for run in (one, other))
    return all(torch.equal(value, other[name]) for name, value in one.items() if torch.is_tensor(value))


def keys_of(run):
    keys = yaml.safe_load(Path(run.folder, "config.yaml").read_text())["agent"]
    return {name: value for name, value in keys.items() if name != "_target_"}


class TriesEachKey(rl.Callback):
    """Those that cannot change must raise. It notes the others, and changes none."""

    def __init__(self):
        self.accepted = {}

    def on_end(self, run):
        # Without a learned temperature, its target is idle.
        for name, value in sorted(keys_of(run).items(), key=lambda item: item[0] == "learn_temperature"):
            other = OTHER.get(name, not value if isinstance(value, bool) else 7)
            try:
                setattr(run.agent, name, other)
                self.accepted[name] = other
            except ConfigError as error:
                assert f"agent.{name} " in str(error)


@pytest.mark.parametrize(
    "setup", [name if name in ("ppo", "separate_dqn") else slow(name) for name in SETUPS]
)
def test_each_key_acts_as_on_the_command_line_or_raises(setup):
    plain = fit(*SETUPS[setup], callbacks=[trial := TriesEachKey()])
    usual = {"gamma", "learning_rate", "max_grad_norm"} & keys_of(plain).keys()
    assert usual <= trial.accepted.keys() <= {*OTHER, *FLAGS}
    # A changed dropout rate draws other masks than one from the start.
    values = {n: value for n, value in trial.accepted.items() if n not in ("learn_temperature", "dropout")}
    changed = fit(*SETUPS[setup], callbacks=[Sets(**values)])
    assert same(changed, fit(*SETUPS[setup], *(f"agent.{name}={value}" for name, value in values.items())))
    assert not same(changed, plain)


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["ppo", "a2c", "pqn", "dqn", "td3", "sac", "tqc", "td7", "vdn", "maddpg"])
def test_each_key_that_is_accepted_changes_the_run(setup):
    settings = (*SETUPS[setup], *["agent.target_period=3"] * (setup in ("dqn", "vdn")))
    # At a low rate, DQN's two networks may never differ in their best action, and `double` changes nothing.
    settings += (f"agent.learning_rate={0.1 if setup in ('dqn', 'vdn') else 3e-3}",)
    plain = fit(*settings, callbacks=[trial := TriesEachKey()])
    for name, value in trial.accepted.items():
        beside = {"clip_range": 1e-4} if name == "clip_range_schedule" else {}
        if setup == "vdn" and name == "double":  # Its env's actions are all alike, so the target must lag.
            beside = {"target_period": 1000, "tau": 1e-9, "learning_rate": 1.0}
        before = fit(*settings, callbacks=[Sets(**beside)]) if beside else plain
        assert not same(fit(*settings, callbacks=[Sets(**beside, **{name: value})]), before), name


@pytest.mark.parametrize("buffer", ["uniform", slow("per")])
def test_gamma_reaches_the_returns_of_stored_steps(buffer):
    class Samples(rl.Callback):
        def on_end(self, run):
            run.agent.gamma = 0.5
            batch = run.buffer.sample()[0]
            whole = batch.discounts == 0.125
            assert whole.any() and (batch.rewards[whole] == 1.75).all() and batch.discounts.max() <= 0.5

    fit(*SETUPS["dqn"], "agent.n_step=3", f"buffer={buffer}", callbacks=[Samples()])


def test_a_new_replay_ratio_counts_from_then_on():
    class Doubles(rl.Callback):
        def on_round(self, run):
            if run.env_steps >= 100 and run.agent.replay_ratio == 0.125:
                self.at, run.agent.replay_ratio = run.env_steps, 0.5

        def on_end(self, run):
            assert run.agent.replay.updates == int((self.at - 50) * 0.125 + (run.env_steps - self.at) * 0.5)

    fit(*SETUPS["dqn"], callbacks=[Doubles()])


VALUES = {"gamma": 0.5, "learning_rate": 0.01, "max_grad_norm": 0.01}
REPLAY = VALUES | {"replay_ratio": 0.3, "tau": 0.5}


@pytest.mark.parametrize(
    ("setup", "values", "more"),
    [
        ("sac", REPLAY | {"temperature": 0.1}, ()),
        slow(
            "ppo", VALUES | {"clip_range": 0.01, "gae_lambda": 0.1}, ("agent.clip_range_schedule=constant",)
        ),
        slow("separate_ippo", VALUES, ()),
        slow("separate_dqn", REPLAY | {"double": True}, ("agent.exploration_fraction=0",)),
        slow("td3", REPLAY | {"exploration_noise": 0.7}, ("num_workers=1",)),
    ],
)
def test_a_resume_keeps_what_was_set(setup, values, more):
    # Nothing may depend on total_steps, which the resume raises.
    settings = (*SETUPS[setup], *more, "agent.learning_rate_schedule=constant")
    whole = fit(*settings, "total_steps=300", callbacks=[Sets(60, **values)])
    fit(*settings, folder="cut", callbacks=[Sets(60, **values)])
    resumed = rl.fit("resume=cut", "total_steps=300", callbacks=[Sets(60, **values)])
    assert resumed.summary["exact"] and same(whole, resumed)


@pytest.mark.slow
def test_exploration_noise_reaches_the_workers():
    settings = (*SETUPS["td3"], "num_workers=1")
    changed = fit(*settings, callbacks=[Sets(at=1, exploration_noise=0.7)])  # Play is random until then.
    assert same(changed, fit(*settings, "agent.exploration_noise=0.7"))


class Anneals(rl.Callback):
    def __init__(self, names):
        self.names = names

    def on_round(self, run):
        for name in self.names:
            setattr(run.agent, name, 0.9 * getattr(run.agent, name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "names"),
    [
        ("ppo", ("gamma", "gae_lambda", "learning_rate", "max_grad_norm", "value_coef")),
        ("td3", ("gamma", "tau", "learning_rate", "exploration_noise", "target_noise")),
        ("dqn_with_memory", ("gamma", "max_grad_norm")),
    ],
)
def test_compiled_steps_follow_keys_that_change_every_round(setup, names, trace_only):
    settings = (*SETUPS[setup], "total_steps=600", "log.every=1")
    runs = [fit(*settings, f"compile={mode}", callbacks=[Anneals(names)]) for mode in ("false", "true")]
    loss = "learn/value_loss" if setup == "ppo" else "learn/critic_loss"
    eager, compiled = ([row[loss] for row in rows(run.folder, loss)] for run in runs)
    assert compiled == pytest.approx(eager, rel=1e-3)


def test_a_subclass_sets_keys_and_keeps_attributes_of_its_own():
    class Mine(PPO):
        def __init__(self, bonus=1.0, **keys):
            super().__init__(**keys)
            self.bonus, self.memory, self.gae_lambda = bonus, [], 0.5

        def learn(self, buffer, progress):
            self.gamma, self.bonus, self.memory = torch.tensor(0.5), self.bonus + 1, [*self.memory, 0]
            assert self.bonus == 1 + len(self.memory)
            return super().learn(buffer, progress)

    settings = SETUPS["ppo"]
    assert same(fit(*settings, agent=Mine), fit(*settings, "agent.gamma=0.5", "agent.gae_lambda=0.5"))


def test_a_constructor_cannot_overwrite_a_fixed_key():
    class Mine(DQN):
        def __init__(self, **keys):
            super().__init__(**keys)
            self.batch_size = 512

    with pytest.raises(ConfigError, match=r"self\.batch_size"):
        fit(*SETUPS["dqn"], agent=Mine)


def test_bad_values_are_refused_and_change_nothing():
    class Tries(rl.Callback):
        def on_start(self, run):
            for name, value in (("gamma", 2), ("learning_rate", "fast"), ("gamma", [1]), ("critics", 3)):
                with pytest.raises(ConfigError, match=f"agent.{name} "):
                    setattr(run.agent, name, value)
            assert run.agent.gamma == run.agent.needs.gamma == 0.9
            run.agent.actor_optimizer.learning_rate.start = 0.5
            with pytest.raises(ConfigError, match="set apart"):
                run.agent.learning_rate = 0.1

    fit(*SETUPS["sac"], "agent.gamma=0.9", "total_steps=1", callbacks=[Tries()])
