"""What a user waits for around training: --help, the first env step, and the exit."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ROOT, show

TARGETS = {"--help": 1.0, "until the first env step": 5.0}


def timed(*arguments: str) -> float:
    began, offline = time.time(), {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, str(ROOT / "train.py"), *arguments]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | offline)
    return time.time() - began


def headline() -> dict[str, float]:
    """config.yaml is written once the envs have been reset, just before the first step."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        whole = timed("env=pendulum", "vec=subproc", "vec.num_envs=4", f"hydra.run.dir={folder}")
        training = json.loads(Path(folder, "summary.json").read_text())["train_seconds"]
        start, end = (Path(folder, name).stat().st_mtime - began for name in ("config.yaml", "summary.json"))
    rest = {"evaluating and saving": end - start - training, "exiting": whole - end}
    return {"until the first env step": start, "training": training, **rest, "the whole command": whole}


if __name__ == "__main__":
    turns = [{"--help": timed("--help"), **headline()} for _ in range(3)]
    samples = {name: [turn[name] for turn in turns] for name in turns[0]}
    show("The headline command, with W&B offline", samples, "seconds")
    for name, target in TARGETS.items():
        met = statistics.median(samples[name]) <= target
        print(f"  {name}: target {target:g} s: {'met' if met else 'MISSED'}")
