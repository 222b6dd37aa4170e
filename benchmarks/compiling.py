"""What compiling costs: seconds from an empty cache and on a second start, and the peak memory."""

import os
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import train
from benchmarks.fastest import TASKS


def measured(overrides: str, cache: str) -> tuple[float, float]:
    os.environ["MANYFOLD_CACHE"] = cache
    _, rows = train(*overrides.split(), "compile=true", "eval.episodes=1", "eval.max_steps=1")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return max(row.get("time/compiling", 0) for row in rows), peak


def main() -> None:
    for name, steps in (("sac-64", 1000), ("ppo-gymnasium", 4000), ("ppo-1024-batched", 40_000)):
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            cold, *warm = pool.map(measured, [f"{TASKS[name].ours} total_steps={steps}"] * 4, [cache] * 4)
        seconds = [each[0] for each in warm]
        print(
            f"{name}: {cold[0]:.1f} s cold, {statistics.median(seconds):.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f}) on later starts (target 1.5); {warm[0][1]:.0f} MiB at the peak"
        )


if __name__ == "__main__":
    main()
