"""Children that stop, on any system. Light to import, as each child does."""

import os
import threading
import time

import psutil
from gymnasium import spaces

from tests.probes import Clock

LARGE = bytes(1 << 22)  # Far more than a pipe holds.


def stop(pid):
    process = psutil.Process(pid)
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED and not psutil.WINDOWS:
        time.sleep(0.01)


def pipe_threads():
    return [thread for thread in threading.enumerate() if thread.name == "manyfold-pipe"]


class Echo:
    def echo(self, value):
        return value

    def large(self):
        return LARGE

    def close(self):
        pass


class Wordy(Clock):
    """Its actions and infos fit no array, so they take the pipe."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Text(len(LARGE), charset="a")

    def pid(self):
        return os.getpid()

    def step(self, action):
        return *super().step(action)[:4], {"text": LARGE}
