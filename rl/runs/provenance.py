"""What a run was made with: the command, the code, the packages and the machine."""

import contextlib
import functools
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

import rl
from rl.config.secrets import scrubbed_text
from rl.runs.code_changes import code_hashes
from rl.system.resources import usable_cores

_LONGEST_DIFF = 1 << 20


def provenance(overrides: list[str], import_paths: list[str]) -> dict[str, Any]:
    """One start of a run. Each repository's `diff` is its uncommitted change to tracked files."""
    folders = (Path.cwd(), Path(rl.__file__).parent, *map(Path, import_paths))
    tops = dict.fromkeys(_git(folder, "rev-parse", "--show-toplevel").strip() for folder in folders)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "overrides": [scrubbed_text(override) for override in overrides],
        "git": [_repository(Path(top)) for top in tops if top],
        "code": code_hashes(import_paths),
        "manyfold": rl.__version__,
        "python": sys.version,
        "packages": _packages(),
        "hardware": _hardware(),
    }


def _git(folder: Path, *arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _repository(top: Path) -> dict[str, Any]:
    diff = _git(top, "diff", "HEAD", "--no-ext-diff", "--no-color", "--", ".", ":(exclude,glob)**/.env*")
    untracked = _git(top, "ls-files", "--others", "--exclude-standard", "--directory")
    return {
        "path": str(top),
        "commit": _git(top, "rev-parse", "HEAD").strip() or None,
        "untracked": untracked.splitlines()[:100],
        "diff": scrubbed_text(diff[:_LONGEST_DIFF]),
        "diff_is_whole": len(diff) <= _LONGEST_DIFF,
    }


@functools.cache
def _packages() -> dict[str, str]:
    """Parsing each package's whole metadata would add a noticeable wait to every start."""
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
    """What decides how torch rounds."""
    return {
        "torch": str(torch.__version__),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    }
