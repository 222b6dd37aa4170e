"""The time and memory that a dataset of HalfCheetah's spaces adds to a command that makes one update."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.common import command
from rl.datasets.files import write_dataset

_SPACES = spaces.Box(-np.inf, np.inf, (17,), np.float64), spaces.Box(-1, 1, (6,))
_STEP_BYTES = 17 * 8 + 6 * 4 + 8 + 2  # As Minari stores a step.
_LENGTH, _COUNTS, _TURNS = 1000, (1, 101, 1001), 3


def episodes(count: int) -> Iterator[dict[str, Any]]:
    generator = np.random.default_rng(0)
    for _ in range(count):
        yield {
            "observations": generator.normal(size=(_LENGTH + 1, 17)),
            "actions": generator.uniform(-1, 1, (_LENGTH, 6)).astype(np.float32),
            "rewards": generator.normal(size=_LENGTH),
            "terminations": np.zeros(_LENGTH, bool),
            "truncations": np.arange(_LENGTH) == _LENGTH - 1,
        }


def cost(dataset: Path) -> np.ndarray:
    """A whole command's seconds, CPU seconds and peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = "agent=iql", f"dataset={dataset}", "total_steps=1", "eval.episodes=0", "compile=false"
        began, process = (
            time.perf_counter(),
            subprocess.Popen(command(folder, *overrides), stdout=subprocess.DEVNULL),
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert not process.returncode
        return np.array(
            [time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024]
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        datasets = [Path(folder, f"of-{count}") for count in _COUNTS]
        for dataset, count in zip(datasets, _COUNTS, strict=True):
            write_dataset(dataset, _SPACES, None, episodes(count), {})
        costs = np.array([[cost(dataset) for dataset in datasets] for _ in range(_TURNS)])
    for place, count in enumerate(_COUNTS[1:], 1):
        steps, added = (count - _COUNTS[0]) * _LENGTH, (costs[:, place] - costs[:, 0]).T
        print(f"{steps:,} more steps add (median, lowest to highest)")
        units = {"seconds": 1, "CPU seconds": 1, "times their raw bytes": steps * _STEP_BYTES}
        for (unit, size), figures in zip(units.items(), added, strict=True):
            low, median, high = (pick(figures / size) for pick in (min, statistics.median, max))
            print(f"  {median:6.2f} {unit:24}{low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
