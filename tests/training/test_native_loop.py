"""A rollout in native code gives the rows, outcomes and errors of one that copies each step in Python."""

import ctypes
import time
from functools import partial

import numpy as np
import pytest
import torch

from rl.compile.accelerator import Accelerator
from rl.core.agent import Policy
from rl.core.errors import SubEnvError, TrainingError
from rl.training.collector import Collector
from rl.vec import make_vec
from rl.vec.backends.mailbox import COUNTED
from rl.vec.host import HostEnvs
from rl.vec.native_loop import NativeLoop
from tests import commands
from tests.commands import probe, refusal, train
from tests.probes import Clock, Uneven
from tests.rollouts import CPU


class Echo(Policy):
    """Each action depends on the observation, the reward, all three flags, the noise and a Python number."""

    gain = 0.5

    def noise(self, shape, generator):
        return torch.randn((*shape, 1), generator=generator)

    def advance(self, step, carry, noise):
        flags = step["first"] + 2 * step["terminated"] + 4 * step["truncated"]
        total = step["observation"].sum(-1).float() + step["rewards"] + flags
        actions = (self.gain * (total.unsqueeze(-1) + noise)).sin()
        return actions, actions, carry


@pytest.fixture
def native_steps(monkeypatch):
    counts, run = [], NativeLoop.run

    def counted(*arguments):
        result = run(*arguments)
        counts.append(result[0])
        return result

    monkeypatch.setattr(NativeLoop, "run", counted)
    return counts


def rounds(make, backend, count=3, **options):
    envs, wrap = HostEnvs(make, CPU, backend, 3, **options), Accelerator(compiles=True)
    envs.runs_users_code = False  # As for Gymnasium's own envs.
    collector, policy, found = Collector(envs, CPU, seed=0), Echo(), []
    try:
        collector.start(policy, 300, wrap, None)
        for number in range(count):
            policy.gain = 0.5 + number
            collected = collector.collect()
            rows = {name: field.tolist() for name, field in collected.rows.items()}
            found.append((rows, collected.outcomes, collector.heartbeat(), envs.state_dict()["steps"]))
    finally:
        collector.close()
    return found


@pytest.mark.parametrize(
    ("dtype", "backend", "options"),
    [
        (np.float32, "subproc", {"num_processes": 2}),
        (np.float64, "sync", {}),
        commands.slow(np.float64, "subproc", {"num_processes": 1}),
        commands.slow(np.float32, "subproc", {"num_processes": 2, "max_restarts": 1}),
        commands.slow(np.float32, "thread", {}),
        commands.slow(np.float16, "sync", {}),
        commands.slow(np.int16, "sync", {}),
    ],
)
def test_the_rounds_are_those_of_copied_steps(dtype, backend, options, native_steps, monkeypatch):
    found = rounds(partial(Uneven, dtype), backend, **options)
    assert sum(native_steps) > 500 if dtype in (np.float32, np.float64) else not native_steps
    monkeypatch.setattr(HostEnvs, "step_views", HostEnvs.step_arrays)
    assert found == rounds(partial(Uneven, dtype), "sync")
    assert any(outcomes for _, outcomes, *_ in found)


@pytest.mark.parametrize(
    ("fault", "backend", "message"),
    [
        (lambda seen, paid: (seen * np.nan, paid), "sync", r"non-finite .*observation.* \(nan\)"),
        (lambda seen, paid: (seen, -1e39), "subproc", r"non-finite reward \(-inf\)"),
        commands.slow(lambda seen, paid: (seen + 1e39, paid), "subproc", r"non-finite .*observation"),
        commands.slow(lambda seen, paid: (seen[:1], paid), "sync", "does not fit its space"),
        commands.slow(lambda seen, paid: 1 / 0, "subproc", "raised ZeroDivisionError in step"),
    ],
)
def test_a_fault_has_the_message_of_a_copied_step(fault, backend, message, native_steps, monkeypatch):
    def error():
        with pytest.raises((TrainingError, SubEnvError), match=message) as caught, np.errstate(over="ignore"):
            rounds(partial(Uneven, np.float64, fault), backend, count=1, **options)
        return str(caught.value).splitlines()[0]

    options = {"num_processes": 1} if backend == "subproc" else {}
    entered, run = [], NativeLoop.run
    monkeypatch.setattr(NativeLoop, "run", lambda *given: entered.append(1) or run(*given))
    found = error()
    assert entered
    monkeypatch.setattr(HostEnvs, "step_views", HostEnvs.step_arrays)
    assert found == error()


@pytest.mark.skipif(not COUNTED, reason="every message takes the pipe here")
def test_a_child_that_fell_asleep_just_before_a_native_send_is_woken():
    with make_vec(Clock, backend="subproc", timeout=5) as envs:
        envs.reset(seed=0)
        own = envs.own_step()
        time.sleep(0.2)  # Long past the child's last look at the count.
        count, has_content = (ctypes.c_int64.from_address(own.mail.cells[0][0] + 8 * i) for i in range(2))
        has_content.value, count.value = 0, count.value + 1
        assert own.mail.wait() == {}
        assert own.observations.tolist() == [[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("kill", "was killed by SIGKILL"), ("hang", "hung")])
def test_a_lost_env_process_ends_the_run(fault, message, native_steps):
    env = *probe("Faulty", fault=fault, at=120), "vec=subproc", "vec.timeout=2"
    assert message in refusal(train, "run", *commands.SMALL["ppo"], *env, "compile=true")
    assert sum(native_steps) > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("env=cartpole", "+env.kwargs.max_episode_steps=19"),
        ("vec=subproc", "vec.num_processes=1", "+env.kwargs.max_episode_steps=37"),
        ("env=gym", "env.id=MountainCarContinuous-v0", "env.frame_stack=5"),
        ("env=gym", "env.id=Blackjack-v1"),
        (*commands.SMALL["dqn"], "vec=subproc"),
        (*commands.SMALL["td3"], "vec=subproc", "agent.n_step=3"),
    ],
)
def test_training_gives_the_bits_of_copied_steps(overrides, native_steps, monkeypatch):
    agent = () if any(each.startswith("agent=") for each in overrides) else commands.SMALL["ppo"]
    overrides = *agent, *overrides, "compile=true", "total_steps=800", "eval.episodes=0"
    train("native", *overrides)
    assert bool(native_steps) == ("env.id=Blackjack-v1" not in overrides)  # A Tuple is not one array.
    monkeypatch.setattr(HostEnvs, "step_views", HostEnvs.step_arrays)
    train("copied", *overrides)
    assert commands.curve("native") == commands.curve("copied")
