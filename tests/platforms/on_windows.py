"""Checks that run inside Windows Python, which has no pytest: python -m tests.platforms.on_windows NAME"""

import contextlib
import ctypes
import re
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from rl.system.process import end_children
from rl.system.remote import Remote, answers
from rl.vec import make_vec
from tests.probes import Clock, Faulty
from tests.system.stuck import LARGE, Echo, Wordy, pipe_threads, stop


@contextlib.contextmanager
def raises(pattern):
    try:
        yield
    except Exception as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"Nothing like {pattern!r} was raised.")


def a_dead_env_process_is_named():
    with make_vec([Clock, partial(Faulty, "exit", 1)], backend="subproc", num_processes=2) as envs:
        envs.reset()
        with raises("Sub-env 1 died.*exit code 7"):
            envs.step(np.zeros((2, 1), np.float32))


def a_stopped_env_process_is_named_and_replaced():
    with make_vec(Wordy, 2, "subproc", num_processes=2, timeout=3, max_restarts=1) as envs:
        envs.reset()
        stop(envs.call("pid")[1])
        assert envs.step(("a" * 100_000,) * 2)[3].tolist() == [False, True]
        stop(envs.call("pid")[1])
        with raises("Sub-env 1 hung: it timed out in set_attr"):
            envs.set_attr("length", LARGE)


def a_stopped_helper_is_named():
    helper = Remote("The echo", Echo)
    helper.ask("large")
    assert helper.has_answered(60)
    stop(helper.process.pid)
    assert helper.answer(5) == LARGE  # Half an answer cannot happen here.
    helper.ask("echo", LARGE)
    with raises("The echo hung"):
        answers([helper], 1, [[0]])
    end_children([helper.process], grace=0.1)
    time.sleep(1)
    assert not pipe_threads()


def envs_are_closed():
    class Marks(Clock):
        def close(self):
            Path("closed").touch()

    make_vec(Marks, 1, "subproc").close()
    assert Path("closed").exists()


def more_children_than_one_wait_takes():
    helpers = [Remote(f"Worker {index}", partial(list, [index])) for index in range(65)]
    for helper in helpers:
        helper.ask("copy")
    assert answers(helpers, 300, [[0]] * 65) == [[index] for index in range(65)]
    for helper in helpers:
        helper.process.end()


def a_checkpoint_in_use_is_replaced_and_dropped():
    from rl.runs.checkpoints import Checkpoints

    checkpoints, large = Checkpoints(Path()), np.arange(5_000_000)
    checkpoints.save(1, {"part": large}, keep=1)
    loaded = checkpoints.load()["part"]
    assert isinstance(loaded, np.memmap)
    checkpoints.save(1, {"part": 0}, keep=1)
    checkpoints.save(2, {"part": 0}, keep=1)
    assert checkpoints.steps() == [2]
    assert np.array_equal(loaded, large)

    # As rl.evaluate or a virus scanner would, while the run goes on.
    with open("checkpoints/step-000000000002.ckpt", "rb"):
        checkpoints.save(3, {"part": 0}, keep=1)
    checkpoints.save(4, {"part": 0}, keep=1)
    assert checkpoints.steps() == [4]
    checkpoints.save_best({"part": 1})
    with open("checkpoints/best.ckpt", "rb") as reader:
        threading.Timer(1, reader.close).start()
        checkpoints.save_best({"part": 2})
    assert checkpoints.load("best")["part"] == 2


def hang_with_a_family():
    """An env that has started a process of its own, and is stuck holding the GIL."""

    class Stuck(Clock):
        def reset(self, **_):
            sleeper = "import time; open('stuck', 'w').close(); time.sleep(600)"
            subprocess.Popen([sys.executable, "-c", sleeper])
            ctypes.PyDLL("kernel32").Sleep(600_000)

    make_vec(Stuck, 1, "subproc").reset()


if __name__ == "__main__":
    assert sys.platform == "win32"
    globals()[sys.argv[1]]()
