"""Built libraries on disk, each under the hash of its source, flags, compiler and processor."""

import _ctypes
import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import platformdirs

from rl.compile.tracing import Untraceable
from rl.core.errors import warn_once

_FLAGS = ["-std=c++17", "-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w"]
_FLAGS += ["-ffp-contract=fast", "-shared", "-fPIC"]
_FLAGS += ["--param", "vect-max-peeling-for-alignment=0"]  # Or rounding could depend on an address.
_FLAGS += ["-march=native", "-mprefer-vector-width=512"] if platform.machine() in ("x86_64", "AMD64") else []
MOST_BYTES = 100_000_000  # In the folder: a thousand entries or more.
_PATIENCE = 600  # Seconds to wait for a build, this job's or another's.


def compiler() -> list[str] | None:
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if shutil.which(command[0]) else None


def folder() -> Path:
    return Path(os.environ.get("MANYFOLD_CACHE") or platformdirs.user_cache_path("manyfold"))


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(
        command, input=source, capture_output=True, text=True, timeout=_PATIENCE, start_new_session=True
    )  # In its own session, so that Ctrl-C does not pass for a failed build.
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise Untraceable(f"{command[0]} cannot build it ({cause[:200]})")
    return done.stdout


@functools.cache
def _toolchain(*command: str) -> str:
    """The compiler's own macros tell its version, the C library's, and the processor's instructions."""
    macros = _run([*command, *_FLAGS, "-x", "c++", "-E", "-dM", "-"], "#include <climits>")
    return hashlib.sha256("\n".join([*_FLAGS, *sorted(macros.splitlines())]).encode()).hexdigest()


def toolchain() -> str | None:
    """A short hash of the compiler, flags and processor, which decide the rounding. None if none works."""
    try:
        return _toolchain(*command)[:8] if (command := compiler()) else None
    except Untraceable:
        return None


def library(source: str) -> ctypes.CDLL:
    """Builds the source, or loads it from the cache. Concurrent jobs build it once."""
    if (command := compiler()) is None:
        raise Untraceable("no C++ compiler was found")
    key = hashlib.sha256("\n".join([*command, _toolchain(*command), source]).encode()).hexdigest()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        own, entry = Path(scratch, f"{key}.so"), folder() / key

        def build() -> bytes:
            _run([*command, *_FLAGS, "-x", "c++", "-", "-lm", "-o", str(own)], source)
            return own.read_bytes()

        try:
            entry.parent.mkdir(0o700, parents=True, exist_ok=True)
            with filelock.FileLock(f"{entry}.lock", timeout=_PATIENCE):
                stored = entry.read_bytes() if entry.exists() else b""
                if stored[:32] == _checksum(key, stored[32:]):
                    own.write_bytes(stored[32:])  # A copy, which no later damage to the entry can reach.
                    entry.touch()
                else:
                    built = build()
                    entry.write_bytes(_checksum(key, built) + built)
                    _prune(entry.parent)
        except OSError as error:
            warn_once(f"Compiled code cannot be kept in {folder()} ({error.strerror}). Set MANYFOLD_CACHE.")
            build()
        return ctypes.CDLL(str(own))


def _prune(cache: Path) -> None:
    """Drops the entries that were used longest ago. Other jobs may be doing the same."""
    entries = []
    for path in cache.glob("[0-9a-f]" * 64):
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES:
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)


def unload(library: ctypes.CDLL) -> None:
    """ctypes never unloads a library by itself."""
    getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")(library._handle)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
