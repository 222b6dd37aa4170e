"""The agents that learn from a dataset, and batches that are part data."""

import math
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl
from rl.agents.bc import BC
from rl.agents.iql import IQL
from rl.agents.td3_bc import TD3BC
from rl.core.rows import Transitions
from rl.core.spec import EnvSpec
from rl.nets import MLP
from tests.batched_probes import batched
from tests.commands import (
    DATASETS,
    MEMORY,
    OFFLINE,
    QUICK,
    SMALL,
    merged,
    run_here,
    slow,
    summary,
    sweep,
    train,
)
from tests.data_probes import DIAL, LAMP, Batches, Dial, dial_episode, write
from tests.metrics.own_envs import own_env
from tests.training.test_repeatability import assert_resumes_exactly

UNIT = spaces.Box(-1, 1, (1,))
LINEAR = partial(MLP, hidden=[])


def set_linear(net, weights, bias=0.0):
    net = getattr(net, "net", net)
    with torch.no_grad():
        net.weights[0].copy_(torch.tensor(weights).view_as(net.weights[0]))
        net.biases[0].fill_(bias)


def batch_of(actions):
    """From s = 1 and 2 to s' = 2 and 3, with rewards 1 and 0. The second step terminates."""
    states = torch.tensor([1.0, 2.0]).view(2, 1, 1)
    rewards, discounts = torch.tensor([[1.0], [0.0]]), torch.tensor([[0.9], [0.0]])
    now, later = {"observation": states}, {"observation": states + 1}
    return Transitions(now, torch.tensor(actions).view(2, 1, 1), rewards, discounts, later, torch.ones(2, 1))


def test_bcs_loss_is_the_negative_log_likelihood():
    agent = BC(EnvSpec(UNIT, UNIT), LINEAR, normalize_observations=False)
    set_linear(agent.policy.actor, [0.5])
    errors = 0.2 - math.tanh(0.5), -0.4 - math.tanh(1.0)
    wanted = sum(error**2 for error in errors) / 4 + 0.5 * math.log(2 * math.pi)
    assert agent.loss(batch_of([0.2, -0.4]))[0].item() == pytest.approx(wanted)


def test_td3_bcs_actor_loss_and_its_gradient():
    agent = TD3BC(EnvSpec(UNIT, UNIT), LINEAR, normalize_observations=False)
    set_linear(agent.policy.actor, [0.0])
    set_linear(agent.critics, [[-2.0, 3.0], [9.0, 9.0]], 1.0)  # Q_1 = 1 - 2 s + 3 a, so -1 and -3.
    loss, _ = agent.actor_loss(batch_of([0.2, -0.4]), None)
    assert loss.item() == pytest.approx(2.5 + (0.04 + 0.16) / 2)
    (gradient,) = torch.autograd.grad(loss, agent.policy.actor.biases[0])
    assert gradient.item() == pytest.approx(-2.5 / 2 * 3 + (-0.2 + 0.4))


@pytest.mark.parametrize("discrete", [False, True])
def test_iqls_three_losses(discrete):
    spec = EnvSpec(UNIT, spaces.Discrete(2) if discrete else UNIT)
    agent = IQL(spec, LINEAR, normalize_observations=False, expectile=0.8, beta=2.0, max_weight=5.0)
    set_linear(agent.value, [1.0])
    set_linear(agent.policy.actor, [0.0] * (1 + discrete))
    if discrete:  # Either way the targets' minimum is 2 and 1, and the critics give (1, 0) and (2, 0).
        set_linear(agent.target_critics, [[2.0, 7.0], [3.0, 0.5]])
        set_linear(agent.critics, [[1.0, 0.0], [2.0, 0.0]])
    else:
        set_linear(agent.target_critics, [[1.0, 1.0], [1.5, 1.0]])
        set_linear(agent.critics, [[1 / 3, 2 / 3], [2 / 3, 4 / 3]])
    td_errors, metrics = agent.update(batch_of([0, 1] if discrete else [1.0, -1.0]))
    target, log_prob = 1 + 0.9 * 2, -math.log(2) if discrete else -0.5 - 0.5 * math.log(2 * math.pi)
    assert metrics["value_loss"].item() == pytest.approx((0.8 * 1 + 0.2 * 1) / 2)
    assert metrics["critic_loss"].item() == pytest.approx(((target - 1) ** 2 + (target - 2) ** 2) / 2)
    assert metrics["actor_loss"].item() == pytest.approx(-log_prob * (5 + math.exp(-2)) / 2)
    assert td_errors.flatten().tolist() == pytest.approx([target - 1.5, 0], abs=1e-6)


