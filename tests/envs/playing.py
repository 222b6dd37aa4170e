"""Stepping envs as training does, and resuming them through a real checkpoint file."""

import contextlib
from pathlib import Path

import torch

from rl.core.rows import stacked
from rl.runs import archive
from rl.vec.host import HostEnvs
from tests.rollouts import CPU


def opened(make, backend="sync", count=2, **options):
    return contextlib.closing(HostEnvs(make, CPU, backend, count, **options))


def steps(envs, count):
    space, spec = envs.spec.action_space, envs.spec
    action = torch.full(space.shape, 0.25) if space.shape else torch.tensor(1)
    return stacked(
        [envs.step(action.expand(spec.num_envs, spec.num_agents, *space.shape)) for _ in range(count)]
    )


def played(make, backend="sync", seeds=(1, 2, 3), count=14, **options):
    with opened(make, backend, len(seeds), **options) as envs:
        envs.reset(list(seeds))
        return steps(envs, count)


def stored(state):
    archive.write(Path("state.ckpt"), {"state": state})
    return archive.read(Path("state.ckpt"))["state"]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def resumed(open_envs, *script, after=14):
    """The reasons for an inexact resume after a script of step counts and calls. None means the same bits.

    It resumes twice, as what a restored env saves must be as good as what it was restored from.
    """
    with open_envs() as whole, open_envs() as second, open_envs() as third:
        seeds = list(range(1, whole.spec.num_envs + 1))
        whole.reset(seeds)
        for line in script:
            steps(whole, line) if isinstance(line, int) else whole.call(*line)
        reasons = second.restore(stored(whole.state_dict()), [seed + 70 for seed in seeds])
        if reasons:
            assert all(reason.startswith("some envs could not be restored: ") for reason in reasons)
            assert len(set(reasons)) == len(reasons)
            steps(second, after)
            return " ".join(reasons)
        assert third.restore(stored(second.state_dict()), [seed + 80 for seed in seeds]) == []
        wanted = steps(whole, after)
        assert_same(steps(second, after), wanted)
        assert_same(steps(third, after), wanted)
        return None
