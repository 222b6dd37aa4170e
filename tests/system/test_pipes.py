"""A helper that stops reading or writing, with real stopped processes."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from rl.core.errors import TrainingError
from rl.system.process import Child, end_children
from rl.system.remote import Remote, answers
from tests.commands import until
from tests.system.stuck import LARGE, Echo, pipe_threads, stop

STILL = [[0]]


@pytest.fixture
def helper():
    helper = Remote("The echo", Echo)
    helper.ask("echo", 1)
    assert helper.answer(60) == 1
    yield helper
    helper.process.end()
    until(lambda: not pipe_threads(), 10)


def test_a_large_request_to_a_stopped_helper_names_it_and_the_setting(helper):
    stop(helper.process.pid)
    helper.ask("echo", LARGE)
    with pytest.raises(TrainingError, match=r"The echo hung.* 0\.2 s.*raise eval\.timeout"):
        answers([helper], 0.2, STILL, key="eval.timeout")
    end_children([helper.process], grace=0.1)  # Which sends into the full pipe.
    assert helper.process.exit_code == -signal.SIGKILL


def test_half_an_answer_names_the_helper(helper):
    helper.ask("large")
    assert helper.has_answered(60)
    stop(helper.process.pid)
    with pytest.raises(TrainingError, match=r"The echo hung.*raise worker_timeout"):
        answers([helper], 0.2, STILL)


def test_a_death_half_way_through_an_answer_is_found_while_a_fork_holds_the_pipe():
    def forking():
        if not os.fork():
            time.sleep(600)
        return Echo()

    helper = Remote("The echo", forking)
    try:
        helper.ask("large")
        assert helper.has_answered(60)
        os.kill(helper.process.pid, signal.SIGKILL)
        with pytest.raises(TrainingError, match="The echo was killed by SIGKILL"):
            helper.answer()
    finally:
        helper.process.end()


def test_a_helper_that_stops_before_it_reads_anything_is_named(monkeypatch):
    Path("sitecustomize.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    helper = Remote("Worker 3", partial(len, LARGE))
    try:
        helper.ask("anything")
        with pytest.raises(TrainingError, match="Worker 3 hung"):
            answers([helper], 0.2, STILL)
    finally:
        helper.process.end()


def test_all_that_was_sent_to_a_stopped_child_arrives_in_order_once_it_goes_on():
    def record(channel):
        with open("received", "wb") as file:
            while True:
                file.write(channel.receive())

    messages = [os.urandom(size) for size in (*[100] * 1000, 1 << 20, 1, 1 << 16, 1)]
    child = Child("recorder", record)
    stop(child.pid)
    for message in messages:
        child.channel.send(message)
    child.hang_up()
    os.kill(child.pid, signal.SIGCONT)
    child.end(grace=60)
    assert child.exit_code == 0
    assert Path("received").read_bytes() == b"".join(messages)
