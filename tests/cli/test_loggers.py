"""The console's lines, and TensorBoard's times."""

import pytest

from rl.loggers.terminal import Terminal
from tests.commands import SMALL, resume, train


def test_the_console_skips_a_callbacks_row_and_keeps_small_scores(capsys):
    terminal = Terminal(100)
    terminal.begin(0)
    terminal.log({"env_steps": 10, "my/metric": 1})
    terminal.log({"env_steps": 20, "train/episodes": 4, "train/return": 0.0017})
    terminal.log({"env_steps": 20, "eval/return": -2e-5, "eval/cut_episodes": 3})
    training, evaluation = capsys.readouterr().out.splitlines()
    assert training.startswith("step 20 of 100: return 0.0017, ")
    assert evaluation == "step 20: eval return -2e-05 (3 cut off)"


@pytest.mark.slow
def test_tensorboards_earlier_rows_keep_their_times_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def times():
        return [event.wall_time for event in EventAccumulator("run/tensorboard").Reload().Scalars("seconds")]

    train("run", *SMALL["ppo"], "total_steps=128", "log.every=50", "eval.max_steps=5", "logger=tensorboard")
    for total_steps in (256, 384):
        before = times()
        resume("run", f"total_steps={total_steps}")
        assert times()[: len(before)] == before
        assert min(times()[len(before) :]) > max(before)
