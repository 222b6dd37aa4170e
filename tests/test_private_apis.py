"""Each private name of another library that the package relies on. An upgrade that breaks one fails here."""

import sys
from pathlib import Path

import gymnasium
import hydra
import numpy as np
import optuna
import pytest
import torch
from gymnasium import spaces

from rl.compile import torch_internals
from rl.compile.cpp import blas
from rl.config.composing import initialized
from rl.core.errors import ConfigError
from rl.nets.actions import BoxScaler
from rl.state import random_streams
from rl.state.module_trees import attributes
from rl.study.search import reopened

aten = torch.ops.aten


def test_torch_shows_each_operation_to_a_mode():
    seen = []

    class Watching(torch_internals.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **kwargs or {})

    tensor = torch.zeros(2)
    with Watching():
        tensor.neg()
        with torch_internals.unrecorded():
            tensor.abs()
    assert seen == [aten.neg.default]


def test_torch_tells_of_writes_and_arguments():
    one, other = torch.zeros(2), torch.ones(2)
    assert torch_internals.written_arguments(aten.add_.Tensor, (one, other), {})[0] is one
    assert not torch_internals.written_arguments(aten.add.Tensor, (one, other), {})
    assert torch_internals.named_arguments(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    torch_internals.copy_all([one], [other])
    assert one.tolist() == [1, 1]


def test_torch_tells_of_hooks_and_of_buffers_outside_the_state_dict():
    tensor, module = torch.zeros(2, requires_grad=True), torch.nn.BatchNorm1d(2)
    assert not torch_internals.gradient_hooks(tensor)
    tensor.register_hook(abs)
    assert torch_internals.gradient_hooks(tensor)
    module.register_buffer("loose", torch.zeros(2), persistent=False)
    assert [name for name, value in attributes(module).items() if torch.is_tensor(value)] == ["loose"]


@pytest.mark.skipif(sys.platform != "linux", reason="other builds may hide it")
def test_torch_and_numpy_each_lend_their_blas():
    assert blas.of_torch() and blas.of_numpy() and blas.thread_pool()


def test_torch_moves_a_modules_own_tensors_through_apply():
    assert BoxScaler(spaces.Box(-1, 1, (1,))).to("meta")(torch.zeros(1, device="meta")).is_meta


def test_the_global_streams_can_be_read_in_place():
    """If this fails, envs run more slowly but give the same results."""
    assert random_streams.torch_head() is not None
    assert random_streams._VIEWS is not None


def test_gymnasium_keeps_a_generator_and_a_clock_where_snapshots_look():
    env = gymnasium.wrappers.TimeLimit(gymnasium.make("CartPole-v1").unwrapped, 3)
    assert env.unwrapped._np_random is None
    env.reset(seed=0)
    env._elapsed_steps = 2
    assert env.step(0)[3]


def test_hydra_reads_files_through_our_source():
    Path("config.yaml").write_text("a: 1", "utf-16")
    with initialized(Path.cwd()), pytest.raises(ConfigError, match="Save it as UTF-8"):
        hydra.compose("config")


def test_optuna_goes_on_with_a_trial():
    study = optuna.create_study()
    study.ask()
    reopened(study, study.trials[0]).report(1.0, 0)
    assert study.trials[0].intermediate_values == {0: 1.0}


def test_submitits_launcher_keeps_its_jobs_in_a_local_variable():
    from hydra_plugins.hydra_submitit_launcher.submitit_launcher import BaseSubmititLauncher

    assert "jobs" in BaseSubmititLauncher.launch.__code__.co_varnames


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_envpools_bare_step_is_its_step(name):
    from rl.vec.envpool import bare_step, make_pool

    ours, theirs = (make_pool(name, {"max_episode_steps": 12}, num_envs=3, seed=0) for _ in range(2))
    ours.reset(), theirs.reset()
    step, space = bare_step(ours), gymnasium.vector.utils.batch_space(ours.action_space, 3)
    space.seed(0)
    for actions in (space.sample() for _ in range(60)):
        np.testing.assert_equal(step(actions)[:4], theirs.step(actions)[:4])


def test_vmap_can_refuse_an_operation_that_has_no_rule():
    with torch_internals.strict_vmap(), pytest.raises(RuntimeError, match="fallback"):
        torch.vmap(torch.histc)(torch.ones(2, 3))
