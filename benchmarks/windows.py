"""Sampling windows beside single rows, for each row that a batch holds, at two capacities."""

from functools import partial

import torch
from gymnasium.spaces import Box

from benchmarks.common import compare, in_turns, rate, show
from benchmarks.replay import NEEDS, OBSERVATION, filled
from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer

SMALL, WINDOWS, LENGTH = 2**17, 32, 16

if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = NEEDS._replace(batch_size=WINDOWS * LENGTH)
    windows = NEEDS._replace(batch_size=WINDOWS, window=LENGTH)
    cases = {"rows": (rows, SMALL), "windows": (windows, SMALL), "windows, 10x": (windows, 10 * SMALL)}
    for kind in (UniformBuffer, PrioritizedBuffer):
        buffers = {
            name: filled(Box(-1, 1, (OBSERVATION,)), 4, size, kind, needs)
            for name, (needs, size) in cases.items()
        }
        samples = in_turns({n: partial(rate, b.sample, WINDOWS * LENGTH) for n, b in buffers.items()}, 21)
        show(kind.__name__, samples, "rows a second")
        compare("Windows over single rows", samples["windows"], samples["rows"], 1 / 1.5)
        compare("Ten times the capacity", samples["windows, 10x"], samples["windows"], 1 / 1.5)
