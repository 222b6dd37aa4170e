"""What `rl.fit` is given: equal things share a row, and no others."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rl
from rl.config.fingerprints import fingerprint
from rl.study.runs import grouped
from tests.commands import QUICK, ROOT, SMALL, merged, run_here, train

PRELUDE = """
import abc, argparse, collections, dataclasses, enum, functools, logging, os, pathlib, re, threading, types
import gymnasium as gym, numpy as np
def closed(x): return lambda: x
"""
# Each makes `it` from the number X, as a notebook would.
WAYS = [
    "it = lambda: X",
    "it = closed(X)",
    "it = lambda x=X: x",
    "it = lambda *, x=X: x",
    "def inner(): return [X for _ in range(2)]\nit = lambda: inner()",
    "it = functools.partial(closed, X)",
    "it = functools.partial(gym.make, 'Pendulum-v1', g=X)",
    "class it: g = X",
    "class Base(abc.ABC):\n  def f(self): return X\nclass it(Base): pass",
    "class it:\n  @property\n  def g(self): return X",
    "class it:\n  @functools.cached_property\n  def g(self): return X",
    "class it:\n  @staticmethod\n  def g(): return X",
    "it = abc.ABCMeta('A', (), {'g': X})",
    "it = dataclasses.make_dataclass('A', [('g', float, X)])",
    "@dataclasses.dataclass(slots=True)\nclass A: g: float\nit = A(X)",
    "class A:\n  def f(self): pass\na = A(); a.g, a.me, a.lock = X, a, threading.Lock(); it = a.f",
    "class A(dict): pass\nit = A(g=X)",
    "class A(float): pass\nit = A(X)",
    "class A(enum.Enum): a = 1; b = 2\nit = closed(A(X))",
    "it = closed(collections.namedtuple('A', 'g')(X))",
    "it = closed(collections.deque([X]))",
    "it = closed(collections.defaultdict(list, g=[X]))",
    "it = closed(dict.fromkeys('abc'[X:] + 'abc'[:X]))",
    "it = closed({'a', 'b', 'c', 'd', str(X)})",
    "it = closed([[[[[[[X]]]]]]])",
    "it = closed('some long text, ' * X)",
    "it = closed(re.compile('a' * X))",
    "it = closed(pathlib.Path('levels', str(X)))",
    "a = np.zeros(5000); a[2500] = X; it = lambda: a",
    "it = closed(np.zeros(4).reshape(X, -1))",
    "it = closed(np.float32(X))",
    "it = closed(np.random.default_rng(X))",
    "it = closed(np.poly1d([X, 0]))",
    "class it: space = gym.spaces.Box(0, X, (2,))\nit.space.seed()",
    "it = closed([abs, np.sin, np.cos][X])",
    "it = closed({'g': X}.get)",
    "it = closed(X * step for step in range(9))",
    "from numpy.random import rand; from random import gauss; rand(); it = lambda: (rand, gauss, X)",
    "it = functools.cache(closed(X))",
    "args = argparse.Namespace(g=X, unread=os.getpid()); it = lambda: args.g",
    "settings = types.ModuleType('settings'); settings.g = X; it = lambda: settings.g",
    "os.environ['GRAVITY'] = str(X); it = lambda: os.environ['GRAVITY']",
    "gym.register('Own-v0', closed, kwargs={'x': X}); it = lambda: gym.make('Own-v0')",
    "log, seen = logging.getLogger('a'), [os.getpid()]\ndef it(): log.info(X); seen.append(X)",
    "exec(f'it = lambda: gym.make(\"Pendulum-v1\", g={X})')",
    "exec('it = lambda a: a ' + ' +-'[X] + ' a')",
]


def printed(way, x, seed=0):
    names = {"__name__": "__main__", "X": x}
    gym.registry.pop("Own-v0", None)
    exec(PRELUDE + way, names)
    return fingerprint("env", names["it"], seed, Path(f"runs/{seed}"))


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setenv("GRAVITY", "")
    yield
    gym.registry.pop("Own-v0", None)


@pytest.mark.parametrize(
    "way",
    [
        *WAYS,
        "import torch; it = closed(torch.full((2, 3), X, dtype=torch.bfloat16).T)",
        "import torch; it = torch.nn.Linear(2, 2); it.weight.data.fill_(X); it.bias.data.zero_()",
    ],
)
def test_a_fingerprint_follows_the_value_and_nothing_else(way):
    assert printed(way, 1) == printed(way, 1) != printed(way, 2)


@pytest.mark.slow
def test_fingerprints_are_equal_across_processes():
    program = "from tests.study.test_fingerprints import *; print(json.dumps([printed(w, 1) for w in WAYS]))"
    other = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True)
    assert json.loads(other.stdout) == [printed(way, 1) for way in WAYS]


@pytest.mark.parametrize(
    ("way", "is_alike"),
    [
        ("seed = X; it = lambda: closed(seed)", True),
        ("it = functools.partial(closed, seed=X)", True),
        ("it = types.SimpleNamespace(seed=X, out=f'runs/{X}/notes.txt')", True),
        ("seed = X; it = lambda: closed([9.8, 1, 20][seed])", False),
        ("it = types.SimpleNamespace(gravity=X)", False),
    ],
)
def test_a_runs_own_seed_and_folder_do_not_set_it_apart(way, is_alike):
    assert (printed(way, 1, seed=1) == printed(way, 2, seed=2)) == is_alike


@pytest.mark.parametrize(
    ("way", "is_alike"),
    [
        ("seen = collections.defaultdict(list, a=[X])\ndef it(k): seen[k].append(1)", True),
        ("seen = {'a': [X]}\ndef it(k): seen.setdefault(k, []).append(1)", True),
        ("seen = {'a': X}\ndef it(k): seen[k] = 1; seen[k] += 1", True),
        ("seen = {X}\ndef it(k): seen.add(k)", True),
        ("calls = X\ndef it(): global calls; calls += 1", True),
        ("class it:\n  made = X\n  def __init__(self): it.made += 1", True),
        ("seen = {'a': X}\ndef it(k): seen[k] = 1; return seen['a']", False),
        ("seen = {'a': X}\ndef it(out): out[0] = seen['a']", False),
        ("seen = {'a': X}\ndef it(out): out[seen['a']] = 0", False),
        ("seen = {'a': X}\ndef it(out): out.append(seen['a'])", False),
        ("parts = [closed(X)]\ndef it(env): parts[0].update(env)", False),
        ("step = X\ndef it(total): total += step", False),
        ("calls = X\ndef it(): global calls; calls += 1; return calls", False),
        ("class it:\n  level = X\n  def __init__(self): it.level += 1; self.g = it.level", False),
        ("class it:\n  level = X\n  def __init__(self): self.level += 1", False),
    ],
)
def test_what_is_only_counted_or_collected_does_not_set_runs_apart(way, is_alike):
    assert (printed(way, 1) == printed(way, 2)) == is_alike


def test_what_cannot_be_read_equals_nothing():
    way = "import torch; it = closed(torch.zeros(2, device='meta'))"
    assert printed(way, 1) != printed(way, 1)


def test_no_credential_is_written():
    way = "it = types.SimpleNamespace(password='swordfish', header='Bearer swordfish', mode='hard')"
    assert "swordfish" not in str(printed(way, 1))
    assert printed(way, 1)["env/mode"] == "'hard'"


TINY = (*QUICK, *SMALL["ppo"], "total_steps=64", "eval.max_steps=5")


class Counts(rl.Callback):
    def __init__(self, rate):
        self.rate, self.rounds = rate, 0

    def on_round(self, run):
        self.rounds += 1


def names(*pooled):
    return [(group.env, group.variant, len(group.runs)) for group in grouped([Path("runs")], pooled)]


@pytest.mark.slow
def test_closures_and_callbacks_arguments_name_their_rows():
    def pendulum(gravity):
        return lambda: gym.make("Pendulum-v1", g=gravity)

    for seed, (gravity, rate) in enumerate([(1.0, 0.1), (1.0, 0.1), (1.0, 0.2), (20.0, 0.1)]):
        rl.fit(*TINY, f"seed={seed}", env=pendulum(gravity), callbacks=[Counts(rate)], folder=f"runs/{seed}")
    assert names() == [
        ("<lambda> env/gravity=1.0", "ppo callbacks.Counts/rate=0.1", 2),
        ("<lambda> env/gravity=1.0", "ppo callbacks.Counts/rate=0.2", 1),
        ("<lambda> env/gravity=20.0", "ppo callbacks.Counts/rate=0.1", 1),
    ]
    assert names("callbacks", "env/gravity") == [("<lambda>", "ppo", 4)]


@pytest.mark.slow
def test_a_resume_is_exact_with_the_same_callback_and_not_with_another():
    callback = Counts(0.1)
    rl.fit(*TINY, callbacks=[callback], folder="runs/0")
    assert rl.fit("resume=runs/0", "total_steps=128", callbacks=[callback]).summary["exact"]
    assert rl.fit("resume=runs/0", "total_steps=192", callbacks=[Counts(0.1)]).summary["exact"]
    assert not rl.fit("resume=runs/0", "total_steps=256", callbacks=[Counts(0.2)]).summary["exact"]


@pytest.mark.slow
def test_a_warm_start_from_other_weights_and_a_raised_budget_are_other_variants():
    for seed in range(3):
        if seed != 1:
            shutil.rmtree("source", ignore_errors=True)
            train("source", *TINY, f"seed={seed}")
        train(f"runs/{seed}", *TINY, "init_from=source", f"seed={seed}", "total_steps=128")
    assert sorted(count for *_, count in names()) == [1, 2]
    train("runs/3", *TINY, "init_from=source", "seed=3")
    run_here("train.py", "resume=runs/3", "total_steps=128")
    assert names("init_from") == [("pendulum", "ppo", 3), ("pendulum", "ppo extended=64", 1)]


def test_stored_runs_without_fingerprints_are_pooled_only_on_request():
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/reports.zip")
    Path("fitted").rename("runs")
    assert names() == [("<lambda>", "ppo folder=0", 1), ("<lambda>", "ppo folder=1", 1)]
    assert names("folder") == [("<lambda>", "ppo", 2)]


@pytest.mark.slow
def test_a_stored_sweep_grows_and_is_reported_as_one_on_request(capsys):
    shutil.unpack_archive(ROOT / "tests/data/release-0.2/reports.zip")
    Path("sweep").rename("runs")
    overrides = json.loads(Path("runs/sweep.json").read_text())["jobs"]["0"]
    run_here("train.py", "-m", *merged(*overrides, "seed=0,1,2", "hydra.sweep.dir=runs"))
    assert "Skipping 2 finished jobs" in capsys.readouterr().err
    assert names() == [("pendulum", "ppo code=1", 2), ("pendulum", "ppo code=2", 1)]
    run_here("rl.report", "runs", "--pool", "code")
    assert "| pendulum | ppo | 3 |" in capsys.readouterr().out
