"""Ordinary PyTorch idioms, in callbacks and subclasses, keep their meaning."""

import numpy as np
import pytest
from torch import nn

import rl
from rl.agents.dqn import DQN
from rl.core.errors import ConfigError
from rl.nets.modes import TrainingMode
from rl.nets.target import Target
from tests.agents.test_changing_keys import fit
from tests.commands import SMALL


def restores(net):
    was = net.training
    net.eval()
    net.train(was)


def restores_each(net):
    modes = {module: module.training for module in net.modules()}
    net.train()
    for module, was in modes.items():
        module.train(mode=was)


@pytest.mark.parametrize(
    ("callback", "trains"),
    [
        (restores, True),
        (restores_each, True),
        (lambda net: net.train(False), False),
        (lambda net: net.eval().eval(), False),
        (lambda net: net.train()[0].train(False), False),
    ],
)
def test_restoring_a_mode_in_a_callback_freezes_nothing(callback, trains):
    agent = nn.ModuleDict({"net": nn.Sequential(nn.Dropout())})
    mode = TrainingMode(agent)
    with mode.heeding_calls():
        callback(agent.net)
    with mode:
        assert agent.net[0].training == trains


class Tuned(nn.Linear):
    def __init__(self, inputs=1, outputs=1):
        super().__init__(inputs, outputs)
        self.noisy, self.gain, self.settings, self.scales = True, 1.0, {"k": [1.0]}, np.ones(2)

    def forward(self, x):
        return self.gain * super().forward(x)


def test_a_target_follows_changed_values_and_keeps_its_own():
    target = Target(net := Tuned())
    target.net.noisy = False
    net.gain, net.settings["k"][0], net.scales[1] = np.float64(2), 3.0, 4.0
    target.follow_attributes()
    net.settings["k"][0] = net.scales[1] = 9.0
    copy = target.net
    assert (copy.noisy, copy.gain, copy.settings, copy.scales.tolist()) == (False, 2, {"k": [3]}, [1, 4])


class Alternates(rl.Callback):
    """The gain is back at its first value when the run stops, and the target has yet to follow."""

    def on_round(self, run):
        run.agent.policy.q.gain = 2.0 if run.env_steps < 150 else 1.0

    def on_end(self, run):
        assert run.agent.target.net.gain == (2 if run.env_steps < 300 else 1)


@pytest.mark.slow
def test_a_target_follows_a_change_made_just_before_a_resume():
    first = fit(*(o for o in SMALL["dqn"] if o[:4] != "net."), net=Tuned, callbacks=[Alternates()])
    rest = rl.fit(f"resume={first.folder}", "total_steps=300", net=Tuned, callbacks=[Alternates()])
    assert rest.summary["env_steps"] >= 300


@pytest.mark.slow
def test_a_key_that_is_kept_and_passed_up_changed_is_refused():
    class SkipsFrames(DQN):
        def __init__(self, spec, net, gamma=0.9, **kwargs):
            super().__init__(spec, net, gamma=gamma**2, **kwargs)
            self.gamma = gamma

    with pytest.raises(ConfigError, match=r"sets self\.gamma"):
        fit(*SMALL["dqn"], agent=SkipsFrames)


@pytest.mark.slow
def test_a_shipped_files_value_is_not_taken_for_the_users():
    run = fit(*SMALL["td7"], "env=mountain_car_continuous", "tuned=none", "buffer.alpha=0")
    assert run.summary["status"] == "finished"
