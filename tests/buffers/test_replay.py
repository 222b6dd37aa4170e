"""Both buffers against a plain list of transitions."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks.cliffwalk import updates_to_learn
from rl.buffers.prioritized import PrioritizedBuffer
from rl.buffers.sum_trees import SumTrees
from rl.buffers.uniform import UniformBuffer
from rl.compile.accelerator import Accelerator, as_block
from rl.core.agent import Needs, Progress
from rl.core.errors import TrainingError
from rl.core.rows import stacked
from rl.core.spec import EnvSpec
from tests.probes import UNIT
from tests.rollouts import CPU

GAMMA = 0.9
NAMED = spaces.Dict(env=spaces.Discrete(9999), time=spaces.Discrete(9999))


class Reference:
    """Feeds a buffer random episodes whose observations name their sub-env and time, and keeps them all."""

    def __init__(self, kind, envs, depth, n_step=1, seed=0, ends=0.3, batch=1, **options):
        needs = Needs(False, 1, 1.0, batch, n_step, GAMMA)
        self.buffer = kind(EnvSpec(NAMED, UNIT, envs), needs, CPU, seed, envs * depth, **options)
        self.random, self.envs, self.depth, self.n_step, self.ends = (
            np.random.default_rng(seed),
            envs,
            depth,
            n_step,
            ends,
        )
        self.history = [[{"first": True, "terminated": False, "truncated": False, "rewards": 0.0}] * envs]

    def _next(self, last):
        if last["terminated"] or last["truncated"]:
            return self.history[0][0]
        ending = self.random.integers(1, 4) if self.random.random() < self.ends else 0
        return {
            "first": False,
            "terminated": bool(ending & 1),
            "truncated": bool(ending & 2),
            "rewards": self.random.normal(),
        }

    def add(self, steps, done=0.0):
        start = len(self.history) - 1
        for _ in range(steps):
            self.history.append([self._next(last) for last in self.history[-1]])
        rows = []
        for time, row in enumerate(self.history[start:], start):
            fields = {key: torch.tensor([[entry[key]] for entry in row]) for key in row[0]}
            env = torch.arange(self.envs).view(-1, 1)
            action = (time + env / 100 if time < len(self.history) - 1 else env * math.nan).unsqueeze(-1)
            rows.append(
                fields | {"observation['env']": env, "observation['time']": env * 0 + time, "actions": action}
            )
        self.buffer.add(stacked(rows), Progress(steps, done, done))

    def transitions(self):
        """{(env, time): (reward, discount, time of the next observation)}"""
        newest, found = len(self.history) - 1, {}
        for env in range(self.envs):
            for time in range(max(newest - self.depth, 0), newest):
                end, reward = time, 0.0
                while end < min(newest, time + self.n_step) and not self.history[end + 1][env]["first"]:
                    reward += GAMMA ** (end - time) * self.history[end + 1][env]["rewards"]
                    end += 1
                if end > time:
                    found[env, time] = (
                        reward,
                        0.0 if self.history[end][env]["terminated"] else GAMMA ** (end - time),
                        end,
                    )
        return found

    def sample(self):
        batch, slots = self.buffer.sample()
        keys = list(
            zip(
                *(batch.observations[f"observation['{n}']"][:, 0].tolist() for n in ("env", "time")),
                strict=True,
            )
        )
        return keys, batch, slots

    def slot(self, key):
        return key[1] % (self.depth + 1) * self.envs + key[0]

    def set_errors(self, errors):
        self.buffer.update_priorities(
            torch.tensor([self.slot(key) for key in errors]), torch.tensor([[e] for e in errors.values()])
        )

    def assert_frequencies(self, weights, batches):
        counts = Counter(key for _ in range(batches) for key in self.sample()[0])
        assert counts.keys() <= weights.keys()
        expected = np.array(list(weights.values())) * counts.total() / sum(weights.values())
        assert expected.min() > 4
        assert stats.chisquare([counts[key] for key in weights], expected).pvalue > 0.001


@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer])
@settings(max_examples=40)
@given(
    st.integers(1, 8),
    st.integers(6, 13),
    st.integers(1, 5),
    st.lists(st.integers(1, 6), min_size=1, max_size=9),
    st.integers(0, 99),
)
def test_contents_and_windows_match_the_reference(kind, envs, depth, n_step, rounds, seed):
    reference = Reference(kind, envs, depth, n_step, seed, batch=envs * depth)
    for steps in rounds:
        reference.add(steps)
        wanted, seen = reference.transitions(), set()
        for _ in range(16):
            keys, batch, slots = reference.sample()
            seen |= set(keys)
        assert seen == wanted.keys()
        assert slots.tolist() == [reference.slot(key) for key in keys]
        assert batch.actions.flatten().tolist() == pytest.approx([time + env / 100 for env, time in keys])
        assert batch.next_observations["observation['env']"].flatten().tolist() == [env for env, _ in keys]
        got = torch.cat([batch.rewards, batch.discounts, batch.next_observations["observation['time']"]], 1)
        np.testing.assert_allclose(got, [wanted[key] for key in keys], atol=1e-5)


def test_uniform_frequencies_after_wraps():
    reference = Reference(UniformBuffer, 5, 11, batch=50)
    for _ in range(9):
        reference.add(4)
    reference.assert_frequencies(dict.fromkeys(reference.transitions(), 1), 400)


@pytest.mark.parametrize("batch", [1, 3, 50])
def test_frequencies_follow_priorities_over_the_whole_buffer(batch):
    """Sub-env 0's total priority is a thousand times sub-env 2's, and the ring has wrapped."""
    reference = Reference(PrioritizedBuffer, 3, 17, ends=0.1, batch=batch, alpha=0.5, epsilon=1e-12)
    for _ in range(5):
        reference.add(7)
    keys = list(reference.transitions())
    sizes = Counter(env for env, _ in keys)
    priorities = {(env, t): (1000, 30, 1)[env] * (1 + t % 2 / 10) / sizes[env] for env, t in keys}
    reference.set_errors({key: -(priority**2) for key, priority in priorities.items()})
    if batch == 50:
        reference.assert_frequencies(priorities, 2000)
    else:
        counts = Counter(env for _ in range(6000 // batch) for env, _ in reference.sample()[0])
        totals = np.array([sum(p for (e, _), p in priorities.items() if e == env) for env in range(3)])
        assert stats.chisquare([counts[env] for env in range(3)], 6000 * totals / totals.sum()).pvalue > 0.001


def test_two_items_their_weights_and_a_new_step():
    reference = Reference(PrioritizedBuffer, 1, 2, ends=0, batch=2, alpha=1, beta=0.5, epsilon=1e-12)
    reference.add(2, done=0.5)  # Beta is now 0.75.
    reference.set_errors({(0, 0): 16.0, (0, 1): 1.0})
    reference.assert_frequencies({(0, 0): 16, (0, 1): 1}, 500)
    keys, batch, _ = next(s for s in iter(reference.sample, None) if len(set(s[0])) == 2)
    assert dict(zip(keys, batch.weights.flatten().tolist(), strict=True)) == pytest.approx(
        {(0, 0): 1 / 8, (0, 1): 1}
    )
    reference.add(1)
    reference.assert_frequencies({(0, 1): 1, (0, 2): 16}, 500)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_td_error_never_reaches_a_tree(bad):
    reference = Reference(PrioritizedBuffer, 2, 4, ends=0)
    reference.add(3)
    reference.set_errors({(0, 0): 5.0, (1, 1): bad, (1, 2): 3.0})
    assert reference.buffer.trees.trees.isfinite().all()
    for later in (reference.buffer.state_dict, lambda: reference.add(1)):
        with pytest.raises(TrainingError, match="TD error"):
            later()


def test_prioritized_replay_compiles_whole_and_gives_what_it_gives_eagerly():
    eager, compiled = (Reference(PrioritizedBuffer, 3, 9, n_step=2, batch=8) for _ in range(2))
    wrap, errors = Accelerator(compiles=True), torch.randn(8, 1, generator=torch.Generator().manual_seed(0))

    def replay(buffer, errors):
        batch, slots = buffer.sample()
        buffer.update_priorities(slots, errors)
        return batch, slots

    step = as_block(wrap, replay)
    for scale in (1, 5, 0.1):
        eager.add(4)
        compiled.add(4)
        torch.testing.assert_close(
            step(compiled.buffer, scale * errors), replay(eager.buffer, scale * errors)
        )
        torch.testing.assert_close(compiled.buffer.trees.trees, eager.buffer.trees.trees, rtol=1e-14, atol=0)
    ((graph,),) = step._graphs.values()
    assert graph._program.in_torch == ["aten.rand.generator"]
    step(compiled.buffer, errors * math.nan)
    with pytest.raises(TrainingError, match="TD error"):
        compiled.add(1)


def test_no_drift_after_a_million_updates_and_compiled_trees_give_the_same_bits():
    random, wrap = torch.Generator().manual_seed(0), Accelerator(compiles=True)
    both = [SumTrees(5, 300, CPU) for _ in range(2)]
    assigns = both[0].assign, wrap(both[1].assign)
    for _ in range(1000):
        slots = torch.randint(1500, (1000,), generator=random)
        priorities = 10 ** (24 * torch.rand(1000, dtype=torch.float64, generator=random) - 12) * (
            slots % 7 > 0
        )
        for assign in assigns:
            assign(slots, priorities)
    assert torch.equal(both[0].trees, both[1].trees)
    uniforms = torch.rand(10_000, dtype=torch.float64, generator=random)
    uniforms[:2] = torch.tensor([0, math.nextafter(1, 0)], dtype=torch.float64)
    torch.testing.assert_close(both[0].find(uniforms), wrap(both[1].find)(uniforms), rtol=0, atol=0)
    assert not any(history["eager"] for history in wrap.histories.values())
    trees = both[0]
    assert trees.total.item() == pytest.approx(math.fsum(trees.leaves().flatten().tolist()), rel=1e-14)
    assert (trees.find(uniforms)[0] % 7 > 0).all()
    trees.assign(torch.arange(1500), (torch.arange(1500) == 11).double() * 1e-12)
    assert trees.total == 1e-12
    assert (trees.find(uniforms)[0] == 11).all()


def test_observations_are_stored_once_and_images_as_bytes():
    spec = EnvSpec(spaces.Box(0, 255, (32, 32), np.uint8), UNIT, 4)
    buffer = PrioritizedBuffer(spec, Needs(False, 1, 1.0), CPU, 0, 1000)
    rows = dict.fromkeys(("first", "terminated"), torch.zeros(2, 4, 1, dtype=torch.bool))
    rows |= {"rewards": torch.zeros(2, 4, 1), "actions": torch.zeros(2, 4, 1, 1)}
    buffer.add(rows | {"observation": torch.zeros(2, 4, 1, 32, 32, dtype=torch.uint8)}, Progress(4, 0, 0))
    held = [*buffer.ring.fields.values(), buffer.trees.trees]
    assert sum(tensor.nbytes for tensor in held) < 1.15 * 1000 * 32 * 32


@pytest.mark.slow
def test_prioritized_replay_learns_the_blind_cliffwalk_in_far_fewer_updates():
    uniform, prioritized = (
        np.median([updates_to_learn(8, per, seed) for seed in range(3)]) for per in (False, True)
    )
    assert prioritized < uniform / 2
