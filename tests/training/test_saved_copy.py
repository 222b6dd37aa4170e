"""Evaluation, the workers and the saved policy act as the policy that trains, or the run stops."""

import types
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import rl
from rl.agents.on_policy import StochasticPolicy
from rl.agents.ppo import PPO
from rl.core.errors import ConfigError
from rl.runs.checkpoints import Checkpoints
from rl.state.replicas import replica
from rl.state.rollback import Rollback, undone
from tests.commands import refusal, rows, run_here, slow, summary

SHORT = ("logger=none", "compile=false", "env=pendulum", "vec.num_envs=2", "agent.rollout_steps=16")
SHORT += (
    "agent.minibatch_size=32",
    "agent.epochs=1",
    "total_steps=128",
    "eval.episodes=1",
    "eval.max_steps=3",
)
SETTINGS = {"shift": 0.0}
GAIN = 1.0


class Offset:
    def __init__(self, amount):
        self.amount = amount


class Net(nn.Module):
    scale = 1.0

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("mask", torch.ones(8), persistent=False)

    def forward(self, x):
        out = self.last(self.dropout(self.middle(self.first(x))) * self.mask)
        return out * self.scale * GAIN + SETTINGS["shift"] + getattr(self, "late", Offset(0)).amount


class Negated(nn.Module):
    def forward(self, x):
        return -x


def actor(run):
    return next(module for module in run.agent.policy.modules() if isinstance(module, Net))


class Does(rl.Callback):
    def __init__(self, change, at):
        self.change, self.at, self.live = change, at, []

    def on_start(self, run):
        self.live.append(run.agent.policy)
        if self.at == 0:
            self.change(actor(run))

    def on_round(self, run):
        if run.env_steps == self.at:
            self.change(actor(run))


def fit(*overrides, net=Net, callbacks=(), folder="run"):
    return rl.fit(*SHORT, *overrides, net=net, callbacks=callbacks, folder=folder)


def acts_alike(saved, live):
    step = {"observation": torch.linspace(-1, 1, 30).view(10, 1, 3), "first": torch.zeros(10, 1, dtype=bool)}
    return torch.allclose(saved.module.advance(step, {}, None)[1], live.advance(step, {}, None)[1])


@pytest.fixture(autouse=True)
def shared_state_kept():
    with undone(Net, nn.modules.module._global_forward_hooks, nn.Tanh):
        yield


def negate(module, inputs, output):
    return -output if isinstance(module, nn.Tanh) else None


