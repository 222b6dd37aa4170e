"""Any `nn.Module` of (inputs, outputs), in PyTorch's two modes."""

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import rl
from rl.core.agent import Progress
from rl.core.errors import ConfigError
from rl.nets.factory import NetFactory
from rl.nets.modes import TrainingMode
from rl.runs.checkpoints import Checkpoints
from tests.commands import QUICK, ROOT, SMALL, refusal, run_here, slow, train
from tests.extending import own_code
from tests.extending.own_code import Plain, Tolerant, TwoAxes, named
from tests.probes import Sampler
from tests.rollouts import AGENTS, TEAMS, Trial, action_space_for
from tests.team_probes import Shifts
from tests.training.test_repeatability import assert_resumes_exactly

NOISY = partial(Plain, dropout=0.5, batch_norm=True)


def small(agent):
    return [override for override in SMALL[agent] if not override.startswith("net.")]


def saved_net(folder, group="net"):
    node = yaml.safe_load(Path(folder, "config.yaml").read_text())[group]
    return {key: value for key, value in node.items() if key != "_target_"}


def trial(name, net):
    env = Shifts if name in TEAMS else partial(Sampler, "box", action_space_for(name))
    return Trial((AGENTS | TEAMS)[name], env, net=NetFactory(net))


@pytest.mark.parametrize("net", [Plain, Tolerant, TwoAxes, own_code.function])
def test_an_ensemble_is_of_independent_networks_that_each_see_one_batch_axis(net):
    critics, features = NetFactory(net)(4, 1, copies=2), torch.randn(5, 3, 4)
    before = features.clone()
    values = critics(features)
    assert values.shape == (2, 5, 3, 1)
    assert torch.equal(features, before)
    assert not torch.allclose(*values)
    for member, own in zip(critics, values, strict=True):
        torch.testing.assert_close(own[:, 1], type(member).forward(member, features[:, 1].clone()))


@pytest.mark.parametrize("name", [*AGENTS, *TEAMS])
def test_every_agent_trains_it_in_training_mode_and_acts_in_evaluation_mode(name):
    seen = set()

    class Recording(Plain):
        def forward(self, x):
            seen.add((phase, self[3].training, torch.is_grad_enabled()))
            return super().forward(x)

    phase = "probing"
    one = trial(name, lambda inputs, outputs: Recording(inputs, outputs, dropout=0.5, batch_norm=True))
    before, mode = {n: p.clone() for n, p in one.agent.named_parameters()}, TrainingMode(one.agent)
    for _ in range(4):
        phase = "acting"
        rows = one.collector.collect().rows
        with mode:
            phase = "learning"
            one.learn(rows)
    assert {training for when, training, _ in seen if when != "learning"} == {False}
    assert ("learning", True, True) in seen
    assert ("learning", True, False) not in seen  # Targets and bootstrap values.
    unmoved = [n for n, p in one.agent.named_parameters() if p.requires_grad and torch.equal(p, before[n])]
    assert not [n for n in unmoved if not n.endswith("0.bias")]  # BatchNorm takes that one's gradient away.


