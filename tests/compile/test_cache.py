import gc
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from rl.compile import guards
from rl.compile.accelerator import Accelerator
from rl.compile.cpp import cache
from tests.commands import ROOT, SMALL, resume, train

SOURCE = 'extern "C" int answer() { return %d; }'


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """An empty cache, and a compiler that notes each library that it builds."""
    Path("builds").touch()
    Path("cxx").write_text(
        f'#!/bin/sh\ncase "$*" in *" -o "*) echo >> {Path.cwd()}/builds;; esac\nexec c++ "$@"\n'
    )
    Path("cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(Path("cxx").resolve()))
    monkeypatch.setenv("MANYFOLD_CACHE", str(Path("cache").resolve()))
    return lambda: len(Path("builds").read_text())


def test_an_entry_is_built_once_and_again_if_it_is_damaged_or_anothers(builds):
    assert [cache.library(SOURCE % n).answer() for n in (1, 1)] == [1, 1]
    (entry,) = (path for path in Path("cache").iterdir() if not path.suffix)
    assert (cache.library(SOURCE % 2).answer(), builds()) == (2, 2)
    (other,) = (path for path in Path("cache").iterdir() if not path.suffix and path != entry)
    whole = entry.read_bytes()
    for count, damaged in enumerate((b"", whole[:5000], whole[:-1] + b"?", other.read_bytes()), 3):
        entry.write_bytes(damaged)
        assert [cache.library(SOURCE % 1).answer() for _ in range(2)] == [1, 1]
        assert builds() == count


def test_another_processor_or_compiler_has_other_entries(builds, monkeypatch):
    cache.library(SOURCE % 1)
    Path("cxx").write_text(Path("cxx").read_text().replace('"$@"', '"$@" -D__AVX1024__'))
    cache._toolchain.cache_clear()
    cache.library(SOURCE % 1)
    assert builds() == 2


def test_jobs_that_start_together_build_once(builds):
    code = f"from rl.compile.cpp import cache; print(cache.library({SOURCE % 7!r}).answer())"
    jobs = [
        subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) for _ in range(4)
    ]
    assert [int(job.communicate(timeout=60)[0]) for job in jobs] == [7] * 4
    assert builds() == 1


def test_an_edit_is_never_served_old_code(builds):
    guards._first_change()  # A process builds the guard's loop once.
    before = builds()
    for text, expected, count in (("x * 2", 6, 1), ("x * 2", 6, 1), ("x * 4", 12, 2), ("x + 4", 7, 3)):
        Path("own.py").write_text(f"def step(x):\n    return {text}\n")
        step = runpy.run_path("own.py")["step"]
        assert (Accelerator(compiles=True)(step)(torch.tensor(3.0)), builds() - before) == (expected, count)


def test_a_cache_that_cannot_be_written_is_done_without(caplog):
    Path("cache").touch()
    assert cache.library(SOURCE % 3).answer() == 3
    assert "MANYFOLD_CACHE" in caplog.text


def test_a_compiler_that_fails_leaves_the_step_eager(caplog):
    Path("cxx").write_text("#!/bin/sh\necho 'error: out of luck' >&2; exit 1\n")
    assert Accelerator(compiles=True)(torch.neg)(torch.tensor(3.0)) == -3
    assert "out of luck" in caplog.text


@pytest.mark.slow
def test_a_resume_with_another_compiler_is_not_exact(capsys):
    train("run", *SMALL["a2c"], "compile=true", "total_steps=60")
    assert resume("run", "total_steps=120")["exact"]
    Path("cxx").write_text(Path("cxx").read_text().replace('"$@"', '"$@" -D__NEWER__'))
    cache._toolchain.cache_clear()
    assert not resume("run", "total_steps=180")["exact"]
    assert "the C++ compiler was" in capsys.readouterr().err


def test_the_entries_that_were_used_longest_ago_make_room(builds, monkeypatch):
    for number in (1, 2, 1):
        cache.library(SOURCE % number)
    entries = [path for path in Path("cache").iterdir() if not path.suffix]
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * entries[0].stat().st_size)
    Path("cache/notes").write_bytes(bytes(100_000))
    cache.library(SOURCE % 3)
    assert len([path for path in Path("cache").iterdir() if not path.suffix]) == 3  # With the notes.
    assert (cache.library(SOURCE % 1).answer(), cache.library(SOURCE % 3).answer(), builds()) == (1, 3, 3)
    assert (cache.library(SOURCE % 2).answer(), builds()) == (2, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_closing_unloads_the_code_and_frees_what_the_step_has_read():
    def libraries():
        return {
            line.split()[-2]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if ".so (del" in line
        }

    guards._first_change()
    gc.collect()
    before, accelerator, table = libraries(), Accelerator(compiles=True), [torch.ones(3)]
    step, held = accelerator(lambda x: x * table[0]), weakref.ref(table[0])
    gc.disable()
    try:
        assert step(torch.ones(3)).sum() == 3
        assert len(libraries() - before) == 1
        table.clear()
        accelerator.close()
        assert (libraries(), held()) == (before, None)
    finally:
        gc.enable()
