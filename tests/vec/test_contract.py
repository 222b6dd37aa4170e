"""Every backend, in every autoreset mode, against single envs stepped by hand."""

import copy
import os
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from rl.vec import SubEnvError, make_vec
from tests.commands import Started, slow
from tests.probes import SPACES, UNIT, Clock, Sampler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOOSE = [
    spaces.Text(5),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Sequence(UNIT, stack=True),
    spaces.Graph(UNIT, spaces.Discrete(2)),
    spaces.OneOf([spaces.Discrete(2), UNIT]),
]
any_space = st.recursive(
    st.sampled_from([*SPACES.values(), *LOOSE]),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)
ZEROS = np.zeros((3, 1), np.float32)


@pytest.fixture(params=["sync", "thread", "subproc"])
def backend(request):
    return request.param


# For tests of many cases, which would each start children.
in_process = pytest.mark.parametrize("backend", ["sync", "thread", slow("subproc")])


def same(ours, theirs):
    return data_equivalence(ours, theirs, exact=True)


def batched(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def check_against_hand(backend, mode, observations, actions, count, longest, seed):
    make = partial(Sampler, observations, actions, longest)
    singles, finished = [make() for _ in range(count)], [False] * count
    with make_vec(make, count, backend, autoreset_mode=mode) as envs:
        assert envs.metadata["autoreset_mode"] is mode
        got, infos = envs.reset(seed=seed)
        wanted, wanted_infos = map(
            list, zip(*(e.reset(seed=seed + i) for i, e in enumerate(singles)), strict=True)
        )
        assert infos["length"].tolist() == [info["length"] for info in wanted_infos]
        history = [(got, batched(observations, wanted))]
        envs.action_space.seed(seed)
        for _ in range(12):
            batch = envs.action_space.sample()
            got, rewards, terminated, truncated, infos = envs.step(batch)
            for i, action in enumerate(iterate(envs.action_space, batch)):
                if finished[i]:
                    (wanted[i], info), outcome = singles[i].reset(), [0.0, False, False]
                else:
                    wanted[i], *outcome, info = singles[i].step(action)
                assert [rewards[i], terminated[i], truncated[i]] == outcome
                finished[i] = outcome[1] or outcome[2]
                if mode is AutoresetMode.SAME_STEP and finished[i]:
                    assert same(
                        batched(observations, [infos["final_obs"][i]]), batched(observations, [wanted[i]])
                    )
                    assert same(infos["final_info"]["echo"][i], info["echo"])
                    (wanted[i], info), finished[i] = singles[i].reset(), False
                for key in ("echo", "length"):
                    assert (key in infos and infos[f"_{key}"][i]) == (key in info)
                assert "echo" not in info or same(infos["echo"][i], info["echo"])
            history.append((got, batched(observations, wanted)))
            if mode is AutoresetMode.DISABLED and any(finished):
                got, _ = envs.reset(options={"reset_mask": np.array(finished)})
                for i in np.flatnonzero(finished):
                    wanted[i], finished[i] = singles[i].reset()[0], False
                history.append((got, batched(observations, wanted)))
        for got, expected in history:  # Only now, to show that no later step changed them.
            assert same(got, expected)
            assert envs.observation_space.contains(got)


@pytest.mark.parametrize(
    "mode", [AutoresetMode.NEXT_STEP, slow(AutoresetMode.SAME_STEP), slow(AutoresetMode.DISABLED)]
)
@in_process
def test_generated_spaces_match_envs_stepped_by_hand(backend, mode):
    @settings(max_examples=4 if backend == "subproc" else 25)
    @given(any_space, any_space, st.integers(1, 5), st.integers(1, 6), st.integers(0, 1000))
    def check(observations, actions, count, longest, seed):
        check_against_hand(backend, mode, observations, actions, count, longest, seed)

    check()


@pytest.mark.parametrize("mode", AutoresetMode)
@in_process
def test_every_kind_of_space_at_once(backend, mode):
    everything = spaces.Dict(fixed=spaces.Dict(SPACES), loose=spaces.Tuple(LOOSE))
    check_against_hand(backend, mode, everything, everything, count=3, longest=3, seed=1)


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_it_replaces_gymnasiums_sync_under_its_wrappers(backend, name):
    results = []
    for envs in (make_vec(name, 3, backend), gymnasium.make_vec(name, 3, "sync")):
        assert isinstance(envs, gymnasium.vector.VectorEnv)
        assert envs.spec.max_episode_steps == gymnasium.spec(name).max_episode_steps
        envs = wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))
        envs.action_space.seed(0)
        steps = [envs.reset(seed=5), *(envs.step(envs.action_space.sample()) for _ in range(80))]
        assert sum(step[-1].get("episode", {}).pop("t", None) is not None for step in steps) > 1
        results.append(steps)
        envs.close()
    assert same(*results)


