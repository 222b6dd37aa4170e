"""Whole sweeps of ten seeds, 30,000 PPO steps on CartPole each: two jobs at a time, and in sequence."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.common import ROOT, compare, in_turns, show

SWEEP = (
    sys.executable,
    str(ROOT / "train.py"),
    "-m",
    "env=cartpole",
    "total_steps=30000",
    "logger=none",
    "compile=false",
)


def seconds(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([*SWEEP, f"hydra.sweep.dir={folder}", *overrides], check=True, capture_output=True)
        return time.perf_counter() - began


def halves() -> float:
    """What the machine allows: two commands side by side, with no launcher between them."""
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(seconds, ["seed=range(5)", "seed=range(5,10)"]))


if __name__ == "__main__":
    whole = partial(seconds, "seed=range(10)")
    parallel = partial(whole, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    samples = in_turns({"in sequence": whole, "two at a time": parallel, "two commands": halves}, 3)
    show("Ten seeds", samples, "seconds")
    compare("speed of two at a time", samples["in sequence"], samples["two at a time"], 1 / 0.6)
    compare("speed of two commands", samples["in sequence"], samples["two commands"])
