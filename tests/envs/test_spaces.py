"""An observation or action means the same whatever its dtype, bounds or offset."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rl
from rl.core.errors import ConfigError, TrainingError
from rl.core.spaces import flat_mask
from rl.core.spec import EnvSpec, compare_spaces
from rl.nets.actions import BoxScaler, stochastic_head
from rl.nets.preprocessor import Preprocessor
from tests.commands import QUICK, ROOT, resume, run_here, slow
from tests.space_probes import Odd

CHOICE, UNIT = spaces.Discrete(2), spaces.Box(0, 1, (1,))
DTYPES = [np.dtype(name) for name in ("?", "u1", "i1", "u2", "i4", "i8", "f2", "f4", "f8")]
TINY = (
    "vec.num_envs=4",
    "agent.rollout_steps=8",
    "agent.minibatch_size=32",
    "agent.epochs=1",
    "total_steps=16",
)


def features(space, values, normalize, **keys):
    """Of these values, once the encoder has seen them."""
    spec = EnvSpec(space, CHOICE)
    stored = values.astype(space.dtype).astype(spec.observation_dtypes["observation"])
    no = torch.zeros(len(values), 1, 1, dtype=torch.bool)
    rows = {"observation": torch.from_numpy(stored)[:, None, None], "first": no, "terminated": no}
    encoder = Preprocessor(spec, normalize, **keys)
    encoder.observe(rows)
    return encoder(rows)[:, 0, 0]


def holds(dtype, low, high):
    ends = np.array([low, low + 1, high])
    with np.errstate(over="ignore"):
        return np.array_equal(ends.astype(dtype).astype(np.float64), ends)


@settings(max_examples=30)
@given(
    st.sampled_from([(), (3,), (2, 2), (3, 4, 2), (24, 24), (14, 14, 3)]),
    st.sampled_from([1, 10, 100, 255]),
    st.sampled_from([1, 10, 100, 255]),
    st.booleans(),
    st.booleans(),
)
def test_the_dtype_changes_no_feature(shape, high, most, normalize, center):
    most = high if shape == (14, 14, 3) else min(most, high)
    values = np.random.default_rng(0).integers(most + 1, size=(9, *shape))
    values[0] = most
    first, *others = (
        features(spaces.Box(0, high, shape, dtype.type), values, normalize, center_images=center)
        for dtype in DTYPES
        if holds(dtype, 0, high)
    )
    assert all(torch.equal(first, other) for other in others)
    assert first.dtype == torch.float32
    assert first.max() - first.min() > 0.3  # Whatever bounds it declares.


@settings(max_examples=30)
@given(st.sampled_from([3, 200, 10**4, 10**9, 10**15]), st.sampled_from([-1, 1]), st.booleans())
def test_the_offset_changes_no_feature(offset, sign, normalize):
    values = sign * np.random.default_rng(0).integers(4, size=(9, 2))
    low, high = sorted([0, 3 * sign])
    wanted = features(spaces.Box(low, high, (2,)), values, normalize)
    low, high = low + sign * offset, high + sign * offset
    for dtype in (dtype for dtype in DTYPES if holds(dtype, low, high)):
        found = features(spaces.Box(low, high, (2,), dtype.type), values + sign * offset, normalize)
        torch.testing.assert_close(found, wanted)


def test_features_have_the_right_values():
    assert features(spaces.Box(1, 99, (1,)), np.array([[1], [7]]), False).flatten().tolist() == [1, 7]
    picture = np.array([[[0, 51], [102, 255]]] * 2)
    assert features(spaces.Box(0, 255, (2, 2)), picture, True)[0].tolist() == pytest.approx([0, 0.2, 0.4, 1])
    board = np.array([[[0, 1], [2, 3]]] * 2)
    assert features(spaces.Box(0, 255, (2, 2), np.uint8), board, True)[0].tolist() == [0, 0.25, 0.5, 0.75]
    # Whole numbers with no bounds, a constant, and a frame stack's zeros.
    stamps = features(spaces.Box(-np.inf, np.inf, (1,), np.int64), 10**12 + np.array([[0], [2], [1]]), True)
    assert stamps.flatten().tolist() == pytest.approx([-1, 1, 0])
    assert features(spaces.Box(1e6, 1e6, (1,)), np.array([[1e6], [0]]), False).tolist() == [[0], [0]]
    categories = spaces.MultiDiscrete([[2, 3]], start=[[-1, 5]])
    assert features(categories, np.array([[[0, 5]]] * 2), True)[0].tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "wanted"),
    [
        (-np.inf, np.inf, np.int8, [-3, -1, 0, 1, 3]),
        (-np.inf, np.inf, np.int64, [-3, -1, 0, 1, 3]),
        (-(2**31), 2**31 - 1, np.int32, [-3, -1, 0, 1, 3]),
        (-65504, 65504, np.float16, [-3, -1, 0, 1, 3]),
        (-1e20, 1e20, np.float32, [-3, -1, 0, 1, 3]),
        (0, np.inf, np.int32, [0, 0, 0, 1, 3]),
        (1000, np.inf, np.float32, [1000, 1000, 1000, 1001, 1003]),
        (-np.inf, -50, np.int16, [-53, -51, -50, -50, -50]),
        (0, 254, np.uint8, [0, 0, 127, 254, 254]),
        (-128, 127, np.int8, [-128, -128, 0, 127, 127]),
        (2**60 + 1, 2**60 + 3, np.int64, [2**60 + n for n in (1, 1, 2, 3, 3)]),
        (4, 4, np.float32, [4] * 5),
    ],
)
def test_actions_reach_the_env_in_its_units(low, high, dtype, wanted):
    spec = EnvSpec(UNIT, spaces.Box(low, high, (1,), dtype))
    for space in (spec.action_space, EnvSpec.from_json(spec.to_json()).action_space):
        assert BoxScaler(space)(torch.tensor([[-3.0], [-1], [0], [1], [3]])).flatten().tolist() == wanted


def test_choices_keep_their_start_and_masks_their_order():
    head = stochastic_head("ppo", spaces.Tuple([spaces.Discrete(2, start=2**30), UNIT]), 0.0)
    assert head.scaler(torch.tensor([[1.0, 0]])).tolist() == [[2**30 + 1, 0.5]]
    nested = ((np.int8([1, 0]), np.int8([0, 0, 1])), (np.int8([0, 1]), np.int8([1])))
    assert flat_mask(nested).tolist() == [1, 0, 0, 0, 1, 0, 1, 1]


def showing(space, values, actions=CHOICE):
    """Shows one of two values, and pays for the action that names it."""

    class Shows(gymnasium.Env):
        observation_space, action_space = space, actions

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.which = int(self.np_random.integers(2))
            return np.asarray(values[self.which], space.dtype), {}

        def step(self, action):
            return np.asarray(values[0], space.dtype), float(np.all(action == self.which)), True, False, {}

    return Shows


@pytest.mark.parametrize("agent", ["ppo", slow("dqn")])
@pytest.mark.parametrize(
    ("space", "values"),
    [
        (spaces.Box(0, 255, (2, 2), np.uint8), [np.eye(2), 1 - np.eye(2)]),
        slow(spaces.Box(10**12, 10**12 + 1, (1,), np.int64), [[10**12], [10**12 + 1]]),
        slow(spaces.Box(1e9, 1e9 + 1, (1,), np.float64), [[1e9], [1e9 + 1]]),
    ],
)
def test_such_observations_are_learned(agent, space, values):
    own = {"ppo": ("agent.rollout_steps=32",), "dqn": ("agent.learning_starts=64", "net.hidden=[16]")}[agent]
    overrides = *QUICK, f"agent={agent}", *own, "vec.num_envs=8", "total_steps=800", "eval.episodes=20"
    result = rl.fit(*overrides, "agent.learning_rate=3e-3", env=showing(space, values), folder="run")
    assert result.summary["eval_return"] == 1
    policy = rl.load_policy("run")
    assert [policy(np.asarray(value, space.dtype)) for value in values] == [0, 1]


@pytest.mark.slow
def test_a_grid_trains_the_same_convolutions_in_any_dtype():
    hashes = set()
    for dtype in (np.uint8, np.float32):
        env = showing(spaces.Box(0, 1, (3, 3), dtype), [np.eye(3), 1 - np.eye(3)])
        result = rl.fit(*QUICK, *TINY, "net=cnn_minatar", env=env, folder=dtype.__name__)
        hashes.add(result.summary["weights_sha256"])
    assert len(hashes) == 1


def test_a_category_outside_its_space_stops_the_run():
    with pytest.raises(TrainingError, match="gave 2 in observation, outside its space"):
        rl.fit(*QUICK, *TINY, env=showing(CHOICE, [1, 2]), folder="run")


def test_a_large_picture_that_stays_far_below_its_bound_stops_the_run():
    space, overrides = spaces.Box(0, 255, (14, 14, 3), np.uint8), (*QUICK, *TINY, "agent.rollout_steps=256")
    with pytest.raises(TrainingError, match="observations was 2"):
        rl.fit(*overrides, env=showing(space, [np.full(space.shape, n) for n in (1, 2)]), folder="run")


@pytest.mark.slow
def test_changes_that_float32_would_lose_stop_the_run():
    free, overrides = spaces.Box(-np.inf, np.inf, (1,), np.float64), (*QUICK, *TINY, "total_steps=160")
    with pytest.raises(TrainingError, match=r"varies by 1 around 1e\+09"):
        rl.fit(*overrides, env=showing(free, [[1e9], [1e9 + 1]]), folder="near")
    assert (
        rl.fit(*overrides, env=showing(free, [[1e9], [2e9]]), folder="apart").summary["status"] == "finished"
    )


def test_an_evaluation_takes_other_bounds_only_where_they_change_no_meaning():
    picture = spaces.Box(0, 255, (2, 2), np.float32)
    trained = EnvSpec(picture, UNIT)
    compare_spaces(trained, EnvSpec(spaces.Box(-9, 300, (2, 2)), spaces.Box(-1, 2, (1,))), "It")
    with pytest.raises(ConfigError, match="other bounds for its actions"):
        compare_spaces(trained, EnvSpec(picture, spaces.Box(0, 0.5, (1,))), "It")
    with pytest.raises(ConfigError, match="Scale it as in training"):
        compare_spaces(trained, EnvSpec(spaces.Box(0, 1, (2, 2)), UNIT), "It")


@pytest.mark.slow
def test_a_warm_start_takes_other_bounds_only_where_they_change_no_meaning():
    def fit(folder, seen, actions, *overrides):
        env = showing(spaces.Box(*seen, (1,)), [[1], [1]], spaces.Box(*actions, (1,)))
        return rl.fit(*QUICK, *TINY, *overrides, env=env, folder=folder)

    fit("first", (0, 1), (0, 1))
    assert fit("wider", (-5, 5), (0, 1), "init_from=first").summary["status"] == "finished"
    with pytest.raises(ConfigError, match="would be other actions"):
        fit("stronger", (0, 1), (0, 2), "init_from=first")
    with pytest.raises(ConfigError, match="would be other features"):
        fit("shifted", (1, 2), (0, 1), "init_from=first")


@pytest.fixture
def stored():
    """Runs of release 0.2. Each `expected.json` holds what that release gave."""
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/spaces.zip", ".")
    return lambda name: json.loads(Path(name, "expected.json").read_text())


def first_actions(folder):
    policy = rl.load_policy(folder)
    policy.observation_space.seed(0)
    return [float(np.ravel(policy(policy.observation_space.sample()))[0]) for _ in range(5)]


@pytest.mark.parametrize("name", ["ppo", slow("stack"), slow("sac"), slow("minigrid")])
def test_a_stored_run_acts_and_goes_on_as_it_did(name, stored, capsys):
    wanted = stored(name)
    assert first_actions(name) == pytest.approx(wanted["actions"], rel=1e-3)
    run_here("rl.evaluate", name, "--episodes=2", "--json")
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(wanted["mean"], rel=1e-3)
    result = resume(name, "total_steps=80")
    weights = sum(float(parameter.abs().sum()) for parameter in rl.load_policy(name).module.parameters())
    assert weights == pytest.approx(wanted["weights_at_80"], rel=1e-4)
    assert result["eval_return"] == pytest.approx(wanted["eval_return_at_80"], rel=1e-3)


@pytest.mark.slow
def test_a_warm_start_from_a_stored_run_reads_as_that_did(stored):

    frozen = "net.hidden=[4]", "agent.learning_rate=1e-12", "init_from=ppo"
    rl.fit(*QUICK, *TINY, *frozen, env=Odd, folder="warm")
    assert min(map(abs, first_actions("warm"))) > 1e4  # A new policy's are near 0.
    assert rl.load_policy("warm").spec.is_read_by_dtype


@pytest.mark.slow
def test_old_and_new_readings_export(stored, capsys):

    rl.fit(*QUICK, *TINY, env=Odd, folder="new")
    for name in ("ppo", "sac", "new"):
        run_here("rl.export", name)
        assert "It matches the policy" in capsys.readouterr().out
