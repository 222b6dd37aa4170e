"""What ordinary PyTorch costs: a plain network beside the shipped MLP, and that beside release 0.1.

The work is that of `benchmarks.throughput`, on one thread. Arguments pick the cases that contain them.
"""

import itertools
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import compare, release, show
from benchmarks.throughput import TASKS
from benchmarks.turns import manyfold, trained_in_turns

TURNS = 21


def sequential(inputs: int, outputs: int, hidden: Sequence[int], activation: str) -> Any:
    from torch import nn

    layers = []
    for fan_in, fan_out in itertools.pairwise([inputs, *hidden, outputs]):
        layers += [nn.Linear(fan_in, fan_out), {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]()]
    return nn.Sequential(*layers[:-1])


def main(wanted: list[str], old: Path) -> None:
    for (name, task), mode in itertools.product(TASKS.items(), ("eager", "compiled")):
        if task.algorithm in ("TQC", "CrossQ"):  # The release has neither.
            continue
        if wanted and not any(text in f"{name}-{mode}" for text in wanted):
            continue
        overrides = f"{task.overrides} compile={mode == 'compiled'}"
        makers = {
            "Release 0.1": partial(manyfold, overrides, root=old),
            "The shipped MLP": partial(manyfold, overrides),
            "nn.Sequential": partial(manyfold, f"{overrides} net._target_=benchmarks.own_code.sequential"),
        }
        samples, _ = trained_in_turns(makers, task.turn_steps, TURNS)
        show(f"{name}-{mode}", samples, "steps a second")
        compare(
            "nn.Sequential over the shipped MLP", samples["nn.Sequential"], samples["The shipped MLP"], 0.8
        )
        compare("the shipped MLP over release 0.1", samples["The shipped MLP"], samples["Release 0.1"], 0.95)


if __name__ == "__main__":
    with release() as folder:
        main(sys.argv[1:], folder)
