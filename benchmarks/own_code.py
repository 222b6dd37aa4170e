"""What ordinary PyTorch costs: a plain network beside the shipped MLP.

The work is that of `benchmarks.throughput`, on one thread. Arguments pick the cases that contain them.
"""

import itertools
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.common import compare, show
from benchmarks.throughput import TASKS
from benchmarks.turns import manyfold, trained_in_turns

TURNS = 21


def sequential(inputs: int, outputs: int, hidden: Sequence[int], activation: str) -> Any:
    from torch import nn

    layers = []
    for fan_in, fan_out in itertools.pairwise([inputs, *hidden, outputs]):
        layers += [nn.Linear(fan_in, fan_out), {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]()]
    return nn.Sequential(*layers[:-1])


def main(wanted: list[str]) -> None:
    for (name, task), mode in itertools.product(TASKS.items(), ("eager", "compiled")):
        if wanted and not any(text in f"{name}-{mode}" for text in wanted):
            continue
        overrides = f"{task.overrides} compile={mode == 'compiled'}"
        makers = {
            "The shipped MLP": partial(manyfold, overrides),
            "nn.Sequential": partial(manyfold, f"{overrides} net._target_=benchmarks.own_code.sequential"),
        }
        samples, _ = trained_in_turns(makers, task.turn_steps, TURNS)
        show(f"{name}-{mode}", samples, "steps a second")
        compare(
            "nn.Sequential over the shipped MLP", samples["nn.Sequential"], samples["The shipped MLP"], 0.8
        )


if __name__ == "__main__":
    main(sys.argv[1:])
