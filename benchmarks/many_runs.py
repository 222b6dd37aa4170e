"""`hydra/launcher=batched` on one pinned core: python -m benchmarks.many_runs [PART ...]

| Part | Measures |
|---|---|
| ppo, sac | The total speed of 32 seeds, beside Rejax under `vmap` and RLtools. Compiling is left out |
| command | A whole sweep of 32 seeds, beside the default launcher at commit 5dae28a |
| growth | The time and memory of 128 members, over those of 16 |
| returns | The final returns of 32 seeds in a batch, beside those of the default launcher |
"""

import operator
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from scipy import stats

from benchmarks import fastest
from benchmarks.common import ROOT, checkout, compare, in_turns, show
from benchmarks.scores import Case, final_scores
from benchmarks.turns import manyfold, trained_in_turns

SEEDS, BEFORE = 32, "5dae28a"
BATCHED = "hydra/launcher=batched"


def beside_a_peer(name: str, steps_a_seed: int, target: float) -> None:
    """RLtools has no batches. It trains seeds one after another, so its total speed is that of one."""
    task = fastest.TASKS[name]
    theirs = task.theirs | {"seeds": SEEDS} if task.peer.startswith("rejax") else task.theirs
    ours = partial(manyfold, f"{task.ours} compile=true", seeds=SEEDS)
    makers = {task.peer: partial(fastest.peer, task.peer, theirs), "ours": ours}
    samples, _ = trained_in_turns(makers, SEEDS * steps_a_seed, fastest.TURNS)
    show(f"{SEEDS} seeds of {name}", samples, "steps a second")
    compare(f"over {task.peer}", samples["ours"], samples[task.peer], target)


def whole_sweep(root: Path, seeds: int, *overrides: str) -> tuple[float, float]:
    """The seconds, from an empty cache and with W&B offline, and the largest process's peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(root / "train.py"), "-m", "env=pendulum", "vec=gpu", "device=cpu"]
        command += [f"seed=range({seeds})", f"hydra.sweep.dir={folder}/sweep", *overrides]
        settings = os.environ | {"MANYFOLD_CACHE": f"{folder}/cache", "PYTHONPATH": str(root)}
        began, output = time.perf_counter(), Path(folder, "output")
        with output.open("w") as file:
            child = subprocess.Popen(command, cwd=folder, env=settings, stdout=file, stderr=file)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(output.read_text())
        return time.perf_counter() - began, usage.ru_maxrss / 1024


def command() -> None:
    with checkout(BEFORE) as before:
        contenders = {BEFORE: lambda: whole_sweep(before, SEEDS)[0]}
        samples = in_turns(contenders | {"batched": lambda: whole_sweep(ROOT, SEEDS, BATCHED)[0]}, 2)
    show(f"The whole command for {SEEDS} seeds", samples, "seconds")
    compare(f"speed over {BEFORE}", samples[BEFORE], samples["batched"], 3)


def growth() -> None:
    """The runs are short, which gives the launcher's own costs more weight."""
    peaks: dict[str, list[float]] = {"16": [], "128": []}

    def seconds(seeds: str) -> float:
        taken, peak = whole_sweep(ROOT, int(seeds), BATCHED, "total_steps=20000", "eval.max_steps=20")
        peaks[seeds].append(peak)
        return taken

    times = in_turns({seeds: partial(seconds, seeds) for seeds in peaks}, 2)
    for samples, unit in (times, "seconds"), (peaks, "MiB"):
        show("Members", samples, unit)
        compare("8 batches of 16 over one of 128", [8 * each for each in samples["16"]], samples["128"], 1)


def returns() -> None:
    """The runs end while they still learn, where seeds differ most."""
    for overrides in (
        "env=pendulum vec=gpu total_steps=100000",
        "env=pendulum agent=sac total_steps=4000",
        "env=cartpole agent=dqn total_steps=10000",
    ):
        case, samples = Case(f"{overrides} compile=true", seeds=range(SEEDS)), {}
        for launcher in "basic", "batched":
            with tempfile.TemporaryDirectory() as folder:
                samples[launcher] = [score for score, _ in final_scores(case, folder, launcher)]
        show(overrides, samples, "final return")
        equal, test = sum(map(operator.eq, *samples.values())), stats.ks_2samp(*samples.values())
        print(f"  {equal} seeds have equal returns. Kolmogorov-Smirnov: p = {test.pvalue:.2f}", flush=True)


PARTS = {
    "ppo": partial(beside_a_peer, "ppo-4-batched", 8000, 1.3),
    "sac": partial(beside_a_peer, "sac-64", 200, 1.2),
    "command": command,
    "growth": growth,
    "returns": returns,
}


def main(parts: list[str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
