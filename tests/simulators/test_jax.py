"""`JaxSimulator`, on small envs."""

import io
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rl
from rl.core.errors import ConfigError
from rl.vec.device.simulator import SimulatorEnvs
from tests.commands import ROOT, Started, curve, refusal, resume, rows, summary, train

pytestmark = pytest.mark.simulators

COUNT = 260  # Resets then come in batches of 3, which do not divide it.
CPU = torch.device("cpu")
SMALL = ("vec=gpu", "vec.num_envs=2", "agent.rollout_steps=8", "agent.minibatch_size=16", "agent.epochs=1")
SMALL += ("eval.process=false",)


def made(name, count):
    return getattr(import_module("tests.simulators.jax_probes"), name)(count, CPU)


def probe(name):
    Path("env").mkdir(exist_ok=True)
    Path("env/probe.yaml").write_text(f"_target_: tests.simulators.jax_probes.{name}")
    return "--config-dir=.", "env=probe", *SMALL


def played(simulator, actions):
    return [simulator.step(each) for each in actions]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_resumes(simulator, before, after):
    """Through a file that holds no pickled object. Returns the steps after the checkpoint."""
    played(simulator, before)
    file = io.BytesIO()
    torch.save(simulator.state_dict(), file)
    expected = played(simulator, after)
    simulator.reset(999)
    simulator.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(played(simulator, after), expected)
    return expected


@pytest.fixture(scope="module")
def counter():
    return made("Counter", COUNT)


@settings(max_examples=20)
@given(seed=st.integers(0, 2**31 - 1), share=st.sampled_from([0, 0.02, 0.3, 1]))
def test_each_episode_ends_rightly_and_starts_afresh(counter, seed, share):
    random = torch.Generator().manual_seed(seed)
    names, counts = counter.reset(seed)[:, 0], torch.zeros(COUNT)
    seen = names.tolist()
    for _ in range(8):
        ends = torch.rand(COUNT, generator=random) < share
        observations, rewards, terminated, truncated, extras = counter.step(ends.long())
        counts += 1
        assert_same((terminated, truncated), (ends, (counts == 3) & ~ends))
        assert_same(extras["final_obs"], torch.stack([names, counts, rewards], 1))
        assert_same(extras["count"], counts.int())
        ended = terminated | truncated
        assert_same(observations[~ended], extras["final_obs"][~ended])
        assert not observations[ended, 1:].any()
        names, counts[ended] = observations[:, 0], 0
        seen += names[ended].tolist()
    assert len(set(seen)) >= len(seen) - 4  # A few of the 23-bit draws may meet by chance.


@pytest.mark.parametrize(("stagger", "ends"), [(True, [1 / 3] * 6), (False, [0, 0, 1] * 2)])
def test_stagger_spreads_the_time_outs(counter, stagger, ends):
    envs = SimulatorEnvs(counter, COUNT, CPU, stagger=stagger)
    envs.reset([0] * COUNT)
    shares = [envs.step(torch.zeros(COUNT, 1).long())["truncated"].float().mean().item() for _ in ends]
    assert shares == pytest.approx(ends, abs=0.1) and shares[:3] == shares[3:]


def test_a_sub_env_depends_on_the_seed_and_not_on_its_neighbours(counter):
    actions, few = (
        torch.randint(2, (9, COUNT), generator=torch.Generator().manual_seed(0)),
        made("Counter", 2),
    )
    assert not (counter.reset(1)[:, 0] == counter.reset(0)[:, 0]).any()
    few.reset(0)
    for wide, narrow in zip(played(counter, actions), played(few, actions[:, :2]), strict=True):
        assert_same([field[:2] for field in wide[:4]], list(narrow[:4]))


def test_a_restored_simulator_goes_on_to_the_bit_without_compiling_again(counter):
    actions = (torch.rand((12, COUNT), generator=torch.Generator().manual_seed(0)) < 0.2).long()
    counter.reset(3)
    assert_resumes(counter, actions[:4], actions[4:])
    assert (counter._batch._advance_all._cache_size(), counter._batch._restart_ended._cache_size()) == (1, 1)


def test_a_checkpoint_of_another_state_is_refused(counter):
    other = made("Echo", COUNT)
    counter.reset(0), other.reset(0)
    with pytest.raises(ConfigError, match="checkpoint's state does not fit Counter"):
        counter.load_state_dict(other.state_dict())
    with pytest.raises(ConfigError, match="checkpoint's state does not fit Echo"):
        other.load_state_dict(other.state_dict() | {"state": torch.zeros(COUNT, 3)})