def test_seeds_options_and_attributes(backend):
    with make_vec([partial(Clock, length) for length in (2, 3, 4)], backend=backend) as envs:
        envs.reset(seed=[7, np.int64(3), 11])
        assert envs.np_random_seed == (7, 3, 11)
        envs.step_async(ZEROS)
        assert envs.step_wait()[0].tolist() == [[1], [1], [1]]
        options = {"reset_mask": np.array([False, True, False])}
        assert envs.reset(seed=20, options=options)[0].tolist() == [[1], [0], [1]]
        assert "reset_mask" in options
        assert envs.np_random_seed == (7, 21, 11)
        assert envs.render() == ("time 1", "time 0", "time 1")
        assert (envs.render_mode, envs.metadata["render_fps"]) == ("ansi", 5)
        assert "autoreset_mode" not in Clock.metadata
        assert envs.call("plus", 10, b=100) == (112, 113, 114)
        envs.set_attr("length", [5, 6, 7])
        with pytest.raises(AttributeError, match=r"Sub-env 0.*nothing"):
            envs.get_attr("nothing")
        assert envs.get_attr("length") == (5, 6, 7)
        envs.set_attr("length", 9)
        assert envs.get_attr("length") == (9, 9, 9)
        assert backend == "subproc" or [env.length for env in envs.envs] == [9, 9, 9]
    envs.close()
    assert envs.closed


def test_options_reach_every_env(backend):
    with make_vec(Sampler, 2, backend) as envs:
        assert envs.reset(options={"level": 4})[1]["level"].tolist() == [4, 4]


def test_misuse_is_refused_and_leaves_it_usable(backend):
    envs = make_vec(partial(Clock, 1), 3, backend, autoreset_mode=AutoresetMode.DISABLED)
    with pytest.raises(error.ResetNeeded, match="reset before step"):
        envs.step(ZEROS)
    with pytest.raises(ValueError, match="list of 3"):
        envs.reset(seed=[1, 2])
    envs.reset()
    for bad in (ZEROS[:2], np.zeros((4, 1)), np.zeros(3), np.zeros((3, 2)), 0.5, None, [[0], [0], [0, 1]]):
        with pytest.raises(ValueError, match="For 3 sub-envs, actions must"):
            envs.step(bad)
    with pytest.raises(error.NoAsyncCallError):
        envs.step_wait()
    assert envs.get_attr("time") == (0, 0, 0)
    envs.step_async([[0], [0], [0]])
    with pytest.raises(error.AlreadyPendingCallError):
        envs.step(ZEROS)
    envs.step_wait()
    with pytest.raises(error.ResetNeeded, match=r"\[0, 1, 2\] have finished"):
        envs.step(ZEROS)
    envs.close()
    for call in (partial(envs.step, ZEROS), envs.reset, envs.render):
        with pytest.raises(error.ClosedEnvironmentError):
            call()


