import pytest

import rl
from tests.commands import QUICK, SMALL


class Watcher(rl.Callback):
    def __init__(self):
        self.steps = []

    def on_round(self, run):
        self.run = run
        self.steps.append(run.env_steps)


@pytest.mark.slow
def test_a_callback_sees_the_env_steps_grow_and_keeps_the_last():
    watcher = Watcher()
    rl.fit(*QUICK, *SMALL["ppo"], "total_steps=192", "eval.max_steps=2", callbacks=[watcher], folder="run")
    assert watcher.steps == [64, 128, 192]
    assert watcher.run.env_steps == 192
