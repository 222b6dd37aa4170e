"""Whole sweeps of ten seeds, 30,000 PPO steps on CartPole each: two jobs at a time, and in sequence."""

import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.common import ROOT, compare, in_turns, show


def seconds(*launcher: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        sweep = (
            "-m",
            "env=cartpole",
            "total_steps=30000",
            "seed=range(10)",
            "logger=none",
            f"hydra.sweep.dir={folder}",
        )
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, ROOT / "train.py", *sweep, *launcher], check=True, capture_output=True
        )
        return time.perf_counter() - began


if __name__ == "__main__":
    parallel = partial(seconds, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    samples = in_turns({"in sequence": seconds, "two at a time": parallel}, 2)
    show("Ten seeds", samples, "seconds")
    compare("speed of two at a time", samples["in sequence"], samples["two at a time"], 1 / 0.6)
