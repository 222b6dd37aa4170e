"""The trial for running statistics never lets a wrapper write its synthetic steps anywhere."""

import contextlib
import csv
import logging
import queue
import sys
from pathlib import Path

import gymnasium
import pytest

from rl.envs.checks.statistics_trial import running_in


class Recorder(gymnasium.Wrapper):
    def __init__(self, record):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.record = record

    def step(self, action):
        self.last = self.env.step(action)
        self.record(self.last[1])
        return self.last


@pytest.mark.parametrize("way", ["new", "open", "print", "csv", "log", "queue", "caught"])
def test_a_recorder_records_nothing(way, tmp_path, capsys):
    path, waiting, logger, hook = (
        Path(tmp_path, "steps"),
        queue.Queue(),
        logging.Logger("steps"),
        sys.getprofile(),
    )

    def caught(reward):
        with contextlib.suppress(BaseException):
            file.write(str(reward))

    with path.open("w") as file:
        logger.addHandler(logging.StreamHandler(file))
        rows = csv.writer(file)
        record = {
            "new": lambda reward: path.write_text(str(reward)),
            "open": lambda reward: file.write(str(reward)),
            "print": lambda reward: (print(reward), print(reward, file=file)),
            "csv": lambda reward: rows.writerow([reward]),
            "log": lambda reward: logger.warning(reward),
            "queue": lambda reward: waiting.put(reward),
            "caught": caught,
        }[way]
        assert running_in(Recorder(record)) is None
    assert (path.read_text(), waiting.qsize(), capsys.readouterr().out) == ("", 0, "")
    assert sys.getprofile() is hook
