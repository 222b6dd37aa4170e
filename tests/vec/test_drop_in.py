"""`make_vec` beside Gymnasium's own vector envs, attribute by attribute and error by error."""

import contextlib
import multiprocessing
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl.vec import SubEnvError, make_vec
from tests.commands import slow
from tests.probes import UNIT, Clock, Faulty, Sampler

pytestmark = pytest.mark.filterwarnings("ignore")
ZEROS = np.zeros((2, 1), np.float32)
# The manual lists these. They are Gymnasium's means, and not results.
ABSENT = {"context", "daemon", "error_queue", "max_concurrency", "observations", "parent_pipes", "worker"}
ABSENT |= {"shared_memory"}


@pytest.fixture(params=["sync", slow("thread"), "subproc"])
def backend(request):
    return request.param


@contextlib.contextmanager
def both(backend, factories, peer=None, **options):
    peer = peer or (AsyncVectorEnv if backend == "subproc" else SyncVectorEnv)
    pair = make_vec(factories, backend=backend, **options), peer(factories, **options)
    try:
        yield pair
    finally:
        for envs in pair:
            envs.close(terminate=True)


def outcome(program, envs):
    try:
        return program(envs)
    except Exception as error:
        return error


def assert_alike(pair, program):
    ours, theirs = (outcome(program, envs) for envs in pair)
    if isinstance(theirs, Exception):
        assert isinstance(ours, type(theirs)), (ours, theirs)
        assert getattr(ours, "name", None) == getattr(theirs, "name", None) or type(theirs) is AttributeError
    else:
        assert data_equivalence(ours, theirs, exact=True), (ours, theirs)
    return ours


def test_every_public_attribute_is_there_and_equal(backend):
    with both(backend, [partial(Sampler, "dict", "tuple")] * 2, autoreset_mode="SameStep") as (ours, theirs):
        ours.reset(seed=3), theirs.reset(seed=3)
        for name in {name for name in dir(theirs) if name[0] != "_"} - ABSENT:
            value, wanted = getattr(ours, name), getattr(theirs, name)
            if name in ("envs", "processes", "np_random"):
                assert len(value) in (1, 2)
            elif name != "unwrapped":
                assert callable(value) if callable(wanted) else value == wanted, name
        assert ours.unwrapped is ours
        assert backend != "subproc" or all(child.is_alive() and child.pid for child in ours.processes)


def test_observation_modes(backend):
    bounds = [spaces.Box(-n, n, (2,), np.float32) for n in (1, 5)]
    factories = [partial(Sampler, space) for space in bounds]
    for mode in ("different", (spaces.Box(-9, 9, (2, 2)), spaces.Box(-9, 9, (2,)))):
        with both(backend, factories, observation_mode=mode, copy=False) as pair:
            assert len({repr((envs.observation_space, envs.single_observation_space)) for envs in pair}) == 1
            assert pair[0].observation_space == pair[1].observation_space
            assert_alike(pair, lambda envs: envs.reset(seed=0))


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ({"observations": spaces.Box(-2, 2, (1,))}, {}),
        ({"observations": "unbounded"}, {"observation_mode": "different"}),
        ({"actions": spaces.Box(-2, 2, (1,))}, {"observation_mode": "different"}),
        ({}, {"observation_mode": "other"}),
        ({}, {"observation_mode": (UNIT, 3)}),
        ({}, {"observation_mode": (UNIT, spaces.Box(-1, 1, (3,)))}),
        ({}, {"autoreset_mode": "never"}),
    ],
)
def test_the_same_arguments_are_refused_with_the_same_class(others, options):
    factories = [Sampler, partial(Sampler, **others)]
    assert isinstance(
        assert_alike((make_vec, SyncVectorEnv), lambda make: make(factories, **options)), Exception
    )


MISUSES = [
    lambda envs: envs.reset(seed=[1]),
    lambda envs: envs.reset(options={"reset_mask": np.array([1, 0])}),
    lambda envs: envs.reset(options={"reset_mask": np.array([True])}),
    lambda envs: envs.reset(options={"reset_mask": "all"}),
    lambda envs: envs.set_attr("length", [1, 2, 3]),
    lambda envs: envs.get_attr("nothing"),
]


def test_misuse_raises_the_same_class(backend):
    with both(backend, [Clock] * 2) as pair:
        assert_alike(pair, lambda envs: envs.reset(seed=0))
        for misuse in MISUSES:
            assert isinstance(assert_alike(pair, misuse), Exception)


def test_starting_and_waiting_in_every_order(backend):
    starts = {"reset": (7,), "step": (ZEROS,), "call": ("plus", 1)}
    with both(backend, [Clock] * 2, AsyncVectorEnv) as pair:

        def alike(method, *arguments):
            return assert_alike(pair, lambda envs: getattr(envs, method)(*arguments))

        for first, arguments in starts.items():
            assert isinstance(alike(f"{first}_wait"), Exception)
            alike(f"{first}_async", *arguments)
            for second in starts:
                assert alike(f"{second}_async", *starts[second]).name == first
                assert second == first or alike(f"{second}_wait").name == second
            assert alike("set_attr", "length", 1).name == first
            assert isinstance(alike(f"{first}_wait", 10), tuple)
        alike("close")
        for name, arguments in starts.items():
            assert isinstance(alike(f"{name}_async", *arguments), Exception)
            assert isinstance(alike(f"{name}_wait"), Exception)


class OwnError(LookupError):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")
        self.code = code


class Raises(Clock):
    def throw(self, kind, *arguments):
        raise kind(*arguments)


def test_an_envs_exception_keeps_its_class(backend):
    with make_vec(Raises, 2, backend) as envs:
        for kind, *arguments in ((ValueError, "no"), (FileNotFoundError, 2, "no"), (OwnError, 4, "no")):
            with pytest.raises(kind, match=r"Sub-env 0 raised .*no") as caught:
                envs.call("throw", kind, *arguments)
            assert isinstance(caught.value, SubEnvError)
            assert pickle.loads(pickle.dumps(caught.value)).index == 0
        assert backend == "subproc" or caught.value.code == 4


def test_sync_can_be_reset_after_an_exception():
    with both("sync", [Faulty] * 2) as pair:
        steps = [lambda envs: envs.reset(seed=0), *[lambda envs: envs.step(ZEROS)] * 2]
        assert isinstance([assert_alike(pair, step) for step in steps][-1], KeyError)
        assert assert_alike(pair, steps[0])[0].tolist() == [[0], [0]]


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_wait_that_times_out(seconds):
    with both("subproc", [partial(Faulty, "hang", 1)] * 2) as pair:
        error = assert_alike(pair, lambda e: (e.reset(), e.step_async(ZEROS), e.step_wait(seconds)))
        assert isinstance(error, multiprocessing.TimeoutError)