@pytest.mark.parametrize("name", ["dqn", "td3", "sac"])
def test_batch_norm_counts_each_update_once_and_reaches_the_target(name):
    one = trial(name, NOISY)
    mode = TrainingMode(one.agent)
    for number in range(1, 11):
        one.buffer.add(one.collector.collect().rows, Progress(32, 0, 0))
        with mode:
            one.agent.learn_from(one.buffer.sample()[0], number)
    agent = one.agent
    source, target = (
        (agent.policy.q, agent.target) if name == "dqn" else (agent.critics, agent.target_critics)
    )
    assert {int(b) for n, b in source.named_buffers() if "tracked" in n} == {10}
    torch.testing.assert_close(list(target.buffers()), list(source.buffers()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_saved_policy_with_dropout_is_deterministic_and_resumes_exactly():
    assert_resumes_exactly(*small("dqn"), named("net", Plain), "+net.dropout=0.5", "+net.batch_norm=true")
    policy, observations = rl.load_policy("whole"), np.random.default_rng(0).normal(size=(20, 4))
    assert len({tuple(map(policy, observations)) for _ in range(5)}) == 1
    assert not any(module.training for module in policy.module.modules())


def test_a_hook_sees_the_mode_and_a_part_that_was_put_in_evaluation_mode_stays_so():
    def net(inputs, outputs):
        frozen = torch.nn.BatchNorm1d(inputs).eval()
        return torch.nn.Sequential(frozen, torch.nn.utils.spectral_norm(torch.nn.Linear(inputs, outputs)))

    one = trial("dqn", net)
    mode, (frozen, layer) = TrainingMode(one.agent), one.agent.policy.q
    for _ in range(8):
        rows = one.collector.collect().rows
        with mode:
            one.learn(rows)
    assert frozen.num_batches_tracked == 0
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.02)


def test_what_a_network_drew_outside_its_state_dict_is_in_the_saved_policy_and_a_warm_start():
    class Acting(rl.Callback):
        def on_start(self, run):
            self.on_end(run)

        def on_end(self, run):
            outputs.append(run.agent.policy.actor(torch.ones(1, 3)).item())

    outputs, settings = [], (*QUICK, *SMALL["ppo"], "total_steps=1")
    first = rl.fit(*settings, "seed=1", net=own_code.Fourier, callbacks=[Acting()])
    rl.fit(*settings, "seed=2", f"init_from={first.folder}", net=own_code.Fourier, callbacks=[Acting()])
    assert outputs[1] == outputs[2] == first.policy.module.actor(torch.ones(1, 3)).item()


@pytest.mark.parametrize(
    ("place", "layer", "message"),
    [
        (4, torch.nn.Linear(16, 2), "target is a copy of a network"),
        (2, torch.nn.Tanh(), "another kind of layer"),
    ],
)
def test_a_layer_that_is_replaced_behind_a_copys_back_is_refused(place, layer, message):
    class Replacing(rl.Callback):
        def on_start(self, run):
            run.agent.policy.q[place] = layer

    with pytest.raises(ConfigError, match=message):
        rl.fit(*QUICK, *small("dqn"), net=Plain, callbacks=[Replacing()])


@pytest.mark.slow
def test_workers_the_evaluator_and_the_export_use_evaluation_mode():
    noisy = (named("net", Plain), "+net.dropout=0.5", "+net.batch_norm=true")
    assert_resumes_exactly(*small("sac"), *noisy, "num_workers=1")
    run_here("rl.export", "whole")
    observations = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("whole/policy.onnx").run(None, {"observation": observations})
    np.testing.assert_allclose(actions, list(map(rl.load_policy("whole"), observations)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "message"),
    [
        (own_code.fixed_outputs, "of shape [3, 1], but gave [3, 17]"),
        (own_code.fixed_inputs, "must take float32 features of shape [batch, 3]"),
        (own_code.Squeezing, "of shape [3, 1], but gave [3]"),
        (own_code.Pair, "but gave a tuple"),
        (own_code.InAList, "policy.actor.layers.0 is in a plain list"),
        (own_code.no_module, "must give a torch.nn.Module"),
    ],
)
def test_a_wrong_shape_is_refused_with_what_was_expected_and_what_came(net, message):
    assert message in refusal(train, "run", *SMALL["ppo"], named("net", net))
    assert not Path("run").exists()


@pytest.fixture
def own_file():
    Path("mine/net").mkdir(parents=True)
    Path("mine/net/lazy.yaml").write_text("_target_: tests.extending.own_code.function\nwidth: 5\n")
    return "--config-dir=mine", *small("sac"), "total_steps=100"


def test_a_function_is_a_net_and_gets_none_of_the_presets_values(own_file):
    train("run", *own_file, "net=lazy")
    assert saved_net("run") == {"width": 5}
    assert rl.load_policy("run")([1, 0, 0]).shape == (1,)


@pytest.mark.slow
def test_a_presets_values_reach_only_the_network_that_they_were_tuned_for(capsys):
    def printed(*overrides):
        run_here("train.py", "agent=sac", *overrides, "--cfg", "job")
        return yaml.safe_load(capsys.readouterr().out)["net"]

    tuned, file = printed(), yaml.safe_load((ROOT / "conf/net/mlp.yaml").read_text())
    assert printed("net=mlp_wide") == tuned
    assert printed("net=mlp") == file
    assert printed(named("net", Tolerant)).keys() == {"_target_"}
    assert printed(named("net", Tolerant), "net.hidden=[3]")["hidden"] == [3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "width"),
    [
        (("critic_net=lazy",), 5),
        (("critic_net=lazy", "critic_net.width=7"), 7),
        (("critic_net.hidden=[9]",), 9),
    ],
)
def test_the_critics_network_is_set_apart(own_file, overrides, width):
    train("run", *own_file, "net.hidden=[11]", *overrides)
    weights = Checkpoints(Path("run")).load()["agent"]
    for part, own, other in (("critics.", width, 11), ("policy.actor.", 11, width)):
        sizes = {size for name, tensor in weights.items() if name.startswith(part) for size in tensor.shape}
        assert own in sizes and other not in sizes
    assert rl.load_policy("run").env_steps > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(("critic_net=mpl",), "Did you mean mlp?"), ((*SMALL["dqn"], "critic_net=mlp"), "takes no critic_net")],
)
def test_a_critic_net_that_would_do_nothing_is_refused(overrides, message):
    assert message in refusal(train, "run", *overrides)


@pytest.mark.parametrize("seed", [slow(seed) for seed in range(3)])
def test_sac_learns_pendulum_with_a_sequential_and_an_optimizer_that_is_not_shipped(seed):
    def net(inputs, outputs):
        nn = torch.nn
        return nn.Sequential(
            nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
        )

    settings = ("agent=sac", "optimizer._target_=torch.optim.NAdam", "logger=none", f"seed={seed}")
    assert rl.fit(*settings, net=net).summary["eval_return"] >= -200