def test_nothing_is_copied_on_the_way_in_or_out():
    simulator, actions, calls = made("Echo", 4), torch.rand(4, 16), []
    simulator.reset(0)

    def spied(function):
        return lambda *arguments: calls.append((arguments, function(*arguments))) or calls[-1][1]

    batch = simulator._batch
    batch._advance_all, batch._restart_ended = spied(batch._advance_all), spied(batch._restart_ended)
    observations, rewards, terminated, _, extras = simulator.step(actions)
    ((_, given_actions), (_, final, _, results)), (_, (_, restarted)) = calls
    tensors = actions, observations, extras["final_obs"], rewards, terminated, extras["last"]
    arrays = given_actions, restarted, final, *results[:2], results[3]["last"]
    assert [each.data_ptr() for each in tensors] == [each.unsafe_buffer_pointer() for each in arrays]


def test_tensors_keep_their_values_and_writing_to_them_changes_nothing():
    simulator, actions, kept = made("Echo", 4), torch.empty(4, 16), []
    simulator.reset(0).fill_(-1)
    for number in range(1, 9):
        observations, rewards, _, _, extras = simulator.step(actions.fill_(number))
        assert (rewards == number - 1).all()
        if number % 2:
            kept.append((number, observations, extras["final_obs"], extras["last"], extras["before"] + 1))
        else:
            for tensor in (observations, actions, *extras.values(), *simulator.state_dict().values()):
                tensor.zero_()
    for number, *tensors in kept:
        assert all((tensor == number).all() for tensor in tensors)


def test_a_step_has_read_its_actions_and_written_its_results_when_it_returns():
    simulator, actions = made("Slow", 64), torch.empty(64, 16)
    simulator.reset(0)
    for number in range(3):
        observations = simulator.step(actions.fill_(number))[0].clone()
        actions.fill_(-99)
        assert (observations == 200_000 + number).all()


def test_python_reads_no_value_in_a_step(counter, monkeypatch):
    counter.reset(0)
    actions, array = torch.ones(COUNT, dtype=torch.long), type(counter._batch._carry[0])
    with monkeypatch.context() as patch:
        for name in ("__bool__", "__int__", "__index__", "__array__", "item", "tolist"):
            patch.setattr(array, name, None)
            patch.setattr(torch.Tensor, name, None)
        terminated = counter.step(actions)[2]
    assert terminated.all()


def test_the_work_goes_to_the_device_that_the_tensors_are_on_and_jax_keeps_no_memory_back():
    code = """
import os, jax, torch
from tests.simulators.jax_probes import Counter
jax.config.update("jax_default_device", jax.devices()[1])
simulator = Counter(2, torch.device("cpu"))
simulator.reset(0), simulator.step(torch.zeros(2).long())
print({array.device.id for array in simulator._batch._carry}, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
"""
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": None}
    with Started("-c", code, **variables) as started:
        assert started.wait() == 0, started.output
    assert "{0} false" in started.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="JAX may have this GPU.")
def test_a_device_that_jax_lacks_is_refused():
    with pytest.raises(ConfigError, match=r"on cuda:0, which JAX cannot use.*jax\[cuda13\].*device=cpu"):
        import_module("tests.simulators.jax_probes").Counter(2, torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Growing", "Growing's state has the shape (16,) from start, and (17,) from advance"),
        ("StartsWhole", "StartsWhole's observation is int32 from start, and float32 from advance"),
        ("NoInfos", "NoInfos.advance must return: state, observation, reward, terminated, infos."),
    ],
)
def test_a_faulty_env_is_refused(name, message):
    assert message in refusal(train, "run", *probe(name), "total_steps=1")


def test_the_privileged_state_is_for_the_critic_alone():
    train("run", *probe("Privileged"), "total_steps=32")
    policy, seen = rl.load_policy("run"), np.float32([0.5])
    actions = [policy({"state": seen, "privileged_state": seen * scale}) for scale in (1, -9)]
    assert (actions[0] == actions[1]).all() and (actions[0] == policy({"state": seen})).all()
    assert (actions[0] != policy({"state": -seen})).any()


def test_nested_observations_and_actions_train():
    train("run", *probe("Mixed"), "total_steps=64")
    assert rows("run")[-1]["eval/length"] == 4


@pytest.mark.parametrize("compile", ["false", "true"])
def test_a_run_repeats_and_resumes_to_the_bit(compile):
    common = *probe("Counter"), f"compile={compile}", "log.every=32", "eval.every=64", "log.info=[count]"
    train("whole", *common, "total_steps=192")
    train("parts", *common, "total_steps=64")
    resume("parts", "total_steps=192")
    assert curve("parts") == curve("whole")
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert summary("parts")["exact"]
    assert summary("whole")["eval/count"] == rows("whole", "eval/length")[-1]["eval/length"]


def test_the_example_learns():
    train(
        "run",
        f"--config-dir={ROOT / 'examples'}",
        "env=corridor_jax",
        "vec=gpu",
        "vec.num_envs=32",
        "agent.rollout_steps=32",
        "agent.minibatch_size=256",
        "agent.learning_rate=3e-3",
        "total_steps=10000",
        "eval.episodes=20",
        "eval.process=false",
    )
    assert summary("run")["eval/success_rate"] == 1
    assert summary("run")["eval_return"] >= -10
