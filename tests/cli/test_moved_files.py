"""A saved policy needs only its run folder and its classes, whatever its constructors have read."""

import collections
import dataclasses
import enum
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rl
from rl.agents.on_policy import StochasticPolicy
from rl.agents.ppo import PPO
from rl.core.errors import ConfigError
from rl.runs import archive
from rl.runs.checkpoints import Checkpoints
from rl.runs.structure import built, structure_of
from tests.commands import SMALL, run_here, train

SEEN = np.random.default_rng(0).normal(size=(20, 3))
HERE = "tests.cli.test_moved_files"


class Demonstrated(PPO):
    def __init__(self, spec, net, **keys):
        super().__init__(spec, net, **keys)
        self.demonstrations = np.load("data.npy")


class Residual(StochasticPolicy):
    """Corrects another run's policy."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.base = rl.load_policy("base")

    def env_actions(self, actions):
        return super().env_actions(actions) + self.base.module.actor.biases[-1]


class OnABase(PPO):
    policy_class = Residual


class Pretrained(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.gains, self.activation = torch.tensor(np.load("data.npy")).float(), torch.tanh
        self.layers = nn.Sequential(nn.Linear(inputs, 3), nn.LayerNorm(3), nn.Linear(3, outputs))

    def forward(self, features):
        return self.layers(self.activation(features * self.gains))


class WithALambda(Pretrained):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.activation = lambda features: features.sin()


def trained(*overrides):
    np.save("data.npy", [1.0, 2.0, 3.0])
    train("run", *SMALL["ppo"], "tuned=none", "total_steps=64", "eval.max_steps=2", *overrides)


def net(name):
    return f"net._target_={HERE}.{name}", "~net.hidden", "~net.activation"


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [(f"agent._target_={HERE}.Demonstrated",), (f"agent._target_={HERE}.OnABase",), net("Pretrained")],
)
def test_it_acts_alike_once_its_files_are_gone(code, finished_run, monkeypatch):
    shutil.copytree(finished_run, "base")
    trained(*code)
    with monkeypatch.context() as patch:
        patch.setattr("rl.runs.loading.built", None)  # This leaves only the constructor.
        wanted = rl.load_policy("run").batch(SEEN)
    os.remove("data.npy")
    shutil.rmtree("base")
    np.testing.assert_array_equal(rl.load_policy("run").batch(SEEN), wanted)
    np.testing.assert_array_equal(rl.load_policy("run", "best").batch(SEEN), wanted)
    assert rl.load_policy("run", 0).env_steps == 0


@pytest.mark.slow
def test_it_is_evaluated_and_exported_and_started_from(capsys):
    trained(f"agent._target_={HERE}.Demonstrated", "agent.memory=4", "agent.sequence_length=4")
    os.remove("data.npy")
    run_here("rl.evaluate", "run", "--episodes=2")
    run_here("rl.export", "run")
    assert "Mean return" in capsys.readouterr().out and Path("run/policy.onnx").exists()


@pytest.mark.slow
def test_a_policy_that_needs_its_constructor_says_why():
    trained(*net("WithALambda"))
    assert rl.load_policy("run").env_steps == 64
    os.remove("data.npy")
    with pytest.raises(ConfigError, match=r"FileNotFoundError.*WithALambda.__init__.<locals>.<lambda>"):
        rl.load_policy("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "memory"),
    [(name, None) for name in SMALL if not {"dataset"} & {o.partition("=")[0] for o in SMALL[name]}]
    + [("ppo", "transformer"), ("sac", "lstm"), ("dqn", "gru"), ("dqn", "transformer")],
)
def test_every_shipped_policy_has_a_structure_that_acts_alike(agent, memory, monkeypatch):
    monkeypatch.setattr("rl.training.checkpointing.is_shipped", lambda module: False)
    own = ("agent.memory=4", "agent.sequence_length=4", f"memory_net={memory}") if memory else ()
    train("run", *SMALL[agent], *own, "total_steps=64", "eval.episodes=0")
    monkeypatch.setattr("rl.runs.loading.build_agent", None)
    assert rl.load_policy("run").probe  # Loading has compared the policy with it.


@dataclasses.dataclass(frozen=True)
class Options:
    width: int
    space: spaces.Space


class Mode(enum.Enum):
    FAST = 1


Pair = collections.namedtuple("Pair", "left right")


def halved(values):
    return values / 2


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.register_buffer("offset", torch.rand(4), persistent=False)
        self.steps = [self.first, halved, functools.partial(nn.functional.elu, alpha=2.0), self.shifted]
        self.steps += [nn.functional.gelu, self.tied, self.attention]
        self.plain = Pair(
            {1: {2.5}, "a": slice(1, None)}, (Options(3, spaces.Discrete(2)), Mode.FAST, np.int8(3))
        )
        self.more = collections.deque([torch.float16, np.dtype("uint8"), Path("a"), torch.Size([2]), b"x"], 9)
        self.table, self.rng = np.arange(3), np.random.default_rng(1)

    def shifted(self, values):
        return values + self.offset

    def forward(self, values):
        return self.lstm(functools.reduce(lambda each, step: step(each), self.steps, values))[0]


def test_a_structure_keeps_what_modules_usually_hold():
    original, inputs = Everything().eval(), torch.rand(5, 4)
    archive.write(Path("file"), {"structure": structure_of(original)})
    copy = built(archive.read(Path("file"))["structure"])
    copy.load_state_dict(original.state_dict())
    torch.testing.assert_close(copy(inputs), original(inputs))
    assert copy.tied.weight is copy.first.weight and copy.steps[3].__self__ is copy
    assert (copy.plain, copy.more, copy.more.maxlen) == (original.plain, original.more, 9)
    assert copy.table.tolist() == [0, 1, 2] and copy.rng.random() == original.rng.random()


@pytest.mark.parametrize(
    "node",
    [
        ("code", "os.getcwd"),
        ("code", "shutil.which"),
        ("code", "torch.save"),
        ("code", "rl.runs.archive.write"),
        ("object", "logging.FileHandler", {}),
        ("object", "torch.fx.GraphModule", {}),
        ("method", ("path", "a"), "unlink"),
        ("torch_dtype", "load"),
    ],
)
def test_a_structure_names_nothing_else(node):
    with pytest.raises(ConfigError, match=r"names|may name"):
        built({"tree": node})


def test_manyfolds_own_agents_need_no_structure(finished_run):
    assert Checkpoints(finished_run).load(parts=["blueprint"])["blueprint"]["structure"] is None
