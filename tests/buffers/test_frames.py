"""Stacks built from single frames, against the stacks that the env gave."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.uniform import UniformBuffer
from rl.core.agent import Needs, Progress
from rl.core.rows import stacked, valid_transitions
from rl.envs.atari import make_atari
from rl.envs.wrappers import WithActionMask, frame_stack
from rl.vec.host import HostEnvs
from tests.probes import Sampler
from tests.rollouts import CPU
from tests.team_probes import Legal

PROGRESS = Progress(1, 0, 0)


def rounds(envs, lengths, skip=0):
    """Each action names its row and sub-env."""
    actions = torch.tensor(envs.spec.action_space.sample()).expand(2, 1, *envs.spec.action_space.shape)
    step, time = envs.reset([1, 2]), 0
    for _ in range(skip):
        step = envs.step(actions)
    for length in lengths:
        rows = stacked(steps := [step, *(envs.step(actions) for _ in range(length))])
        yield rows | {"actions": torch.arange(2 * time, 2 * (time + length + 1)).view(-1, 2, 1, 1)}
        step, time = steps[-1], time + length


@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer])
@pytest.mark.parametrize(
    ("seen", "padding", "n_step", "skip"),
    [("image", "reset", 1, 0), ("image", "zero", 3, 2), ("dict", "reset", 2, 2)],
)
def test_every_sampled_stack_is_the_one_that_the_env_gave(kind, seen, padding, n_step, skip):
    envs = HostEnvs(
        lambda: wrappers.FrameStackObservation(Sampler(seen, longest=9), 4, padding_type=padding),
        CPU,
        "sync",
        2,
    )
    make = lambda: kind(envs.spec, Needs(False, 5, 1.0, 20, n_step, 0.5), CPU, 0, 20)  # noqa: E731
    buffer, history = make(), []
    for number, rows in enumerate(rounds(envs, [3, 1, 5, 2, 5, 5, 1, 1, 4, 5], skip)):
        history = history[:-1] + [
            {name: field[t] for name, field in rows.items()} for t in range(len(rows["first"]))
        ]
        buffer.add(rows, PROGRESS)
        if number % 2:
            buffer, state = make(), buffer.state_dict()
            buffer.load_state_dict(state)
        whole, drawn = {n: f.flatten(0, 1) for n, f in stacked(history).items()}, set()
        for _ in range(12):
            batch, _ = buffer.sample()
            starts, goes_on = batch.actions.flatten(), batch.discounts[:, 0] > 0
            ends = starts[goes_on] - 2 * batch.discounts[goes_on, 0].log2().long()
            drawn |= set(starts.tolist())
            for name in envs.spec.observation_fields:
                assert torch.equal(batch.observations[name], whole[name][starts])
                assert torch.equal(batch.next_observations[name][goes_on], whole[name][ends])
        assert drawn == set(valid_transitions(stacked(history)).flatten().nonzero()[:, 0].tolist()) - set(
            range(2 * len(history) - 22)
        )
    assert all(
        len(buffer.ring.fields[n].shape) == len(leaf.space.shape) + 1
        for n, leaf in envs.spec.observation_fields.items()
    )


@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer])
def test_a_buffer_that_was_saved_with_whole_stacks_goes_on_as_it_was(kind):
    envs = HostEnvs(lambda: wrappers.FrameStackObservation(Sampler("image", longest=9), 4), CPU, "sync", 2)
    specs = dataclasses.replace(envs.spec, frame_stack=None), envs.spec
    old, new = (kind(spec, Needs(False, 5, 1.0, 20), CPU, 0, 20) for spec in specs)
    for number, rows in enumerate(rounds(envs, [5] * 6)):
        for buffer in (old, new) if number > 2 else (old,):
            buffer.add(rows, PROGRESS)
        if number == 2:
            new.load_state_dict(old.state_dict())
    torch.testing.assert_close(old.sample(), new.sample())


def test_only_a_stack_that_reaches_the_agent_unchanged_counts():
    stack = wrappers.FrameStackObservation(Legal(), 3)
    assert frame_stack(WithActionMask(wrappers.TimeLimit(stack, 9))) == (
        "observation['observation']",
        3,
        False,
    )
    assert frame_stack(wrappers.NormalizeObservation(stack)) is None
    assert frame_stack(wrappers.FrameStackObservation(Legal(), 3, padding_type=np.float32([1]))) is None


def test_100k_atari_steps_take_under_800_mb():
    envs = HostEnvs(make_atari, CPU, "sync", 2)
    buffer = UniformBuffer(envs.spec, Needs(False, 4, 1.0, 32), CPU, 0, 100_000)
    buffer.add(next(rounds(envs, [4])), PROGRESS)
    assert envs.spec.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert buffer.sample()[0].observations["observation"].dtype == torch.uint8
    assert 0.7e9 < sum(field.nbytes for field in buffer.ring.fields.values()) < 0.72e9