def test_iqls_value_is_the_expectile():
    agent = IQL(EnvSpec(UNIT, UNIT), LINEAR, normalize_observations=False, expectile=0.8)
    set_linear(agent.target_critics, [[0.0, 1.0]] * 2)  # Q is 1 and 0, whose 0.8-expectile is 0.8.
    set_linear(agent.value, [0.0], 0.8)
    loss, _ = agent.critic_loss(batch_of([1.0, 0.0]))
    assert torch.autograd.grad(loss, agent.value.biases[0])[0].item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("kind", [BC, IQL])
def test_an_action_that_its_mask_forbids_is_not_cloned(kind):
    spec = EnvSpec(spaces.Dict(action_mask=spaces.MultiBinary(3)), spaces.Discrete(3))
    agent = kind(spec, LINEAR, **({"beta": 0} if kind is IQL else {}))
    set_linear(agent.policy.actor, [0.0] * 9)
    masks = {spec.mask_field: torch.tensor([1, 1, 0]).expand(2, 1, 3)}
    batch = batch_of([0, 2])._replace(observations=masks)
    loss, _ = agent.loss(batch) if kind is BC else agent.actor_loss(batch, torch.zeros(2, 1))
    assert loss.item() == pytest.approx(math.log(2) / 2)
    (gradient,) = torch.autograd.grad(loss, agent.policy.actor.biases[0])
    assert gradient.flatten().tolist() == pytest.approx([-0.25, 0.25, 0])


class Counts(rl.Callback):
    def on_end(self, run):
        self.updates = run.agent.replay.updates


def test_no_env_is_built_without_evaluation_and_steps_are_updates(monkeypatch):
    data, counts = write("d", [dial_episode(0, 4)]), Counts()
    monkeypatch.setattr(Dial, "__new__", lambda *_: pytest.fail("An env was built."))
    overrides = *DIAL, data, "eval.episodes=0", "total_steps=203", "agent.learning_rate=0.05"
    result = rl.fit(*merged(*QUICK, *SMALL["bc"], *overrides), folder="run", callbacks=[counts])
    assert counts.updates == result.summary["env_steps"] == 203
    assert result.policy(np.ones(1, np.float32)) == pytest.approx([15], abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["bc", "iql"])
def test_choices_are_learned_from_images_and_exported(agent):
    seen = "net=cnn_small", "agent.actor_keys=[image]", f"dataset={DATASETS / 'lamp-v0'}"
    result = train("run", *SMALL[agent], *LAMP, *seen, "total_steps=150", "agent.learning_rate=3e-3")
    assert result["eval_return"] == 5
    run_here("rl.export", "run")


