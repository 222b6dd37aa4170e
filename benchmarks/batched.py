"""The batched torch CartPole beside Gymnasium's NumPy one, which has one thread, at 4,096 envs."""

import itertools
from collections.abc import Callable
from functools import partial

import gymnasium
import torch

from benchmarks.common import compare, in_turns, rate, show
from rl.compile.accelerator import Accelerator
from rl.envs.classic import CartPole
from rl.vec.device.autoreset import AutoresetEnvs

COUNT = 4096


def ours(actions: torch.Tensor, compiled: bool) -> Callable[[], float]:
    envs, batches = (
        AutoresetEnvs(CartPole(), COUNT, torch.device("cpu"), False),
        itertools.cycle(actions.unsqueeze(-1)),
    )
    envs.accelerate(Accelerator(compiled))
    envs.reset([0])

    @torch.no_grad()
    def measure() -> float:
        torch.set_num_threads(1)
        return rate(lambda: envs.step(next(batches)), COUNT)

    return measure


def theirs(actions: torch.Tensor) -> Callable[[], float]:
    envs, batches = (
        gymnasium.make_vec("CartPole-v1", COUNT, "vector_entry_point"),
        itertools.cycle(actions.numpy()),
    )
    envs.reset(seed=0)
    return partial(rate, lambda: envs.step(next(batches)), COUNT)


if __name__ == "__main__":
    actions = torch.randint(2, (101, COUNT))
    contenders = {"eager": ours(actions, False), "compiled": ours(actions, True)}
    samples = in_turns({"Gymnasium": theirs(actions)} | contenders, 15)
    show("CartPole x4,096", samples, "steps a second")
    for name in contenders:
        compare(f"{name} over Gymnasium", samples[name], samples["Gymnasium"], 1)
