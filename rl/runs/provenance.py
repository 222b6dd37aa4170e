"""What a run was made with: the command, the code, the packages and the machine."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from rl.config.secrets import scrubbed_text
from rl.core.version import __version__
from rl.system.resources import usable_cores

_LONGEST_DIFF = 1 << 20


def provenance(
    overrides: list[str], import_paths: list[str], code: dict[str, str], save_diff: bool
) -> dict[str, Any]:
    """The record of one start of a run. `code` has the hashes of the modules that it runs."""
    folders = (Path.cwd(), Path(__file__).parents[1], *map(Path, import_paths))
    tops = dict.fromkeys(_git(folder, "rev-parse", "--show-toplevel").strip() for folder in folders)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "overrides": [scrubbed_text(override) for override in overrides],
        "git": [_repository(Path(top), save_diff) for top in tops if top],
        "code": code,
        "manyfold": __version__,
        "python": sys.version,
        "packages": packages(),
        "hardware": _hardware(),
    }


def _git(folder: Path, *arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _repository(top: Path, save_diff: bool) -> dict[str, Any]:
    """An uncommitted edit may hold a credential, so by default only hashes are kept."""
    tracked = "--", ".", ":(exclude,glob)**/.env*"
    changed = _git(top, "diff", "HEAD", "--name-only", "--no-renames", "-z", *tracked).split("\0")[:-1]
    untracked = _git(top, "ls-files", "--others", "--exclude-standard", "--directory")
    found = {
        "path": str(top),
        "commit": _git(top, "rev-parse", "HEAD").strip() or None,
        "untracked": untracked.splitlines()[:100],
        "changed": {name: _sha256(top / name) for name in changed},
    }
    if not save_diff:
        return found
    diff = _git(top, "diff", "HEAD", "--no-ext-diff", "--no-color", *tracked)
    return found | {"diff": scrubbed_text(diff[:_LONGEST_DIFF]), "diff_is_whole": len(diff) <= _LONGEST_DIFF}


def _sha256(path: Path) -> str | None:
    """None for a file that was deleted."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@functools.cache
def packages() -> dict[str, str]:
    """Each installed package's version. Parsing the whole metadata would slow every start noticeably."""
    found: dict[str, str] = {}
    for package in metadata.distributions():
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{field}: (.*)", text, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            found.setdefault(name[1].lower(), version[1])
    return dict(sorted(found.items()))


def _hardware() -> dict[str, Any]:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = model[1] if model else processor
    return {
        "system": platform.platform(),
        "processor": processor,
        "cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        **arithmetic(),
    }


def arithmetic() -> dict[str, Any]:
    """The software and hardware that decide how torch rounds."""
    return {
        "torch": str(torch.__version__),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    }
