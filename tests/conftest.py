import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import commands

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of the many children compiles the package anew.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Each full collection walks all the libraries that the tests have imported.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Read it or copy it; do not change it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    commands.train(
        folder, *commands.SMALL["ppo"], "total_steps=600", "checkpoint.every=200", "eval.every=200"
    )
    return folder


@pytest.fixture
def trace_only(monkeypatch):
    """The trace, run as it is. Building its C++ takes a second or so for each step."""
    from rl.compile import graph
    from tests.compile.stand_ins import Interpreted

    monkeypatch.setattr(graph, "Program", Interpreted)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """One for all of pytest's processes, and not the user's."""
    base = tmp_path_factory.getbasetemp()
    os.environ["MANYFOLD_CACHE"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    )
