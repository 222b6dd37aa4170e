"""Resetting networks in mid-run, and the note on what an optimiser has adopted."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies
from torch import nn

import rl
from rl.accel.optimizer import Optimizer
from rl.accel.ownership import adopted
from rl.agents.ppo import PPO
from rl.agents.resets import reset
from rl.agents.sac import SAC
from rl.core.errors import ConfigError
from rl.nets import CNN, MLP, Residual
from rl.nets.target import Target
from rl.runs.checkpoints import Checkpoints
from tests.commands import QUICK, ROOT, SMALL, curve, merged, resume, summary, sweep, train
from tests.compile.stand_ins import without_a_gpu
from tests.training.test_ranks import torchrun


def usual_idiom(net):
    for module in net.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def scramble(net):
    for tensor in net.state_dict().values():
        tensor.fill_(7)


NETS = [
    partial(MLP, 300, 200, hidden=[400]),
    partial(MLP, 30, 20, 3, 0.01, hidden=[40], normalization="batch", noise=0.3),
    partial(CNN, 432, 20, 2, 0.01, [(0, (12, 12, 3))], [(16, 4, 2)], [40], normalization="layer"),
    partial(Residual, 30, 20, 0.01, width=32, normalization="batch", noise=0.3),
]


@pytest.mark.parametrize("make", NETS)
@pytest.mark.parametrize("way", [usual_idiom, lambda net: net.reset_parameters()])
def test_reset_parameters_gives_a_shipped_network_its_own_initialisation(make, way):
    torch.manual_seed(0)
    built = make()
    net = copy.deepcopy(built)
    scramble(net)
    way(net)
    for (name, new), first in zip(net.state_dict().items(), built.state_dict().values(), strict=True):
        if first.unique().numel() == 1:
            assert torch.equal(new, first), name
        else:
            assert not torch.equal(new, first) and 0.8 < new.std() / first.std() < 1.25, name


KINDS = {
    "adam": (torch.optim.Adam, {}),
    "radam": (torch.optim.RAdam, {}),
    "rmsprop": (torch.optim.RMSprop, {}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),
    "amsgrad": (torch.optim.Adam, {"amsgrad": True}),
    "adagrad": (torch.optim.Adagrad, {"initial_accumulator_value": 0.5}),
}


@settings(max_examples=24)
@given(
    strategies.sampled_from(sorted(KINDS)), strategies.lists(strategies.booleans(), min_size=3, max_size=3)
)
def test_a_forgotten_parameter_steps_as_under_a_new_optimiser_and_the_others_go_on(kind, chosen):
    torch.manual_seed(0)
    (kind, keys), ours = KINDS[kind], [nn.Parameter(torch.randn(size)) for size in (2, 3, 1)]
    theirs, optimizer = copy.deepcopy(ours), Optimizer(ours, 0.1)
    optimizer.choose(kind, keys)
    each = [kind([parameter], lr=0.1, **keys) for parameter in theirs]
    for step, weights in enumerate(torch.randn(14, 6)):
        if step == 7:
            optimizer.forget({id(parameter) for parameter, flag in zip(ours, chosen, strict=True) if flag})
            each = [
                kind([p], lr=0.1, **keys) if c else o for p, c, o in zip(theirs, chosen, each, strict=True)
            ]
        optimizer.minimize(torch.cat(ours).square() @ weights)
        (torch.cat(theirs).square() @ weights).backward()
        for other in each:
            other.step()
            other.zero_grad()
    torch.testing.assert_close(torch.cat(ours), torch.cat(theirs), atol=1e-4, rtol=1e-4)


def trained(*overrides, **objects):
    """A run's agent after a few rounds."""

    class Keep(rl.Callback):
        def on_end(self, run):
            kept.append(run.agent)

    kept = []
    small = [o for o in overrides if not ("net" in objects and o.startswith("net."))]
    rl.fit(*merged(*QUICK, "total_steps=130", *small, "eval.episodes=0"), callbacks=[Keep()], **objects)
    return kept[0]


def values(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items() if torch.is_tensor(tensor)}


def changed(module, before):
    return {name for name, tensor in values(module).items() if not torch.equal(tensor, before[name])}


def own_net(inputs, outputs):
    """Its initialisation is in the constructor alone, and its first layer is frozen."""
    net = nn.Sequential(nn.Linear(inputs, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))
    net[0].requires_grad_(False)
    nn.init.uniform_(net[3].weight, 0.1, 0.11)
    return net


