from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rl.envs.gym import make_gym
from rl.runs.migrations import migrate_checkpoint
from rl.state.random_streams import restore_generator
from rl.state.trees import Reader, Writer, digest
from tests.commands import SMALL, slow
from tests.envs.playing import assert_same, opened, played, resumed, steps, stored
from tests.habits import Lasting, Plain, SavesTime
from tests.probes import Drifting, DriftingWithState
from tests.team_probes import Shifts
from tests.training.test_repeatability import assert_resumes_exactly

PENDULUM = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
HOPPER, LANDER = (partial(make_gym, id, {"max_episode_steps": 5}) for id in ("Hopper-v5", "LunarLander-v3"))
KEPT = ("counter", "object", "containers", "toggle", "generator", "legacy")


class Tiring(Shifts):
    shifts = 0

    def reset(self, seed=None, options=None):
        self.shifts += 1
        return super().reset(seed, options)

    def state(self):
        return super().state() + self.shifts * (self.time == 4)


class Gravity(gymnasium.Wrapper):
    def set_gravity(self, gravity):
        if hasattr(self.unwrapped, "model"):
            self.unwrapped.model.opt.gravity[2] = gravity
        else:
            self.unwrapped.world.gravity = (0, gravity)


RESTORED = {
    "stack": lambda: wrappers.FrameStackObservation(PENDULUM(), 3),
    "statistics": lambda: wrappers.NormalizeObservation(wrappers.NormalizeReward(PENDULUM())),
    "statistics-over-box2d": lambda: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(LANDER())),
    "own-state": lambda: wrappers.TimeLimit(DriftingWithState(9), 5),
    "stack-over-own-state": lambda: wrappers.FrameStackObservation(DriftingWithState(5), 3),
    "drifting": partial(Drifting, 5),
    "team": Tiring,
    **{kind: partial(Lasting, kind) for kind in KEPT},
}


@pytest.mark.parametrize("name", RESTORED)
@pytest.mark.parametrize("count", [5, 20, slow(6), slow(3000)])
def test_state_that_outlives_an_episode_is_restored(name, count):
    assert resumed(partial(opened, RESTORED[name]), count) is None


@pytest.mark.parametrize("kind", KEPT)
def test_a_replay_starts_from_saved_attributes(kind, monkeypatch):
    """As in any long run, where the first reset lies too far back."""
    monkeypatch.setattr("rl.vec.snapshots.env._SPAN_SECONDS", 0)
    for count in (13, 17):
        assert resumed(partial(opened, partial(Lasting, kind)), count) is None
    assert Path("state.ckpt").stat().st_size < 40_000  # The constant dataset has 800,000 bytes.


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("iterator", "Lasting.numbers holds a itertools.count"),
        ("large", "Lasting.dataset"),
        ("class", "Lasting.resets"),
        ("global", "habits.TALLY"),
    ],
)
def test_state_that_cannot_be_saved_is_named(kind, named, monkeypatch):
    monkeypatch.setattr("rl.vec.snapshots.env._SPAN_SECONDS", 0)
    reason = resumed(partial(opened, partial(Lasting, kind)), 14)
    assert named in reason
    assert "load_state_dict" in reason


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9) | st.tuples(st.just("set_level"), st.integers(0, 9)), max_size=6))
def test_what_calls_changed_is_restored(script):
    assert resumed(partial(opened, Plain, count=1), *script, after=7) is None


@pytest.mark.parametrize("later", [1, 12])
def test_a_call_to_a_simulator_is_restored_or_named(later, monkeypatch):
    monkeypatch.setattr("rl.vec.snapshots.env._SPAN_SECONDS", 0)
    gravity = (8, ("set_gravity", -3.0), later)
    assert resumed(partial(opened, lambda: Gravity(HOPPER()), count=1), *gravity) is None
    assert resumed(partial(opened, PENDULUM), 8, ("set_wrapper_attr", "g", 3.0), later) is None
    assert "set_gravity" in resumed(partial(opened, lambda: Gravity(LANDER())), *gravity)
    assert "SavesTime.level" in resumed(partial(opened, SavesTime), 8, ("set_level", 3), later)


@pytest.mark.parametrize(("make", "exact"), [(PENDULUM, True), (Lasting, False)])
def test_a_snapshot_of_the_first_release_goes_on(make, exact):
    with opened(make) as whole, opened(make) as cut:
        whole.reset([1, 2])
        steps(whole, 2)
        state = whole.state_dict()
        for snapshot in state["snapshots"]:  # Its second episode, as that release would have noted it.
            snapshot["random_at_reset"] = np.random.default_rng(snapshot["seed"]).bit_generator.state
        keys = ("seed", "random", "finished", "random_at_reset", "actions", "observation")
        old = [{key: snapshot[key] for key in keys} for snapshot in state["snapshots"]]
        saved = migrate_checkpoint(
            {"format": {"format": 1}, "source": {"envs": {"steps": 2, "snapshots": old}}}
        )
        assert (cut.restore(saved["source"]["envs"], [7, 8]) == []) == exact
        assert_same(steps(cut, 9), steps(whole, 9))


def test_an_evaluation_does_not_depend_on_those_before_it():
    with opened(Lasting) as envs:
        for _ in range(2):
            envs.reset([1, 2])
            assert_same(steps(envs, 14), played(Lasting, seeds=(1, 2)))


@pytest.mark.slow
def test_a_run_with_a_curriculum_resumes_exactly():
    assert_resumes_exactly(*SMALL["ppo"], "env=gym", "env.id=tests.habits:Lasting-v0")


_KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.integers(), st.booleans())
_LEAVES = _KEYS | st.none() | st.floats(allow_nan=False) | st.binary(max_size=3) | st.sets(st.integers())
_LEAVES |= arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0))


@settings(max_examples=40)
@given(
    st.recursive(_LEAVES, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(_KEYS, v), max_leaves=6)
)
def test_plain_data_comes_back_from_a_checkpoint_as_it_was(value):
    tree = Reader()([value, value])
    first, second = back = Writer()(stored(tree))
    assert digest(Reader()(back)) == digest(tree)
    assert type(first) is type(value)
    np.testing.assert_equal(second, value)
    assert first is second or not isinstance(value, (list, dict, set, np.ndarray))


def test_a_gpus_random_state_seeds_a_cpu_generator():
    seeds = set()
    for byte in (0, 1):
        generator = torch.Generator()
        restore_generator(generator, torch.full((16,), byte, dtype=torch.uint8))
        seeds.add(generator.initial_seed())
    assert len(seeds) == 2
