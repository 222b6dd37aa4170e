"""Taking turns, and reporting ratios with their spread."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Samples = dict[str, list[float]]


def in_turns(contenders: Mapping[str, Callable[[], float]], turns: int) -> Samples:
    """Each contender's figures. Every turn runs all, so a slow spell of the machine hits all alike."""
    samples: Samples = {name: [] for name in contenders}
    for turn in range(turns):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name]())
    return samples


def rate(work: Callable[[], object], units: int = 1, seconds: float = 0.25) -> float:
    """Units a second, where each call does `units`."""
    for _ in range(5):
        work()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        work()
        calls += 1
    return calls * units / elapsed


def best(samples: Samples, *prefixes: str) -> list[float]:
    """The figures of the contender with the highest median among those so named."""
    return max((s for name, s in samples.items() if name.startswith(prefixes)), key=statistics.median)


def show(title: str, samples: Samples, unit: str) -> None:
    print(f"\n{title} ({unit}: median, lowest to highest)")
    for name, figures in samples.items():
        print(f"  {name:44}{statistics.median(figures):14,.1f}   {min(figures):,.1f} to {max(figures):,.1f}")


def quartiles(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Of the ratio within each turn."""
    return statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], method="inclusive")


def compare(label: str, ours: Sequence[float], theirs: Sequence[float], target: float | None = None) -> None:
    low, median, high = quartiles(ours, theirs)
    verdict = "" if target is None else f"   target {target:.3g}x: {'met' if median >= target else 'MISSED'}"
    print(f"  {label}: {median:.2f}x (quartiles {low:.2f} to {high:.2f}){verdict}", flush=True)


@contextlib.contextmanager
def checkout(commit: str) -> Iterator[Path]:
    """A temporary folder with that commit's files."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


def command(folder: str, *overrides: str) -> list[str]:
    """A sweep's overrides end with -m."""
    key = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    return [sys.executable, str(ROOT / "train.py"), "logger=none", f"{key}={folder}", *overrides]


def finish(arguments: Sequence[str]) -> None:
    """Runs a command quietly, and exits with its message if it fails."""
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def results(folder: Path) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """A run's summary and rows."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return json.loads((folder / "summary.json").read_text()), list(rows)


def train(*overrides: str) -> tuple[dict[str, Any], list[dict[str, float]]]:
    with tempfile.TemporaryDirectory() as folder:
        finish(command(folder, *overrides))
        return results(Path(folder))


def seconds_to(score: float, *overrides: str) -> float:
    """Training time until an evaluation first gives that return, compiling left out."""
    compiling = 0.0
    for row in train(*overrides)[1]:
        compiling = row.get("time/compiling", compiling)
        if row.get("eval/return", score - 1) >= score:
            return row["train_seconds"] - compiling
    return float("inf")
