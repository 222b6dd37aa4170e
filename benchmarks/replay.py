"""Prioritized replay beside cpprb: sample 256 of 2^20 transitions, and write their priorities back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium.spaces import Box

from benchmarks.common import compare, in_turns, rate, show
from rl.buffers.prioritized import PrioritizedBuffer
from rl.compile.accelerator import Accelerator, as_block
from rl.core.agent import Needs, Progress
from rl.core.spec import EnvSpec

SIZE, BATCH, OBSERVATION, ACTION = 2**20, 256, 17, 6  # HalfCheetah's shapes.
NEEDS = Needs(False, 1, 1, BATCH, 1, 0.99)


def filled(
    observations: Box, num_envs: int, capacity: int, kind: type = PrioritizedBuffer, needs: Needs = NEEDS
) -> Any:
    spec = EnvSpec(observations, Box(-1, 1, (ACTION,)), num_envs)
    buffer = kind(spec, needs, torch.device("cpu"), 0, capacity)
    steps = capacity // num_envs // 256
    shape = (steps + 1, num_envs, 1)
    rows = {
        "observation": torch.from_numpy(observations.sample()).expand(*shape, *observations.shape),
        "actions": torch.rand(*shape, ACTION),
        "rewards": torch.rand(shape),
        **dict.fromkeys(("first", "terminated"), torch.zeros(shape, dtype=torch.bool)),
    }
    for _ in range(257):
        buffer.add(rows, Progress(steps * num_envs, 0, 0))
    return buffer


def ours(num_envs: int, compiles: bool = True) -> Callable[[], float]:
    buffer, errors = filled(Box(-1, 1, (OBSERVATION,)), num_envs, SIZE), torch.rand(BATCH, 1)

    def replay() -> Any:
        batch, slots = buffer.sample()
        buffer.update_priorities(slots, errors)
        return batch

    return partial(rate, as_block(Accelerator(compiles), replay))


def theirs() -> Callable[[], float]:
    import cpprb

    sizes = {"obs": OBSERVATION, "next_obs": OBSERVATION, "act": ACTION, "rew": 1, "done": 1}
    buffer = cpprb.PrioritizedReplayBuffer(SIZE, {name: {"shape": n} for name, n in sizes.items()}, alpha=0.6)
    random = np.random.default_rng(0)
    buffer.add(**{name: random.random((SIZE, n), np.float32) for name, n in sizes.items()})
    errors = random.random(BATCH, np.float32)
    return partial(rate, lambda: buffer.update_priorities(buffer.sample(BATCH, beta=0.4)["indexes"], errors))


def memory() -> None:
    image, capacity = Box(0, 255, (84, 84), np.uint8), 2**17
    before = psutil.Process().memory_info().rss
    buffer = filled(image, 4, capacity)
    ratio = (psutil.Process().memory_info().rss - before) / (capacity * 84 * 84)
    print(f"\n{buffer.ring.size:,} frames of 84x84: {ratio:.3f}x their raw bytes; target: at most 1.15")


if __name__ == "__main__":
    torch.set_num_threads(1)
    contenders = {"cpprb": theirs(), "4 sub-envs": ours(4), "1,024 sub-envs": ours(1024)}
    samples = in_turns(contenders | {"4 sub-envs, eagerly": ours(4, compiles=False)}, 21)
    show("Sample and write back", samples, "batches a second")
    compare("Manyfold over cpprb", samples["4 sub-envs"], samples["cpprb"], 2)
    compare("Eagerly over cpprb", samples["4 sub-envs, eagerly"], samples["cpprb"])
    compare("1,024 sub-envs over 4", samples["1,024 sub-envs"], samples["4 sub-envs"], 1 / 1.5)
    memory()
