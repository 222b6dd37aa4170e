"""Noticing that Python code was edited between two starts of a run, or two runs of a variant."""

import ast
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from rl.config.nodes import Config
from rl.system.authorship import is_installed

_imports: dict[int, object] = {}  # Keeps module specs alive, since `_hash` is cached by their ids.


def code_hashes(folders: list[str], config: Config) -> dict[str, str]:
    """A hash for each imported module that is Manyfold's or lies in the user's `folders`, by its name.

    The user's modules that the config names count too, with those that they import. These may be imported
    only later, or only in an env's process.
    """
    files = {}
    for name, module in list(sys.modules.items()):
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        prefixes = tuple(f"{folder}{os.sep}{package}{end}" for folder in folders for end in (os.sep, ".py"))
        if isinstance(file, str) and (package == "rl" or file.startswith(prefixes)) and os.path.isfile(file):
            files[name] = file
    found, waiting, seen = {}, list(_named_modules(config)), set()
    while waiting:
        if (name := waiting.pop()) not in seen and (file := _users_file(name)):
            files[name] = file
            waiting += [name.rpartition(".")[0], *_imported_by(name, file, os.stat(file).st_mtime_ns)]
        seen.add(name)
    for name, file in files.items():
        spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__") or object()
        found[name] = _hash(file, id(_imports.setdefault(id(spec), spec)))
    return dict(sorted(found.items()))


@functools.cache
def _hash(file: str, spec_id: int) -> str:
    """Reads a file once per import, since a sweep's later jobs run the code that its first job imported."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def _named_modules(node: Any, key: str = "") -> Iterator[str]:
    """Yields all that may be a module's name: in a `_target_`, an env's id, or a `module:name` value."""
    if isinstance(node, (dict, list)):
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _named_modules(item, str(name))
    elif isinstance(node, str) and (key in ("_target_", "id") or ":" in node):
        parts = match[0].split(".") if (match := re.match(r"\w+(\.\w+)*", node)) else []
        yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def _users_file(name: str) -> str | None:
    """Finds a module's file without importing it. None for an installed module or the main script."""
    if name.partition(".")[0] in ("", "__main__", "rl", "torch", *sys.stdlib_module_names):
        return None
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name not in sys.modules:
        paths = None
        for part in name.split("."):
            if (spec := PathFinder.find_spec(part, paths)) is None:
                return None
            file, paths = spec.origin, list(spec.submodule_search_locations or ())
    return file if isinstance(file, str) and os.path.isfile(file) and not is_installed(file) else None


@functools.cache
def _imported_by(name: str, file: str, modified: int) -> list[str]:
    package, names = name if Path(file).stem == "__init__" else name.rpartition(".")[0], []
    try:
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    except (SyntaxError, ValueError, ImportError):  # A compiled module, or one that cannot be imported.
        pass
    return names


def changed_modules(starts: Iterable[dict[str, Any]]) -> str:
    """Lists the modules whose hashes differ among these starts. The text is empty if none do."""
    seen: dict[str, set[str]] = {}
    for start in starts:
        for name, digest in start["code"].items():
            seen.setdefault(name, set()).add(digest)
    names = sorted(
        (name for name, hashes in seen.items() if len(hashes) > 1), key=lambda n: (n[:3] == "rl.", n)
    )
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
