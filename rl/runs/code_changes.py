"""Noticing that Python files were edited between two starts of a run, or two runs of a variant."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def code_hashes(folders: list[str]) -> dict[str, str]:
    """Of the imported modules that are Manyfold's or lie in the user's `folders`, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        own = tuple(f"{folder}{os.sep}{package}{end}" for folder in folders for end in (os.sep, ".py"))
        if isinstance(file, str) and (package == "rl" or file.startswith(own)) and os.path.isfile(file):
            found[name] = _hash(file)
    return dict(sorted(found.items()))


@functools.cache  # A sweep's later jobs in this process run the code that its first job imported.
def _hash(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def changed_modules(starts: Iterable[dict[str, Any]]) -> str:
    """Those that differ among these entries of provenance.json, as text; empty if none do."""
    seen: dict[str, set[str]] = {}
    for start in starts:
        for name, digest in start.get("code", {}).items():
            seen.setdefault(name, set()).add(digest)
    names = sorted(name for name, digests in seen.items() if len(digests) > 1)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
