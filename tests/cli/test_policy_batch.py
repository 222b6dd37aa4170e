"""`policy.batch`: each row acts as a policy that plays that row's env alone."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from rl.agents.on_policy import StochasticPolicy
from rl.core.layout import Layout
from rl.core.spec import EnvSpec
from rl.core.team import Team
from rl.nets.mlp import MLP
from rl.runs.saved_policy import SavedPolicy

BOX, CHOICE = spaces.Box(-1, 3, (2,)), spaces.Discrete(4, start=2)
NESTED = spaces.Dict(a=BOX, b=spaces.Tuple([CHOICE, spaces.MultiBinary(2)]))
IMAGE = spaces.Box(0, 255, (3, 3), np.uint8)


def saved(spec, memory=0):
    torch.manual_seed(0)
    module = StochasticPolicy("test", spec, MLP, False, 0.0, memory=memory)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    return SavedPolicy(module, spec, 0)


def mapped(function, space, value):
    layout = Layout(space)
    return layout.join([function(part) for part in layout.split(value)])


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(("seen", "acted"), [(BOX, BOX), (CHOICE, CHOICE), (NESTED, NESTED), (IMAGE, BOX)])
def test_each_row_has_its_own_episodes(seen, acted, tensors):
    policy = saved(EnvSpec(seen, acted), memory=4)
    alone, batches, rng = (
        [copy.deepcopy(policy) for _ in range(3)],
        batch_space(seen, 3),
        np.random.default_rng(0),
    )
    batches.seed(0)
    for step in range(8):
        observations, first = batches.sample(), rng.random(3) < 0.3 * (step % 3)
        given = mapped(torch.from_numpy, seen, observations) if tensors else observations
        actions = policy.batch(given, (torch.from_numpy(first) if tensors else first) if step % 3 else None)
        policy(seen.sample())  # A single call has a memory of its own.
        assert {isinstance(part, torch.Tensor) for part in Layout(acted).split(actions)} == {tensors}
        columns = [np.asarray(part) for part in Layout(acted).split(actions)]
        for row, observation in enumerate(iterate(batches, observations)):
            if first[row]:
                alone[row].reset()
            for column, wanted in zip(columns, Layout(acted).split(alone[row](observation)), strict=True):
                assert column.dtype == wanted.dtype
                np.testing.assert_allclose(column[row], wanted, atol=1e-5)


def test_only_the_actors_entries_are_needed():
    policy = saved(EnvSpec(spaces.Dict(a=BOX, b=BOX), BOX, actor_keys=("a",)))
    seen = np.ones((5, 2))
    np.testing.assert_array_equal(policy.batch({"a": seen}), policy.batch({"a": seen, "b": 0 * seen}))
    assert policy.batch({"a": seen[:2].tolist()}).shape == (2, 2)  # Without memory, the size may change.


def test_a_team_takes_and_gives_batches_by_agent():
    team = Team(("x", "y"), (BOX, spaces.Box(-1, 1, (3,))), (CHOICE, spaces.Discrete(2)), True)
    policy, rng = saved(EnvSpec.of_team(team, 1, None)), np.random.default_rng(0)
    seen = {"x": rng.normal(size=(6, 2)), "y": rng.normal(size=(6, 3))}
    masks = np.eye(4)[[0, 1, 2, 3, 0, 1]]
    actions = policy.batch(seen, infos={"x": {"action_mask": masks}})
    assert actions["x"].tolist() == [2, 3, 4, 5, 2, 3]
    assert actions["y"].tolist() == [policy({"y": each}, {})["y"] for each in seen["y"]]
    opponent = policy.batch({"y": torch.from_numpy(seen["y"])}, infos={})
    assert opponent.keys() == {"y"} and torch.equal(opponent["y"], torch.from_numpy(actions["y"]))


def test_a_batch_that_does_not_fit_is_refused():
    policy = saved(EnvSpec(BOX, BOX), memory=4)
    policy.batch(np.zeros((3, 2)))
    for arguments, message in [
        ((np.zeros(2),), r"must have shape \(2, 2\), not \(2,\)"),
        ((torch.zeros(3, 5),), r"must have shape \(3, 2\), not \(3, 5\)"),
        ((1.0,), "must have a batch axis"),
        ((np.zeros((3, 2)), [True]), "one flag for each of the 3 rows"),
        ((np.zeros((4, 2)),), "remembers a batch of 3 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.batch(*arguments)
    assert policy.batch(np.zeros((4, 2)), [True] * 4).shape == (4, 2)
    with pytest.raises(ValueError, match="must hold int64 values"):
        saved(EnvSpec(CHOICE, BOX)).batch(torch.tensor([2.5]))
