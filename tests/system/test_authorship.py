"""A file that the user saves inside rl/ is treated like any other file of the user's."""

import collections
import pkgutil
import types

import numpy as np
import pytest
import torch
from torch import nn

from rl.state.attributes import Attributes
from rl.state.hooks import hooks
from rl.state.rollback import undone
from rl.system.authorship import SHIPPED, is_shipped, is_users
from tests.commands import ROOT

SOURCE = """
class Counter: n = 0
class Net(nn.Module):
    calls = 0
    def __init__(self):
        super().__init__()
        self.means, self.counter = np.zeros(2), Counter()
    def forward(self):
        self.means += 1
        self.counter.n += 1
        Net.calls += 1
"""


@pytest.mark.parametrize("package", SHIPPED)
def test_the_list_has_exactly_the_modules_that_come_with_manyfold(package):
    found = pkgutil.iter_modules([str(ROOT.joinpath(*package.split(".")))])
    assert SHIPPED[package] == {module.name for module in found}


def test_a_module_is_shipped_installed_or_the_users():
    ours = ["rl", "rl.agents.sac", "rl.training.run", "rl.vec.snapshots.env"]
    installed = [module.__name__ for module in (np, torch.nn, collections)] + ["builtins"]
    users = ["rl.agents.mine", "rl.mine.net", "rl.mine", "rl_extras", "__main__", __name__]
    assert [name for name in ours + installed + users if is_shipped(name)] == ours
    assert [name for name in ours + installed + users if is_users(name)] == users


def test_a_network_saved_in_the_package_keeps_its_state():
    module = types.ModuleType("rl.nets.mine")
    vars(module).update(nn=nn, np=np)
    exec(SOURCE, vars(module))
    net, new = module.Net(), module.Net()
    attributes = Attributes(net)
    with undone(net):
        net()
    assert (attributes.changes(), module.Net.calls) == ({}, 0)
    net()
    assert attributes.unsaved() == ["class attribute Net.calls"]
    assert Attributes(new).load(attributes.changes()) == []
    assert (new.means.tolist(), new.counter.n) == ([1, 1], 1)
    net.extra = net.forward
    assert hooks(net, None) == ["the function forward as agent.extra"]
