"""A run that has ended gives its memory back at once, without waiting for the garbage collector."""

import contextlib
import gc
import weakref

import pytest

import rl
from rl.agents.dqn import DQN
from tests.commands import QUICK, SMALL, refusal, slow, sweep

TINY = (*QUICK, *SMALL["dqn"], "total_steps=100", "eval.max_steps=2")


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


class Keeping(rl.Callback):
    def __init__(self, fails):
        self.fails = fails

    def on_start(self, run):
        self.run, self.parts = run, [weakref.ref(part) for part in (run.buffer, run.buffer.ring)]

    def on_round(self, run):
        if self.fails:
            raise ZeroDivisionError

    def state_dict(self):
        return {}


class Failing(DQN):
    def learn(self, buffer, progress):
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("fails", "compiles"), [slow(None, False), ("callback", False), slow("agent", False), slow(None, True)]
)
def test_neither_a_callback_nor_an_error_keeps_the_buffer(fails, compiles):
    callback, agent = Keeping(fails == "callback"), Failing if fails == "agent" else None
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext() as caught:
        rl.fit(*TINY, f"compile={compiles}", agent=agent, callbacks=[callback])
    assert [part() for part in callback.parts] == [None, None]
    assert callback.run.env_steps > 0 and isinstance(callback.run.agent, DQN)
    assert not fails or caught.traceback[-1].name in ("on_round", "learn")


BUFFERS = []


class Counting(Keeping):
    def on_start(self, run):
        assert not any(earlier() for earlier in BUFFERS)
        BUFFERS.append(weakref.ref(run.buffer))


@pytest.mark.slow
def test_a_sweeps_job_finds_the_earlier_buffers_gone():
    counting = f"+callbacks.own._target_={__name__}.Counting", "+callbacks.own.fails=true,false"
    assert "1 of 2 jobs did not finish" in refusal(sweep, "sweep", *TINY, *counting)
    assert [earlier() for earlier in BUFFERS] == [None, None]