def test_an_env_with_the_old_step_is_told_so(backend):
    class Old(Clock):
        def step(self, action):
            return super().step(action)[:4]

    with make_vec(Old, 3, backend) as envs:
        envs.reset()
        with pytest.raises(SubEnvError, match="old gym API"):
            envs.step(ZEROS)


def test_fractions_are_not_rounded_into_discrete_actions():
    with make_vec("CartPole-v1", 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="int64"):
            envs.step([0.5, 1.0])


class Gives(Sampler):
    def __init__(self, space, value):
        super().__init__(space)
        self.value = value

    def step(self, action):
        return self.observation_space.sample() if self.value is None else self.value, 0, False, False, {}


@pytest.mark.parametrize(
    ("space", "value", "cause"),
    [
        ("unbounded", np.zeros(1, np.float32), r"must have shape \(2,\), not \(1,\)"),
        ("integers", np.array([0.5, 1]), "must hold int32"),
        ("dict", {"image": 0}, "must be a dict with keys"),
        ("text", 5, "must be a value of Text"),
    ],
)
@in_process
def test_an_observation_that_does_not_fit(backend, space, value, cause):
    with make_vec([partial(Gives, space, v) for v in (None, value, None)], backend=backend) as envs:
        envs.reset()
        with pytest.raises(SubEnvError, match=f"Sub-env 1 gave an observation .* {cause}"):
            envs.step(ZEROS)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (spaces.Box(-1, 1.000001, (1,), np.float32), "bounds"),
        (spaces.Box(-1, 1, (2,), np.float32), "shape"),
        (spaces.Box(-1, 1, (1,), np.float64), "dtype"),
        (spaces.Discrete(2), "kind"),
    ],
)
@in_process
def test_unequal_spaces_are_refused(backend, other, cause):
    factories = [partial(Sampler, spaces.Dict(arm=space)) for space in (UNIT, UNIT, other)]
    with pytest.raises(ValueError, match=rf"Sub-env 2 has another observation_space .*\['arm'\] {cause}"):
        make_vec(factories, backend=backend)


def test_unequal_spaces_can_be_joined(backend):
    factories = [partial(Sampler, "dict", "discrete"), partial(Sampler, "box", "text")]
    with make_vec(factories, backend=backend, join_spaces=True) as envs:
        assert envs.action_space == spaces.Tuple([SPACES["discrete"], SPACES["text"]])
        envs.reset(seed=0)
        observations, rewards, *_ = envs.step((1, "ab"))
        assert envs.observation_space.contains(observations)
        single = factories[1]()
        single.reset(seed=1)
        assert same((observations[1], float(rewards[1])), single.step("ab")[:2])
        with pytest.raises(ValueError, match="tuple of 2"):
            envs.step((1,))