CHANGES = {
    "a hook on": lambda net: net.middle.register_forward_hook(negate),
    "a hook on the policy's": lambda net: net.last.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "a global module hook": lambda net: nn.modules.module.register_module_forward_hook(negate),
    "method or function forward": lambda net: setattr(net.middle, "forward", torch.sin),
    "class attribute Tanh.forward": lambda net: setattr(nn.Tanh, "forward", lambda _, x: x.sin()),
    "class attribute Net.scale": lambda net: setattr(Net, "scale", 2.0),
    "global variable GAIN": lambda net: globals().update(GAIN=2.0),
    "global variable SETTINGS": lambda net: SETTINGS.update(shift=0.5),
    "late": lambda net: setattr(net, "late", Offset(0.5)),
    "parametrization": lambda net: prune.l1_unstructured(net.last, "weight", 0.5),
    "kind of layer": lambda net: setattr(net.middle, "__class__", Negated),
    "another kind of layer": lambda net: parametrize.register_parametrization(net.last, "weight", Negated()),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_in_mid_run_that_the_saved_policy_would_lack_stops_the_run_after_a_checkpoint(cause):
    with pytest.raises(ConfigError, match=cause):
        fit(callbacks=[Does(CHANGES[cause], 96)])
    assert (summary("run")["status"], rows("run", "eval/return")) == ("failed", [])
    assert max(Checkpoints(Path("run")).steps()) == 128


@pytest.mark.slow
def test_a_policy_left_in_training_mode_is_refused():
    with pytest.raises(ConfigError, match=r"training mode of the policy's .*dropout"):
        fit(callbacks=[Does(lambda net: setattr(net.dropout, "training", True), 128)])


class Hooked(Net):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.middle.register_forward_hook(negate)


def test_a_change_at_the_start_is_refused_after_one_round_and_its_checkpoint_loads_only_as_it_acted():
    with pytest.raises(ConfigError, match="a hook on"):
        fit(callbacks=[does := Does(CHANGES["a hook on"], 0)])
    assert summary("run")["env_steps"] == 32
    with pytest.raises(ConfigError, match="not the policy that trained"):
        rl.load_policy("run")
    assert acts_alike(rl.load_policy("run", net=Hooked), does.live[0])


@pytest.mark.slow
def test_a_resume_finishes_a_refused_run_only_once_the_constructor_makes_the_change(monkeypatch):
    callbacks = [Does(CHANGES["a hook on"], 96)]
    for start in (
        partial(fit, callbacks=callbacks),
        partial(rl.fit, "resume=run", net=Net, callbacks=callbacks),
    ):
        with pytest.raises(ConfigError, match="not the policy that trained"):
            start()
    plain = Net.__init__

    def hooked(net, inputs, outputs):
        plain(net, inputs, outputs)
        net.middle.register_forward_hook(negate)

    monkeypatch.setattr(Net, "__init__", hooked)
    assert acts_alike(start().policy, callbacks[0].live[0])


class Closes(Net):
    """Its constructor's hook refers to a layer that learns, and its pruned layer keeps a computed tensor."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gate, self.dropout = nn.Linear(8, 8), nn.Identity()
        self.middle.register_forward_hook(lambda _, __, out: out + self.gate(out))
        prune.l1_unstructured(self.last, "weight", 0.5)


def carried(net):
    net.mask[::2], net.scale = 0, 3.0


@pytest.mark.parametrize("where", [[], slow(["num_workers=1", "policy_lag=1"])])
def test_what_a_constructor_does_and_what_attributes_carry_reach_every_copy(where):
    result = fit(*where, "agent.learning_rate=0.05", net=Closes, callbacks=[does := Does(carried, 64)])
    assert acts_alike(result.policy, does.live[0])
    assert acts_alike(rl.load_policy("run", "best"), does.live[0])


@pytest.mark.slow
def test_a_hook_that_only_observes_sees_no_further_call_and_changes_no_result():
    found = []
    for every in (0, 32):
        seen = []
        observe = partial(lambda seen, _, __, out: seen.append(len(out)), seen)
        does = Does(lambda net, observe=observe: net.last.register_forward_hook(observe), 0)
        result = fit(f"eval.every={every}", f"checkpoint.every={every}", callbacks=[does], folder=str(every))
        found.append((seen, result.summary["weights_sha256"]))
    assert found[0] == found[1]
    assert found[0][1] == fit().summary["weights_sha256"]


@pytest.mark.slow
def test_a_passing_change_that_the_workers_would_lack_is_refused():
    class Briefly(rl.Callback):
        def on_round(self, run):
            if run.env_steps == 64:
                run.agent.policy.handle = actor(run).middle.register_forward_hook(negate)
            elif run.env_steps == 96:
                run.agent.policy.handle.remove()

    with pytest.raises(ConfigError, match=r"workers' policy acts otherwise.*a hook on"):
        fit("num_workers=1", callbacks=[Briefly()])
    assert summary("run")["env_steps"] == 64


@pytest.mark.slow
def test_an_attribute_that_a_warm_start_brought_is_saved():
    fit(folder="first", callbacks=[Does(lambda net: setattr(net.dropout, "p", 0.25) or carried(net), 32)])
    result = fit("init_from=first", callbacks=[does := Does(bool, 0)])
    assert acts_alike(result.policy, does.live[0])


def test_a_replica_has_nothing_of_the_original():
    net = Closes(3, 1)
    net.first.forward = types.MethodType(
        lambda layer, x: nn.Linear.forward(layer, x) * net.gate.bias, net.first
    )
    copy, x = replica(net), torch.ones(1, 3)
    wanted = net(x)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(1)
    assert torch.equal(copy(x), wanted)


def test_a_memento_takes_changes_back_and_forth_and_keeps_each_object_itself():
    env, count = gymnasium.make("CartPole-v1"), 0

    def tick():
        nonlocal count
        count += 1

    holder = Offset({"log": [env], "tensor": torch.zeros(2), "generator": torch.Generator().manual_seed(1)})
    own = holder.amount
    memento, draw = Rollback(holder, tick), partial(torch.rand, 1, generator=own["generator"])
    first, holder.new = draw(), 1
    own["log"].append(2), own["tensor"].add_(1), tick()
    memento.restore()
    assert (count, own["log"], own["tensor"].sum(), vars(holder), draw()) == (
        0,
        [env],
        0,
        {"amount": own},
        first,
    )
    memento.restore()
    assert (count, own["log"], own["tensor"].sum(), holder.new) == (1, [env, 2], 2, 1)


class OnlyAtFirst(StochasticPolicy):
    """Its actions go by the episode's first flag, which the ONNX model does not take."""

    def advance(self, step, carry, noise):
        actions, env_actions, carry = super().advance(step, carry, noise)
        return actions, env_actions * step["first"].unsqueeze(-1), carry


class Hasty(PPO):
    policy_class = OnlyAtFirst


@pytest.mark.slow
def test_a_saved_policy_knows_its_first_step_and_an_export_that_would_differ_is_refused():
    policy = rl.fit(*SHORT, agent=Hasty, folder="run").policy
    assert [bool(policy([1.0, 0.0, 0.0])[0]) for _ in range(2)] == [True, False]
    assert "ONNX model acts otherwise" in refusal(run_here, "rl.export", "run")
