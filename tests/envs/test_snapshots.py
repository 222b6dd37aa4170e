from functools import partial

import gymnasium
import pytest
import torch
from gymnasium import wrappers

from rl.system.random_streams import restore_generator
from rl.vec.host import HostEnvs
from tests.probes import DriftingWithState
from tests.rollouts import CPU

PENDULUM = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda: wrappers.FrameStackObservation(PENDULUM(), 3), True),
        (lambda: wrappers.NormalizeReward(PENDULUM()), False),
        (lambda: wrappers.TimeLimit(DriftingWithState(9), 5), True),
        (lambda: wrappers.FrameStackObservation(DriftingWithState(5), 3), False),
    ],
)
@pytest.mark.parametrize("steps", [5, 6, 8])
def test_exact_means_exact(make, exact, steps):
    saved, restored = (HostEnvs(make, CPU, "sync", 1) for _ in range(2))
    push = torch.ones(1, 1, 1)
    saved.reset([0])
    for _ in range(steps):
        saved.step(push)
    claimed = restored.restore(saved.state_dict(), [1])
    after = [[envs.step(push) for _ in range(9)] for envs in (saved, restored)]
    assert claimed == exact or steps == 5  # Within the first episode, a replay brings everything back.
    if claimed:
        torch.testing.assert_close(*after, rtol=0, atol=0)
    else:
        assert after[1][0]["first"].all()


def test_a_gpus_random_state_seeds_a_cpu_generator():
    seeds = set()
    for byte in (0, 1):
        generator = torch.Generator()
        restore_generator(generator, torch.full((16,), byte, dtype=torch.uint8))
        seeds.add(generator.initial_seed())
    assert len(seeds) == 2