def test_a_reset_reaches_an_ensemble_its_target_and_its_optimiser_and_nothing_else():
    agent = trained(*SMALL["sac"], "agent.normalize_observations=true", "agent.temperature=1", net=own_net)
    before = values(agent)
    reset(agent, agent.critics)
    touched = changed(agent, before)
    assert {name.partition(".")[0] for name in touched} == {"critics", "target_critics", "critic_optimizer"}
    one, two = agent.critics
    assert ((one[3].weight >= 0.1) & (one[3].weight <= 0.11)).all()
    assert not torch.equal(one[3].weight, two[3].weight) and "critics.0.0.weight" not in touched
    assert (one[2].running_var == 1).all() and "critics.0.2.running_var" in touched
    assert not changed(agent.target_critics.net, values(agent.critics))
    state = agent.critic_optimizer.state_dict()
    assert not state["means"].any() and not state["squares"].any() and not state["counts"].any()

    first = values(agent.critics)
    reset(agent, agent.critics)
    assert "0.3.weight" in changed(agent.critics, first)

    before = values(agent)
    reset(agent, agent.policy, agent.log_temperature)
    assert agent.log_temperature.exp().item() == 1
    assert not any("encoder" in name for name in changed(agent, before))


def test_one_layer_can_be_reset_and_a_share_kept():
    agent = trained(*SMALL["ppo"], "agent.log_std_init=-2")
    actor, log_stds, before = agent.policy.actor, agent.policy.head.log_stds, values(agent.policy)
    reset(agent, actor.weights[-1])
    assert changed(agent.policy, before) == {"actor.weights.2"}
    assert actor.weights[-1].norm().item() == pytest.approx(0.01)
    log_stds.data.fill_(2)
    reset(agent, log_stds, keep=0.75)
    assert log_stds.item() == 0.75 * 2 + 0.25 * -2


