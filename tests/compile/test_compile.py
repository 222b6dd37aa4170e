import contextlib
import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator
from rl.core.agent import Progress
from rl.envs import classic
from rl.envs.dilemmas import Cleanup, Harvest
from rl.envs.spread import SimpleSpread
from rl.nets import CNN
from rl.nets.preprocessor import Preprocessor
from rl.state.random_streams import torch_head
from rl.training.collector import Collector
from rl.vec.device.autoreset import AutoresetEnvs
from rl.vec.host import HostEnvs
from rl.vec.tensors import _Upload
from tests.commands import SMALL, slow, train
from tests.probes import Sampler
from tests.rollouts import (
    AGENTS,
    CHOOSING,
    CPU,
    OFF_POLICY,
    RECENT,
    SMALL_NET,
    TEAMS,
    Trial,
    action_space_for,
)


@pytest.fixture
def meta(monkeypatch):
    """A device whose tensors have no values."""

    class MetaGenerator(torch.Generator):
        device = torch.device("meta")

    # The first call of each of these needs the real `torch.Generator`.
    torch.eye(1, device="meta")
    torch_head()
    monkeypatch.setattr(torch, "Generator", lambda device: MetaGenerator())
    return MetaGenerator.device


def assert_same_training(name, wrap):
    env = partial(Sampler, "tuple", action_space_for(name))
    settings = {"learning_rate_schedule": "linear", "normalize_observations": True}
    results = []
    for accelerator in (None, wrap):
        trial = Trial(AGENTS[name], env, wrap=accelerator, **settings)
        before = [parameter.clone() for parameter in trial.agent.policy.parameters()]
        results.append((trial.run(4), dict(trial.agent.named_parameters())))
        assert not any(map(torch.equal, before, trial.agent.policy.parameters()))
    assert wrap.seconds > 0
    assert not [h for h in wrap.histories.values() if h["eager"] or h["retraces"]]
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", AGENTS)
def test_one_traced_graph_trains_as_eager_does(name, trace_only):
    assert_same_training(name, Accelerator(compiles=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_compiled_code_trains_as_eager_does(name):
    assert_same_training(name, Accelerator(compiles=True))


def team_training(rules, make, wrap, device=CPU):
    """Two rounds with batched envs, images if they have any, and memory."""
    torch.manual_seed(0)
    with device:
        envs = AutoresetEnvs(rules(), 2, device, stagger=True)
        images = Preprocessor(envs.spec, False).images
        net = partial(CNN, images=images, convolutions=[[2, 3, 3]], hidden=[]) if images else SMALL_NET
        agent = make(envs.spec, net, rollout_steps=4, epochs=1)
    envs.check = lambda rows: None  # Runs after the rollout, and reads one number.
    buffer, collector = UniformBuffer(envs.spec, agent.needs, device, 0), Collector(envs, device, 0)
    agent.accelerate(wrap)
    with OnlyOnMeta() if device.type == "meta" else contextlib.nullcontext():
        collector.start(agent.policy, 4, wrap, None)
        for _ in range(2):
            buffer.add(collector.collect().rows, Progress(8, 0, 0))
            metrics = agent.learn(buffer, Progress(8, 0, 0))
    return metrics


BATCHED_TEAMS = [(SimpleSpread, "mappo"), (partial(Cleanup, 2), "mappo-gru"), (partial(Harvest, 2), "ippo")]


@pytest.mark.parametrize(("rules", "name"), [BATCHED_TEAMS[0], *(slow(*case) for case in BATCHED_TEAMS[1:])])
@pytest.mark.parametrize("generated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_teams_train_the_same_traced_and_compiled(rules, name, generated, request, caplog):
    if not generated:
        request.getfixturevalue("trace_only")
    both = [team_training(rules, TEAMS[name], Accelerator(compiles)) for compiles in (False, True)]
    torch.testing.assert_close(*both, rtol=1e-3, atol=2e-5)
    assert "as written" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("rules", "name"), BATCHED_TEAMS)
def test_teams_stay_on_the_device(rules, name, meta):
    assert team_training(rules, TEAMS[name], Accelerator(), meta)["policy_loss"].is_meta


def test_a_trace_follows_dict_keys_and_leaves_gradients_to_eager_code(trace_only, caplog):
    difference = Accelerator(compiles=True)(lambda pair: pair["a"] - pair["b"])
    one, two = torch.ones(1), torch.full((1,), 2.0)
    assert difference({"a": one, "b": two}) == difference({"b": two, "a": one}) == -1
    assert "as written" not in caplog.text
    assert Accelerator(compiles=True)(torch.nn.Linear(1, 1).forward)(one).requires_grad
    assert "carries a gradient" in caplog.text


def test_tracing_leaves_no_mark_on_what_a_step_changes(trace_only):
    table, counts, norm = (
        torch.zeros(100),
        torch.zeros(2, 2),
        torch.nn.BatchNorm1d(1, affine=False, momentum=0.5),
    )

    def step(x):
        counts.view(-1).unbind()[1].add_(1)
        table.index_copy_(0, x.long()[0], table[3:4] + 1)
        return norm(x)

    Accelerator(compiles=True)(step)(torch.tensor([[3.0], [5.0]]))
    assert (counts.sum(), table.sum(), norm.running_mean) == (1, 1, 2)


def test_without_a_compiler_it_runs_eagerly_and_says_so(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    eager = train("eager", *SMALL["ppo"], "total_steps=64")
    assert (
        train("run", *SMALL["ppo"], "total_steps=64", "compile=true")["weights_sha256"]
        == eager["weights_sha256"]
    )
    assert "No C++ compiler" in capsys.readouterr().err


class OnlyOnMeta(TorchDispatchMode):
    """A meta tensor has no values, so a host read raises. This also catches one made elsewhere."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        strays = [t for t in tree_leaves((args, result)) if torch.is_tensor(t) and not t.is_meta]
        assert not strays, f"{function} used a tensor on {strays[0].device}"
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "buffer"),
    (
        *((n, UniformBuffer) for n in AGENTS | RECENT),
        *((n, PrioritizedBuffer) for n in OFF_POLICY),
    ),
)
def test_rollouts_and_updates_stay_on_the_device(name, buffer, meta):
    rules = classic.Acrobot() if "qn" in name or name in ("a2c", *CHOOSING) else classic.Pendulum()
    envs = AutoresetEnvs(rules, 4, meta, stagger=True)
    envs.check = lambda rows: None  # Runs after the rollout, and reads one number.
    with meta:
        extra = {"n_step": 3} if buffer is PrioritizedBuffer else {}
        agent = (AGENTS | RECENT)[name](
            envs.spec, SMALL_NET, normalize_observations=True, learning_rate_schedule="linear", **extra
        )
    replay, collector = buffer(envs.spec, agent.needs, meta, 0), Collector(envs, meta, 0)
    with OnlyOnMeta():
        collector.start(agent.policy, 8, Accelerator(), None)
        for _ in range(2):
            replay.add(collector.collect().rows, Progress(32, 0.1, 0.2))
            metrics = agent.learn(replay, Progress(32, 0.1, 0.2))
    assert any("loss" in key for key in metrics)


def test_one_packed_upload_carries_a_whole_step():
    steps = []
    for upload in (None, _Upload(CPU)):
        envs = HostEnvs(partial(Sampler, "dict"), CPU, "sync", 3)
        envs._upload = upload
        steps.append([envs.reset([1, 2, 3]), *(envs.step(torch.zeros(3, 1, 1)) for _ in range(5))])
    torch.testing.assert_close(*steps, rtol=0, atol=0)
    assert len({field.untyped_storage().data_ptr() for field in steps[1][-1].values()}) == 1


@pytest.mark.parametrize("rules", [*classic.BY_ID.values(), *(rules for rules, _ in BATCHED_TEAMS)])
def test_no_batched_env_makes_a_tensor_of_a_python_number(rules):
    """It would be on the CPU, and a CUDA graph would freeze or refuse it."""
    rules = rules()
    uniforms, sample = torch.rand(2, rules.num_uniforms), torch.as_tensor(rules.action_space.sample())
    actions = sample.expand(2, *[len(rules.agents)] * bool(rules.agents), *sample.shape)
    with torch.profiler.profile() as profile:
        rules.observe(rules.advance(rules.start(uniforms), actions, uniforms)[0])
    names = {event.name for event in profile.events()}
    assert "aten::add" in names and "aten::lift_fresh" not in names


@pytest.mark.parametrize("draws", [False, True])
def test_a_step_that_turns_eager_at_a_resume_makes_it_inexact(trace_only, draws):
    settings = {"scale": 2.0, "draws": False}

    def step(values):
        return values * settings["scale"] + (random.random() if settings["draws"] else 0.0)

    before, after = Accelerator(compiles=True), Accelerator(compiles=True)
    before(step)(torch.ones(2))
    after.histories, settings["draws"] = before.histories, draws
    after(step)(torch.ones(2))
    assert ["was compiled, and now is not" in reason for reason in after.inexact] == [True] * draws