def test_factories_that_give_no_fresh_env(backend):
    old = type("Env", (), {"__module__": "gym.core"})
    shared = Clock()
    options = {"num_processes": 1} if backend == "subproc" else {}
    for factory, cause in (
        (old, "old gym package"),
        (lambda: None, "NoneType"),
        (lambda: shared, "same object"),
    ):
        with pytest.raises(ValueError, match=cause):
            make_vec(factory, 2, backend, **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "empty list"),
        ((Clock, 0), "num_envs must be"),
        (([Clock], 2), "list has 1"),
        ((Clock(),), "lambda"),
        ((Clock, 1, "subprocess"), "Did you mean subproc"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        make_vec(*arguments)


class Tells(Clock):
    """Gives the same info object at every step, and changes it."""

    def __init__(self, info):
        super().__init__()
        self.info = copy.copy(info)

    def step(self, action):
        self.info.get("log", []).append(self.time)
        return *super().step(action)[:4], self.info


def test_infos_lose_nothing(backend):
    given_infos = [
        {"mixed": 0, "big": 2**62 + 1, "shapes": np.ones(2), "kinds": {"a": 1}, "log": [], "in": {"x": 1}},
        {"mixed": 0.7, "big": 0.5, "shapes": np.ones(3), "kinds": "text", "in": {"x": 2.5, "y": None}},
        {"mixed": 2, "only": np.float32(1.5)},
    ]
    with make_vec([partial(Tells, info) for info in given_infos], backend=backend) as envs:
        envs.reset()
        infos = envs.step(ZEROS)[4]
        envs.step(ZEROS)
    assert infos["mixed"].tolist() == [0, 0.7, 2]
    assert infos["big"].tolist() == [2**62 + 1, 0.5, None]
    assert [len(value) for value in infos["shapes"][:2]] == [2, 3]
    assert infos["kinds"].tolist() == [{"a": 1}, "text", None]
    assert infos["log"][0] == [0]
    assert (infos["in"]["x"].tolist(), infos["in"]["_y"].tolist()) == ([1, 2.5, 0], [False, True, False])
    assert (infos["only"].dtype, infos["_only"].tolist()) == (np.float32, [False, False, True])


def test_dense_infos_keep_a_fraction_beside_an_integer(backend):
    with make_vec([partial(Tells, {"x": x}) for x in (0, 0.7, 2**70)], backend=backend) as envs:
        envs.reset()
        assert envs.step(ZEROS)[4]["x"].tolist() == [0, 0.7, 2**70]


def test_an_info_that_cannot_be_pickled_arrives_as_text():
    with make_vec(lambda: Tells({"lock": threading.Lock(), "n": 3}), 1, "subproc") as envs:
        envs.reset()
        infos = envs.step(ZEROS[:1])[4]
    assert "lock" in infos["lock"][0]
    assert infos["n"][0] == 3


def test_threads_step_at_the_same_time():
    barrier = threading.Barrier(3, timeout=20)

    class Player(Clock):
        def __init__(self):
            super().__init__()
            self.thread = threading.get_ident()
            barrier.wait()

        def step(self, action):
            assert threading.get_ident() == self.thread
            barrier.wait()
            return super().step(action)

    with make_vec(Player, 3, "thread") as envs:
        envs.reset()
        assert envs.step(ZEROS)[1].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_children_stay_light(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, sys, gymnasium\n"
        "from rl.vec import make_vec\n"
        "from tests.probes import Clock\n"
        "assert 'torch' not in sys.modules\n"
        "import torch\n"
        "multiprocessing.set_start_method('spawn')\n"
        "class Mine(Clock):\n"
        "    def start_process(self):\n"
        "        child = multiprocessing.get_context('spawn').Process(target=os.getpid)\n"
        "        child.start(); child.join()\n"
        "        return child.exitcode, type(self)\n"
        "gymnasium.register('Mine-v0', Mine)\n"
        "envs = make_vec('Mine-v0', 2, 'subproc')\n"
        "assert envs.call('start_process') == ((0, Mine),) * 2\n"
        "assert not {'torch', 'hydra', 'wandb'} & set(envs.call('modules')[0])\n"
    )
    with Started(tmp_path / "script.py") as script:
        assert script.wait() == 0, script.output
        assert script.leaves_nothing()


def test_without_shared_counts_every_message_takes_the_pipe(tmp_path):
    """The way that Windows and processors other than x86 go."""
    (tmp_path / "sitecustomize.py").write_text("import platform\nplatform.machine = lambda: 'arm64'\n")
    code = (
        "from rl.vec.backends import mailbox; assert not mailbox.COUNTED\n"
        "from tests.vec.test_contract import *\n"
        "check_against_hand('subproc', AutoresetMode.NEXT_STEP, SPACES['dict'], UNIT, 3, 3, 0)\n"
        "with make_vec(Clock, 3, 'subproc') as envs: envs.reset(); assert envs.step(ZEROS)[1].all()"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    with Started("-c", code, PYTHONPATH=f"{tmp_path}{os.pathsep}{root}") as script:
        assert script.wait() == 0, script.output