@pytest.mark.slow
def test_bc_clones_dict_actions():
    train(
        "first", *own_env("Panel"), "total_steps=3000", "agent.learning_rate=5e-3", "agent.rollout_steps=64"
    )
    run_here("rl.record", "first", "--episodes=30", "--output=d")
    train("run", *SMALL["bc"], *own_env("Panel"), "dataset=d", "total_steps=500", "agent.learning_rate=0.02")
    for lamp in range(2):
        theirs, ours = (rl.load_policy(run)(lamp) for run in ("first", "run"))
        assert (ours["lever"], ours["rest"][1].tolist()) == (theirs["lever"], theirs["rest"][1].tolist())
        assert ours["rest"][0] == pytest.approx(theirs["rest"][0], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("agent", OFFLINE)
def test_a_sweep_exports_and_is_evaluated(agent):
    sweep("sweep", *SMALL[agent], "total_steps=40", "seed=0,1")
    assert summary("sweep/0")["weights_sha256"] != summary("sweep/1")["weights_sha256"]
    run_here("rl.export", "sweep/0")
    run_here("rl.evaluate", "sweep/0", "--episodes=2")
    run_here("rl.report", "sweep")


class Shares(rl.Callback):
    def on_end(self, run):
        self.batch, slots = run.buffer.sample()
        run.buffer.update_priorities(slots, torch.where(self.batch.rewards == 103, 1e9, 1e-9))
        self.prioritized, _ = run.buffer.sample()


@pytest.mark.slow
def test_a_batch_has_its_share_of_data_for_good_with_priorities_of_its_own():
    data, shares = write("d", [dial_episode(100, 4)]), Shares()
    mixed = *DIAL, data, "dataset_share=0.25", "buffer=per", "buffer.capacity=40", "agent.batch_size=32"
    rl.fit(*merged(*QUICK, *SMALL["sac"], *mixed, "total_steps=120"), folder="run", callbacks=[shares])
    from_data = shares.batch.observations["observation"].flatten() >= 100
    assert from_data.tolist() == [True] * 8 + [False] * 24
    assert shares.prioritized.rewards.flatten().tolist() == [103] * 8 + [-1] * 24


@pytest.mark.slow
def test_a_share_of_zero_is_a_run_without_data():
    base = *SMALL["sac"], "total_steps=200"
    with_none = train("none", *base, f"dataset={DATASETS / 'pendulum'}", "dataset_share=0")
    assert with_none["weights_sha256"] == train("plain", *base)["weights_sha256"]


PENDULUM = f"dataset={DATASETS / 'pendulum'}", "dataset_share=0.5", "+env.kwargs.max_episode_steps=23"
LAMPS = *LAMP, f"dataset={DATASETS / 'lamp-v0'}", "dataset_share=0.5"
MIXED = {
    "sac": (*SMALL["sac"], *PENDULUM, "agent.n_step=3", "agent.normalize_observations=true"),
    "sac compiled": (*SMALL["sac"], *PENDULUM, "compile=true"),
    "td7": (*SMALL["td7"], *PENDULUM),
    "all data": (*SMALL["td3"], *PENDULUM, "dataset_share=1", "buffer=per"),
    "workers": (*SMALL["tqc"], *PENDULUM, "num_workers=2"),
    "batched": (*SMALL["crossq"], *PENDULUM[:2], "vec=gpu"),
    "iql online": (*SMALL["iql"], *PENDULUM, "agent.learning_starts=50"),
    "rainbow": (*SMALL["rainbow"], *LAMPS),
    "windows": (*SMALL["dqn"], *LAMPS, *MEMORY, "buffer=per"),
    "td3_bc with memory": (*SMALL["td3_bc"], *MEMORY),
    "schedules": (*SMALL["iql"], "+schedules.n_step=[3,1]", "+schedules.expectile=[0.5,0.9]"),
    "iql offline": (*SMALL["iql"], "buffer=per", "agent.n_step=2"),
}


@pytest.mark.parametrize("name", [slow(name) for name in MIXED])
def test_it_resumes_exactly(name):
    assert_resumes_exactly(*MIXED[name])


@pytest.mark.slow
@pytest.mark.parametrize("memory", [(), MEMORY])
def test_a_simulators_recording_joins_its_own_rows(memory):
    env = batched("Clock", discrete=True)
    base = *SMALL["dqn"], *env, "vec.num_envs=4", "eval.process=false", "total_steps=200", *memory
    train("first", *base)
    run_here("rl.record", "first", "--episodes=4", "--output=d")
    assert train("run", *base, "dataset=d", "dataset_share=0.5")["status"] == "finished"


@pytest.mark.slow
def test_hindsight_relabels_the_data_too():
    base = *SMALL["dqn"], "env=bit_flipping", "buffer=her", "total_steps=200"
    train("first", *base)
    run_here("rl.record", "first", "--episodes=5", "--random", "--output=d")

    class Goals(rl.Callback):
        def on_end(self, run):
            self.reached = (run.buffer.sample()[0].discounts[:100] == 0).float().mean()

    mixed, goals = ("dataset=d", "dataset_share=0.5", "agent.batch_size=200"), Goals()
    rl.fit(*merged(*QUICK, *base, *mixed), folder="run", callbacks=[goals])
    assert goals.reached > 0.1  # Random play all but never reaches its own goal.


def test_a_policy_with_other_units_is_refused(monkeypatch):
    monkeypatch.setattr("rl.agents.bounded_policy.BoundedPolicy.env_actions", lambda _, actions: actions)
    with pytest.raises(rl.core.errors.ConfigError, match="reads them otherwise"):
        rl.fit(*merged(*QUICK, *SMALL["td3_bc"]), folder="run")


def test_a_memory_reads_the_action_that_led_to_each_step_of_the_data(monkeypatch):
    monkeypatch.setattr("rl.datasets.episodes._ROUND_BYTES", 1)  # So that an episode spans several rounds.
    actions = np.linspace(11, 30, 40, dtype=np.float32)[:, None]
    data, seen = write("d", [dial_episode(0, 40, actions=actions)] * 2), Batches()
    small = *SMALL["td3_bc"], *MEMORY, "agent.batch_size=512", "total_steps=1"
    rl.fit(*merged(*QUICK, *small, *DIAL, data), folder="run", callbacks=[seen])
    steps = seen.batch.observations["observation"].flatten().long()
    wanted = torch.tensor([0, *(actions[:, 0] - 20) / 10])[steps]
    assert len(steps.unique()) == 41
    assert torch.allclose(seen.batch.observations["carry.action"].flatten(), wanted, atol=1e-6)


@pytest.mark.slow
def test_a_report_keeps_apart_runs_whose_dataset_has_changed_in_place(capsys):
    for seed, start in enumerate((0, 0, 1)):
        shutil.rmtree("d-v0", ignore_errors=True)
        data = write("d", [dial_episode(start, 4)])
        train(f"runs/{seed}", *SMALL["bc"], *DIAL, data, "total_steps=1", f"seed={seed}")
    capsys.readouterr()
    run_here("rl.report", "runs")
    assert len(set(re.findall(r"dataset/contents=#\w+", capsys.readouterr().out))) == 2


class Taken(rl.Callback):
    def __init__(self):
        self.actions = []

    def on_round(self, run):
        self.actions += run.buffer.rollout["actions"][:-1].flatten().tolist()


@pytest.mark.parametrize(
    "online",
    [
        ("agent.exploration_noise=0",),
        slow(("agent.exploration_noise=0", "dataset=d-v0", "dataset_share=0.5", "num_workers=1")),
        slow(("agent=td3", "agent.exploration_noise=0", "agent.normalize_observations=true")),
    ],
)
def test_fine_tuning_has_no_random_start(online):
    small, taken = (*QUICK, *SMALL["td3_bc"], *DIAL), Taken()
    cloning = write("d", [dial_episode(0, 4)]), "agent.alpha=0", "agent.learning_rate=0.02", "total_steps=120"
    rl.fit(*merged(*small, *cloning), folder="offline")
    tuning = "dataset=null", "init_from=offline", "total_steps=100", *online
    rl.fit(*merged(*small, *tuning), folder="online", callbacks=[taken])
    assert len(taken.actions) >= 100
    assert taken.actions == pytest.approx([-0.5] * len(taken.actions), abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "online",
    [
        ("agent=ppo", "agent.rollout_steps=16", "agent.minibatch_size=16", "agent.critic_warmup=400"),
        ("agent=ppo", "agent.rollout_steps=64", "agent.critic_warmup=400", "num_workers=1", "compile=true"),
        ("agent=iql", "agent.learning_starts=400", "agent.batch_size=16"),
    ],
)
def test_another_agent_starts_from_a_clone_and_resumes_exactly(online):
    data = write("d", [dial_episode(0, 4, actions=np.full((4, 1), 29, np.float32))])
    train("clone", *SMALL["bc"], *DIAL, data, "total_steps=200", "agent.learning_rate=0.03")
    assert_resumes_exactly(*online, *DIAL, "net=mlp_wide", "net.hidden=[16]", "init_from=clone")
    early = min(int(path.stem.removeprefix("step-")) for path in Path("whole/checkpoints").glob("step-*"))
    for policy in (rl.load_policy("clone"), rl.load_policy("whole", early)):
        assert policy(np.ones(1, np.float32)) == pytest.approx([29], abs=0.3)  # Without tanh it would be 30.


class Shifts(rl.Callback):
    def on_end(self, run):
        self.found = {n: value.item() for n, value in run.agent.named_buffers() if n.endswith(".shift")}


def test_the_data_sets_a_new_critics_normaliser_and_leaves_the_inherited_one():
    space, shifts = spaces.Dict(seen=Dial.observation_space, hidden=Dial.observation_space), Shifts()

    def data(start):
        steps = dial_episode(start, 4)["observations"]
        episode = dial_episode(start, 4, observations={"seen": steps, "hidden": 100 * steps})
        return write(f"d{start}", [episode], observation_space=space)

    both = *DIAL, "eval.episodes=0", "agent.actor_keys=[seen]", "total_steps=1"
    rl.fit(*merged(*QUICK, *SMALL["bc"], *both, data(0)), folder="clone")
    rl.fit(
        *merged(*QUICK, *SMALL["iql"], *both, data(10), "init_from=clone"), folder="run", callbacks=[shifts]
    )
    assert shifts.found.pop("policy.encoder.parts.0.shift") == 1.5
    assert sorted(shifts.found.values()) == [11.5, 1150]