AGENTS = SMALL | {
    "separate": (*SMALL["maddpg"], "agent=dqn", "agent.share_parameters=false"),
    "transformer": (*SMALL["ppo"], "agent.memory=4", "memory_net=transformer"),
    "lstm": (*SMALL["sac"], "agent.memory=4", "memory_net=lstm"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_each_shipped_agent_can_be_reset_whole_and_adopts_nothing(name):
    agent = trained(*AGENTS[name])
    assert not adopted(agent)
    trainable = {name: p for name, p in agent.named_parameters() if p.requires_grad}
    for parameter in trainable.values():
        parameter.data.fill_(7)
    usual_idiom(agent)
    assert {name for name, p in trainable.items() if (p == 7).any()} <= {"log_temperature"}
    copies = [own for each in agent.modules() if isinstance(each, Target) for own in each.parameters()]
    for parameter in (*trainable.values(), *copies):
        parameter.data.fill_(7)
    reset(agent, agent)
    stale = {name for name, parameter in agent.named_parameters() if (parameter == 7).any()}
    assert all(name.startswith("policy.kept.") for name in stale) and bool(stale) == (name == "td7")
    for target in (each for each in agent.modules() if isinstance(each, Target) and each.follows_resets):
        assert all(torch.equal(*pair) for pair in target.pairs())


class WithOwn(PPO):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.teacher, self.heads = nn.Linear(2, 2), nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        self.heads[0].requires_grad_(False)
        self.fixed, self.critic.scale = nn.Linear(2, 2).requires_grad_(False), nn.Parameter(torch.ones(()))
        self.model = nn.Linear(2, 2)
        self.own = torch.optim.Adam(self.model.parameters())

    def learn(self, buffer, progress):
        self.model.weight.sum().backward()
        self.own.step()
        return super().learn(buffer, progress)


def test_the_start_lists_what_was_adopted_and_bad_resets_are_refused(capsys):
    agent = trained(*SMALL["ppo"], agent=WithOwn)
    note = "also train your critic.scale, teacher, heads, with each loss that reaches it. To freeze one, call"
    assert f"{note} self.critic.scale.requires_grad_(False)" in capsys.readouterr().err
    assert agent.own.state[agent.model.weight]["step"] > 0
    reset(agent, agent.model)
    assert not agent.own.state[agent.model.weight]

    agent.late, before = nn.Linear(2, 2), values(agent.teacher)
    for arguments, words in (
        ((agent.teacher,), "the agent, and then its parts"),
        ((agent, nn.Linear(2, 2)), "the agent's own"),
        ((agent, "critic"), "the agent's own"),
        ((agent, agent.fixed), "no trainable parameter"),
        ((agent, agent.teacher, agent.late), "late.weight, which its constructor does not make"),
    ):
        with pytest.raises(ConfigError, match=words):
            reset(*arguments)
    with pytest.raises(ConfigError, match="keep"):
        reset(agent, agent.teacher, keep=2)
    assert not changed(agent.teacher, before)


class ResettingSAC(SAC):
    def learn(self, buffer, progress):
        self.rounds = getattr(self, "rounds", 0) + 1
        if self.rounds % 5 == 0:
            reset(self, self.policy.actor, self.critics.weights[-1])
        return super().learn(buffer, progress)


RESETTING = (
    *SMALL["sac"],
    f"agent._target_={__name__}.ResettingSAC",
    "agent.learning_rate_schedule=constant",
)


def final(folder):
    return Checkpoints(Path(folder)).load()["agent"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [[], ["compile=true"], ["num_workers=1", "policy_lag=1"], ["optimizer._target_=torch.optim.NAdam"]],
)
def test_a_run_with_resets_resumes_exactly(more, capsys):
    whole = train("whole", *RESETTING, *more, "total_steps=260")
    train("parts", *RESETTING, *more, "total_steps=110")
    parts = resume("parts", "total_steps=260")
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]
    printed = capsys.readouterr().err
    assert "also train" not in printed and ("runs as written" not in printed or "NAdam" in str(more))
    if more == ["compile=true"]:
        train("eager", *RESETTING, "total_steps=260")
        weights = [{k: v for k, v in final(run).items() if torch.is_tensor(v)} for run in ("whole", "eager")]
        torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


class ResetsAt(rl.Callback):
    def __init__(self, step):
        self.step = step

    def on_round(self, run):
        if run.env_steps >= self.step:
            self.step += 60
            critic = run.agent.critics if isinstance(run.agent, SAC) else run.agent.critic
            reset(run.agent, critic, run.agent.policy.actor.weights[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize("on_axis", [False, True])
def test_a_batchs_members_reset_at_their_own_times(name, on_axis, monkeypatch):
    command = (*SMALL[name], "total_steps=260", "log.every=60", "eval.episodes=0")
    command += (f"+callbacks.c._target_={__name__}.ResetsAt",)
    with monkeypatch.context() as patch:
        if on_axis:
            without_a_gpu(patch)
        sweep("sweep", *command, "hydra/launcher=batched", "compile=true", "+callbacks.c.step=100,130,999")
    for job, step in enumerate((100, 130, 999)):
        alone = train(f"alone{job}", *command, f"compile={not on_axis}", f"+callbacks.c.step={step}")
        assert curve(f"sweep/{job}") == [pytest.approx(r, rel=2e-3, abs=2e-4) for r in curve(f"alone{job}")]
        assert on_axis or alone["weights_sha256"] == summary(f"sweep/{job}")["weights_sha256"]
    assert curve("sweep/0") != curve("sweep/1") != curve("sweep/2")


class Resets(rl.Callback):
    def __init__(self, way):
        self.way = way

    def on_round(self, run):
        if self.way != "reset":
            usual_idiom(run.agent.critic)
        if self.way != "idiom":
            reset(run.agent, run.agent.critic, keep=float(self.way == "both"))
        torch.save(run.agent.critic.state_dict(), f"{self.way}-{torch.distributed.get_rank()}.pt")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["reset", "both", "idiom"])
def test_ranks_agree_after_a_reset_or_the_run_stops(way):
    callback = (f"+callbacks.c._target_={__name__}.Resets", f"+callbacks.c.way={way}")
    command = merged(*QUICK, *SMALL["ppo"], *callback, "total_steps=200", "hydra.run.dir=run")
    with torchrun(ROOT / "train.py", *command) as run:
        assert bool(run.wait()) == (way == "idiom"), run.output
    one, two = (torch.load(f"{way}-{rank}.pt")["net.weights.1"] for rank in (0, 1))
    assert one.std() == pytest.approx(math.sqrt(2 / 64), rel=0.05)
    assert torch.equal(one, two) == (way != "idiom")
    assert way != "idiom" or "critic.net.weights.0 differs between the ranks" in summary("run")["error"]
