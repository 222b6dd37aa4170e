"""The batched simple_spread beside mpe2's, both on one core, with observations, rewards and resets."""

import itertools
from functools import partial

import torch

from benchmarks.common import compare, in_turns, rate, show
from rl.envs.mpe import make_mpe
from rl.envs.spread import SimpleSpread
from rl.vec.device.autoreset import AutoresetEnvs

COUNT = 4096


def main() -> None:
    torch.set_num_threads(1)
    actions = torch.randint(5, (101, COUNT, 3))
    ours, batches = AutoresetEnvs(SimpleSpread(), COUNT, torch.device("cpu"), True), itertools.cycle(actions)
    theirs, singles = make_mpe(), itertools.cycle(actions[:, 0].tolist())
    ours.reset([0])
    theirs.reset(seed=0)

    def step_mpe2() -> None:
        theirs.step(dict(zip(theirs.agents, next(singles), strict=True)))
        if not theirs.agents:
            theirs.reset()

    real = COUNT * 25 // 26  # Our 26th step only resets.
    samples = in_turns(
        {"mpe2": partial(rate, step_mpe2), "batched": partial(rate, lambda: ours.step(next(batches)), real)},
        15,
    )
    show(f"simple_spread, ours x{COUNT:,} and eager", samples, "steps a second")
    compare("batched over mpe2", samples["batched"], samples["mpe2"], 100)


if __name__ == "__main__":
    main()
