"""What a user waits for around training: --help, the first env step, and the exit.

`python -m benchmarks.startup COMMIT` also times that commit's headline command, in turns with this one's.
"""

import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ROOT, Samples, checkout, compare, show

TURNS, WHOLE = 3, "the whole command"
TARGETS = {"--help": 1.0, "until the first env step": 5.0}
SPEEDUPS = {"an empty cache": 1.3, "a full cache": 1.5}  # Over commit 5dae28a.


def timed(root: Path, *arguments: str, **variables: str) -> float:
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(root)}
    began, command = time.time(), [sys.executable, "train.py", *arguments]
    subprocess.run(command, cwd=root, check=True, capture_output=True, env=os.environ | variables)
    return time.time() - began


def headline(root: Path, cache: str) -> dict[str, float]:
    """config.yaml is written once the envs have been reset, just before the first step."""
    with tempfile.TemporaryDirectory() as folder:
        began, overrides = time.time(), ("env=pendulum", "vec=subproc", "vec.num_envs=4")
        whole = timed(root, *overrides, f"hydra.run.dir={folder}", MANYFOLD_CACHE=cache)
        training = json.loads(Path(folder, "summary.json").read_text())["train_seconds"]
        start, end = (Path(folder, name).stat().st_mtime - began for name in ("config.yaml", "summary.json"))
    rest = {"evaluating and saving": end - start - training, "exiting": whole - end}
    return {"until the first env step": start, "training": training, **rest, WHOLE: whole}


def main(*commits: str) -> None:
    samples: dict[tuple[str, str], Samples] = {}
    with contextlib.ExitStack() as stack:
        roots = {"this checkout": ROOT} | {each: stack.enter_context(checkout(each)) for each in commits}
        for root in roots.values():  # As after any first command.
            compileall.compile_dir(root / "rl", quiet=1)
        for turn in range(TURNS):
            for name in list(roots)[:: -1 if turn % 2 else 1]:
                with tempfile.TemporaryDirectory() as cache:
                    for state in SPEEDUPS:
                        for part, seconds in headline(roots[name], cache).items():
                            samples.setdefault((name, state), {}).setdefault(part, []).append(seconds)
    usual = samples["this checkout", "a full cache"]
    usual["--help"] = [timed(ROOT, "--help") for _ in range(TURNS)]
    for (name, state), parts in samples.items():
        show(f"The headline command of {name}, from {state}, with W&B offline", parts, "seconds")
    print()
    for name, target in TARGETS.items():
        met = statistics.median(usual[name]) <= target
        print(f"  {name}: target {target:g} s: {'met' if met else 'MISSED'}")
    for commit in commits:
        for state, target in SPEEDUPS.items():
            theirs, ours = (samples[name, state][WHOLE] for name in (commit, "this checkout"))
            compare(f"Speed over {commit}, from {state}", theirs, ours, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
