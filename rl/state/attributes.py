"""State that ordinary Python code keeps in attributes, outside any `state_dict`."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from rl.core.agent import Policy
from rl.core.errors import ConfigError, warn_once
from rl.state.probes import misfit
from rl.state.values import SCALARS, Reader, State, UnrestorableError, Writer, attributes, digest, is_ours

Changes = dict[str, dict[str, State]]  # By their owner's path and their name.

IN_WEIGHTS = "_attributes"  # The entry of a policy's weights that holds its attributes,
PROBE = "_probe"  # and the one that says how it acted.


class Attributes:
    """Finds the attributes of an object and its modules that have changed since now.

    `saved` is a module that the object may refer to, and that is saved by other means.
    """

    def __init__(self, root: object, saved: nn.Module | None = None) -> None:
        self._root, self._saved = root, saved
        self._first = {(path, name): digest(state) for path, name, state, _ in self._states()}
        self._shared = _shared_digests(root)

    def _states(self) -> Iterator[tuple[str, str, State, Reader]]:
        known: dict[int, str] | None = None
        scalars = Reader({})
        for path, owner in _owners(self._root).items():
            ours = _package(owner) == "rl"
            for name, value in attributes(owner).items():
                if type(value) in SCALARS:
                    yield path, name, value, scalars
                elif (not ours or _is_users(value)) and not _is_accelerated(owner, name, value):
                    known = known or {id(v): key for key, v in _known(self._saved or self._root).items()}
                    reader = Reader(known)
                    yield path, name, reader(value), reader

    def changes(self, and_arrays: bool = False) -> Changes:
        """One that has ever been found changed is always among them, so the last changes stand for all.

        `and_arrays` adds those that hold a tensor or an array, which another seed might draw otherwise.
        """
        found: Changes = {}
        for path, name, state, reader in self._states():
            if self._first.get((path, name)) != digest(state):
                self._first.pop((path, name), None)
            if (path, name) not in self._first or (and_arrays and reader.has_arrays):
                found.setdefault(path, {})[name] = state
        return found

    def note_unlike(self, fresh: object) -> None:
        """What a newly built one has otherwise counts as changed, such as a number that a warm start gave."""
        theirs = Attributes(fresh)._first
        self._first = {key: own for key, own in self._first.items() if theirs.get(key) == own}

    def unsaved(self) -> list[str]:
        """The state that `changes` lacks."""
        found = [
            f"{_dotted(p, n)} ({reader.unreadable})"
            for p, n, _, reader in self._states()
            if reader.unreadable
        ]
        now = _shared_digests(self._root)
        return found + [name for name, before in self._shared.items() if now.get(name) != before]

    def load(self, changes: Changes) -> list[str]:
        """Returns those that did not come back the same."""
        lost = apply(self._root, changes, self._saved)
        now = {(path, name): digest(state) for path, name, state, _ in self._states()}
        for path, own in changes.items():
            for name, state in own.items():
                self._first.pop((path, name), None)
                lost += [] if now.get((path, name)) == digest(state) else [_dotted(path, name)]
        return list(dict.fromkeys(lost))


def apply(root: object, changes: Changes, saved: nn.Module | None = None) -> list[str]:
    """Returns those that could not be set. They stay as they are."""
    if not changes:
        return []
    owners, writer, lost = _owners(root), Writer(_known(saved or root)), []
    for path, own in changes.items():
        for name, state in own.items():
            try:
                writer.set(owners[path], name, state)
            except (UnrestorableError, KeyError, ValueError, RuntimeError, AttributeError):
                lost.append(_dotted(path, name))
    return lost


def set_weights(policy: nn.Module, weights: dict[str, Any]) -> list[str]:
    """Returns the attributes that could not be set."""
    policy.load_state_dict({n: value for n, value in weights.items() if n not in (IN_WEIGHTS, PROBE)})
    return apply(policy, weights.get(IN_WEIGHTS, {}))


def load_weights(policy: Policy, weights: dict[str, Any]) -> None:
    """Into a copy in evaluation mode, which must then act as the policy did."""
    lost = ", ".join(set_weights(policy, weights))
    if PROBE not in weights:
        if lost:  # It must still open.
            warn_once(f"The policy lacks its {lost}, and its checkpoint is too old to show if that matters.")
    elif found := misfit(policy, weights[PROBE]):
        cause = (
            f"It lacks its {lost}" if lost else "Its code, a global variable or a hook differs from training"
        )
        raise ConfigError(
            f"The loaded policy {found}, so it is not the policy that trained. {cause}. Build it with the "
            "code that trained it, and make in its constructor whatever was done to it later."
        )


def _dotted(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def _owners(root: object) -> dict[str, Any]:
    return dict(root.named_modules()) if isinstance(root, nn.Module) else {"": root}


def _known(root: object) -> dict[str, Any]:
    """A module's parts that its `state_dict` covers."""
    if not isinstance(root, nn.Module):
        return {"": root}
    modules = _owners(root)
    loose = {id(value) for module in modules.values() for value in attributes(module).values()}
    buffers = {name: buffer for name, buffer in root.named_buffers() if id(buffer) not in loose}
    return modules | dict(root.named_parameters()) | buffers


def _is_accelerated(owner: object, name: str, value: object) -> bool:
    """Whether it is what `accelerate` puts in a method's place: that method, or our wrapper of it."""
    method = getattr(type(owner), name, None)
    return callable(method) and (is_ours(value) or getattr(value, "__func__", None) is method)


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_users(value: object) -> bool:
    return _package(value) not in {"rl", "torch", "numpy", "gymnasium", *sys.stdlib_module_names}


def _shared_digests(root: object) -> dict[str, bytes]:
    """Of the data in the user's classes, and in the global variables that their methods name."""
    found: dict[str, Any] = {}
    kinds = {kind for owner in _owners(root).values() if _is_users(owner) for kind in type(owner).__mro__}
    for kind in (
        kind for kind in kinds if kind.__module__.partition(".")[0] not in ("rl", "torch", "builtins")
    ):
        for name, value in vars(kind).items():
            if isinstance(value, types.FunctionType):
                names = value.__globals__.keys() & value.__code__.co_names
                found |= {f"global variable {own}": value.__globals__[own] for own in names}
            elif not name.startswith("__"):
                found[f"class attribute {kind.__name__}.{name}"] = value
    digests = {}
    for name, value in found.items():
        with contextlib.suppress(Exception):
            digests[name] = digest(Reader({}, most_values=10_000)(value))
    return digests
