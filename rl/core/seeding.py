"""Every random stream of a run, drawn from its one seed."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np


class Role(IntEnum):
    """Who uses a stream. The numbers decide every run's results, so they never change."""

    TRAIN_ENV = 0
    EVAL_ENV = 1
    LEARNER = 2
    ACTING = 3
    BUFFER = 4
    RESTART = 5
    TEST_ENV = 6  # For `rl.evaluate`. The best policy was picked on EVAL_ENV's episodes.
    SEARCH = 7
    GLOBAL_STREAMS = 8  # An env's copy of Python's, NumPy's and torch's streams, derived from its seed.
    WORKER = 9  # A worker's global streams.
    EVAL_NOISE = 10  # A stochastic evaluation's actions, derived from the episode's seed.
    FORK = 11  # The seed of a fork's new streams, by the env step of the fork.
    DATASET = 20  # Sampling from a dataset.
    RECORDING = 21  # The episodes of `rl.record`.


def derived_seed(seed: int, role: Role, index: int = 0) -> int:
    """A seed that is independent across run seeds, roles and indices.

    It has 31 bits because simulators hand it to C code that takes an `int`.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(int(role), index))
    return int(sequence.generate_state(1)[0] >> 1)


def derived_seeds(seed: int, role: Role, indices: Iterable[int]) -> list[int]:
    return [derived_seed(seed, role, index) for index in indices]
