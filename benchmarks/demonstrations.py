"""The env steps that SAC needs in the sparse U-maze without hindsight, with 20 demonstrations and with none.

The demonstrations come from SAC with hindsight. That run and its dataset stay in `--folder`.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import rl
from benchmarks.common import ROOT, command
from rl.core.callback import Callback, RunView

GOOD = 0.9  # The share of evaluation episodes that end at the goal.
_TASK = "env=point_maze", "agent=sac", "compile=true"
_SETTINGS = "agent.learning_rate_schedule=constant eval.every=5000 eval.episodes=20 checkpoint.every=0"


class _StopWhenGood(Callback):
    steps = math.inf

    def on_evaluation(self, run: RunView, scores: dict[str, float]) -> None:
        if scores["eval/success_rate"] >= GOOD:
            self.steps = min(self.steps, run.env_steps)
            run.stop()


def steps_to_succeed(*overrides: str) -> float:
    """Infinite if `total_steps` are too few."""
    with tempfile.TemporaryDirectory() as folder:
        chosen, stop = (*_TASK, *_SETTINGS.split(), "logger=none", *overrides), _StopWhenGood()
        rl.fit(*chosen, callbacks=[stop], folder=Path(folder, "run"))
    return stop.steps


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.demonstrations", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--most-steps", type=int, default=100_000)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/demonstrations")
    options = parser.parse_args()
    expert, data = options.folder / "expert", options.folder / "data"
    if not expert.exists():
        subprocess.run(command(str(expert), *_TASK, "buffer=her", "seed=100", "eval.every=0"), check=True)
    if not data.exists():
        recording = "-m", "rl.record", expert, "--episodes=20", "--stochastic", f"--output={data}"
        subprocess.run([sys.executable, *recording], check=True)
    for name, keys in {"demonstrations": (f"dataset={data}", "dataset_share=0.5"), "no data": ()}.items():
        budget = f"total_steps={options.most_steps}"
        each = [steps_to_succeed(*keys, budget, f"seed={seed}") for seed in options.seeds]
        by_seed = " ".join(f"{steps:,.0f}" for steps in each)
        print(f"With {name}: median {statistics.median(each):,.0f} env steps; by seed {by_seed}", flush=True)


if __name__ == "__main__":
    main()
