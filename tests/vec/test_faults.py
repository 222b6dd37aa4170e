"""Real processes, real signals."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import AutoresetMode

from rl.core.errors import TrainingError
from rl.system.resources import usable_cores
from rl.vec import SubEnvError, make_vec
from rl.vec.host import HostEnvs
from tests.commands import Started, slow, until
from tests.probes import Clock, Faulty
from tests.rollouts import CPU
from tests.system.stuck import LARGE, Wordy, stop

ZEROS = np.zeros((4, 1), np.float32)


def env_processes():
    return [child for child in psutil.Process().children() if child.cmdline()[-1:] == ["manyfold-env"]]


def with_fault(fault, **options):
    """Sub-env 3 fails, and shares its process with sub-env 2."""
    return [partial(Clock, 100)] * 3 + [partial(Faulty, fault, **options)]


@pytest.mark.parametrize(
    ("backend", "fault", "cause"),
    [
        *(
            (backend, "raise", "(?s)KeyError.*Traceback.*probes.py")
            for backend in ("sync", "thread", "subproc")
        ),
        *((backend, "sys_exit", "exit code 7") for backend in ("sync", "thread", "subproc")),
        ("subproc", "exit", "exit code 7"),
        ("subproc", "kill", "SIGKILL"),
        slow("subproc", "hang_with_gil", "timed out in step after 1 s"),
        ("thread", "hang", "timed out in step after 1 s"),
    ],
)
def test_a_fault_names_the_sub_env_and_its_cause(backend, fault, cause):
    options = {"sync": {}, "thread": {"timeout": 1}, "subproc": {"timeout": 1, "num_processes": 2}}[backend]
    envs = make_vec(with_fault(fault), backend=backend, **options)
    envs.reset()
    envs.step(ZEROS)
    with pytest.raises(SubEnvError, match=cause) as caught:
        envs.step(ZEROS)
    assert caught.value.index == 3
    assert str(caught.value).startswith("Sub-env 3 ")
    with pytest.raises(RuntimeError, match="after a fault"):
        envs.step(ZEROS)
    envs.close()
    assert not env_processes()


def test_a_death_is_reported_while_another_child_is_stuck():
    with make_vec(
        [partial(Faulty, "hang", 1), partial(Faulty, "kill", 1)], 2, "subproc", num_processes=2
    ) as envs:
        envs.reset()
        with pytest.raises(SubEnvError, match="Sub-env 1 died"):
            envs.step(ZEROS[:2])
    assert not env_processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "command"),
    [
        ("set_attr", lambda envs: envs.set_attr("length", LARGE)),
        ("call", lambda envs: envs.call("plus", LARGE)),
        ("reset", lambda envs: envs.reset(options={"map": LARGE})),
        ("step", lambda envs: envs.step(("a" * 100_000,) * 2)),
    ],
)
def test_a_large_command_to_a_stopped_child_names_the_sub_env(method, command):
    envs = make_vec(Wordy, 2, "subproc", num_processes=2, timeout=1)
    envs.reset()
    stop(envs.call("pid")[1])
    with pytest.raises(SubEnvError, match=f"Sub-env 1 hung: it timed out in {method} after 1 s"):
        command(envs)
    envs.close(timeout=0.1)
    assert not env_processes()


@pytest.mark.slow
def test_a_child_that_stops_half_way_through_its_answer_is_named_and_replaced(caplog):
    with make_vec(Wordy, 1, "subproc", timeout=1, max_restarts=1) as envs:
        envs.reset()
        envs.step_async(("a",))
        until(lambda: envs._children[0].channel.has_message(0))
        stop(env_processes()[0].pid)
        assert envs.step_wait()[3].all()
        envs.step(("a",))
        assert envs.step(("a",))[4]["text"][0] == LARGE
    assert "Sub-env 0 hung: it timed out in step after 1 s" in caplog.text


@pytest.mark.slow
def test_a_child_that_stops_before_it_reads_its_large_factory_is_named(monkeypatch):
    Path("sitecustomize.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    with pytest.raises(SubEnvError, match="Sub-env 0 hung: it timed out in build after 30 s"):
        make_vec(partial(Clock, LARGE), 1, "subproc", timeout=1)
    assert not env_processes()


@pytest.mark.slow
def test_the_timeout_is_for_each_sub_env_not_for_the_block():
    class Slow(Clock):
        def step(self, action):
            time.sleep(0.4)
            return super().step(action)

    with make_vec(Slow, 4, "subproc", num_processes=1, timeout=1.2) as envs:
        envs.reset()
        assert envs.step(ZEROS)[1].all()


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        (AutoresetMode.NEXT_STEP, "kill"),
        slow(AutoresetMode.SAME_STEP, "hang"),
        (AutoresetMode.DISABLED, "raise"),
    ],
)
def test_a_restart_truncates_the_lost_episodes(mode, fault, caplog):
    options = {"autoreset_mode": mode, "num_processes": 2, "timeout": 1, "max_restarts": 1}
    with make_vec(with_fault(fault, at=3, once="failed"), backend="subproc", **options) as envs:
        envs.reset(seed=0)
        envs.set_attr("length", 77)
        envs.step(ZEROS)
        envs.step(ZEROS)
        observations, rewards, terminated, truncated, infos = envs.step(ZEROS)
        lost = [False, False, True, True]
        assert (truncated.tolist(), terminated.any(), rewards.tolist()) == (lost, False, [1, 1, 0, 0])
        if mode is AutoresetMode.SAME_STEP:
            assert [last.item() for last in infos["final_obs"][2:]] == [2, 2]
            infos = infos["final_info"]
        else:
            # Sub-env 2 had already written its third step, which is lost with its process.
            assert observations[:, 0].tolist() == [3, 3, 2, 2]
            disabled = mode is AutoresetMode.DISABLED
            observations = (envs.reset(options={"reset_mask": truncated}) if disabled else envs.step(ZEROS))[
                0
            ]
        assert infos["env_restarted"].tolist() == lost
        assert observations[2:, 0].tolist() == [0, 0]
        assert envs.step(ZEROS)[0][2:, 0].tolist() == [1, 1]
        assert envs.restarts == 1
        assert envs.get_attr("length") == (77,) * 4
        assert len({*envs.np_random_seed, 2, 3}) == 6
    assert "Restart 1 of 1. Sub-env 3" in caplog.text


def test_an_episode_that_had_ended_is_not_truncated_again():
    factories = [partial(Clock, 1), partial(Faulty, "kill", 2, once="failed")]
    with make_vec(factories, backend="subproc", num_processes=1, max_restarts=1) as envs:
        envs.reset()
        envs.step(ZEROS[:2])
        observations, _, _, truncated, _ = envs.step(ZEROS[:2])
        assert (observations[:, 0].tolist(), truncated.tolist()) == ([0, 1], [False, True])


def test_a_child_killed_while_idle_is_replaced_until_restarts_run_out():
    with make_vec(Clock, 4, "subproc", num_processes=1, max_restarts=1) as envs:
        env_processes()[0].kill()
        assert not envs.reset(seed=0)[0].any()
        assert envs.np_random_seed == (0, 1, 2, 3)
        env_processes()[0].kill()
        with pytest.raises(SubEnvError, match="All 1 restarts"):
            envs.step(ZEROS)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent_even_with_an_env_stuck(number):
    code = (
        "import os, signal, subprocess, time, numpy\n"
        "from rl.vec import make_vec\n"
        "from tests.probes import Faulty\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A shell's background job ignores it.
        "def make():\n"
        "    subprocess.Popen(['sleep', '100'])\n"
        "    return Faulty('hang_with_gil', 1, once='stuck')\n"
        "envs = make_vec(make, 2, 'subproc', num_processes=2)\n"
        "if not os.fork():\n"  # A fork that lives on, as a data loader's may, must not hold them.
        "    open('fork', 'w').write(str(os.getpid())); time.sleep(100)\n"
        "time.sleep(0.2); envs.reset()\n"
        "envs.step(numpy.zeros((2, 1)))\n"
    )
    with Started("-c", code) as script:
        until(Path("stuck").exists)
        family = script.family()
        assert len(family) == 6
        assert not [m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm")]
        os.kill(script.process.pid, number)
        assert script.wait() != 0
        until(lambda: [process.pid for process in script.family()] == [int(Path("fork").read_text())], 10)


def test_children_outlive_the_thread_that_made_them_but_not_the_object():
    made = []
    thread = threading.Thread(target=lambda: made.append(make_vec(Clock, 4, "subproc")))
    thread.start()
    thread.join()
    made[0].reset()
    assert made[0].step(ZEROS)[1].all()
    assert len(env_processes()) == min(usable_cores(), 4)
    made.clear()
    assert not env_processes()


def test_children_close_their_envs_and_no_descriptor_leaks():
    class Marks(Clock):
        def close(self):
            Path(f"closed-{os.getpid()}-{id(self)}").touch()

    before = psutil.Process().num_fds()
    make_vec(Marks, 3, "subproc").close()
    assert len(list(Path().glob("closed-*"))) == 3
    assert psutil.Process().num_fds() <= before


@pytest.mark.slow
def test_idle_children_sleep():
    with make_vec(Clock, 4, "subproc", num_processes=4) as envs:
        envs.reset()
        for _ in range(100):
            envs.step(ZEROS)
        time.sleep(0.3)
        before = [(child.num_ctx_switches(), child.cpu_times()) for child in env_processes()]
        time.sleep(0.3)
        assert [(child.num_ctx_switches(), child.cpu_times()) for child in env_processes()] == before


@pytest.mark.parametrize("vec", ["sync", "subproc"])
def test_training_names_a_nan_observation_on_each_backend(vec):
    """A dtype that has come from a child equals NumPy's own, but is another object."""
    envs = HostEnvs(partial(Faulty, "nan_observation", at=1), CPU, vec, 1)
    try:
        envs.reset([0])
        with pytest.raises(TrainingError, match="Sub-env 0 gave a non-finite observation"):
            envs.step(torch.zeros(1, 1, 1))
    finally:
        envs.close()
