"""The state that an agent, a policy or a callback keeps in plain attributes, outside any `state_dict`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rl.core.agent import Policy
from rl.core.errors import ConfigError, warn_once
from rl.state.module_trees import ModuleReader, ModuleWriter, attributes, is_machinery
from rl.state.probes import misfit
from rl.state.shared_variables import is_framework, shared_digests
from rl.state.trees import SCALARS, OpaqueError, Tree, digest
from rl.system.authorship import is_shipped

Changes = dict[str, dict[str, Tree]]  # By the path of the attribute's module, and then by its name.

# Besides its `state_dict`, a policy's saved weights have these two entries.
IN_WEIGHTS = "_attributes"  # The policy's changed attributes.
PROBE = "_probe"  # Some observations, with the actions that the policy took for them.


class Attributes:
    """Tracks which attributes of `root` and of its submodules change after this object is made.

    `saved` is a module to which `root` may refer, and which is saved by other means.
    """

    def __init__(self, root: object, saved: nn.Module | None = None) -> None:
        self._root, self._saved = root, saved
        self._unchanged = self._digests()
        self._shared = self._shared_digests()

    def _trees(self) -> Iterator[tuple[str, str, Tree, ModuleReader]]:
        """Each attribute's module path, name and tree, with the reader that made the tree."""
        known: dict[int, str] | None = None
        unused = ModuleReader()
        for path, owner in _owners(self._root).items():
            # Manyfold's modules keep their tensors in their `state_dict`, and all else but scalars is fixed.
            shipped = is_shipped(type(owner).__module__)
            for name, value in attributes(owner).items():
                if type(value) in SCALARS:
                    yield path, name, value, unused
                elif not (shipped and is_framework(type(value))) and not _is_accelerated(owner, name, value):
                    known = known or {id(v): key for key, v in _known(self._saved or self._root).items()}
                    reader = ModuleReader(known)
                    yield path, name, reader(value), reader

    def _digests(self) -> dict[tuple[str, str], str]:
        return {(path, name): digest(tree) for path, name, tree, _ in self._trees()}

    def _shared_digests(self) -> dict[str, str]:
        return shared_digests(_owners(self._root).values(), lambda: ModuleReader(max_nodes=10_000))

    def changes(self, and_arrays: bool = False) -> Changes:
        """The attributes that any call has ever found changed, so the latest result replaces earlier ones.

        `and_arrays` adds the attributes that hold a tensor or an array, whose values may depend on the seed.
        """
        found: Changes = {}
        for path, name, tree, reader in self._trees():
            if self._unchanged.get((path, name)) != digest(tree):
                self._unchanged.pop((path, name), None)
            if (path, name) not in self._unchanged or (and_arrays and reader.has_arrays):
                found.setdefault(path, {})[name] = tree
        return found

    def note_changed(self, changes: Changes) -> None:
        """Counts these attributes as changed, though that happened before this object was made."""
        self._unchanged = {(p, n): v for (p, n), v in self._unchanged.items() if n not in changes.get(p, ())}

    def note_unlike(self, fresh: object) -> None:
        """Counts as changed each attribute that differs in a newly built object, as after a warm start."""
        theirs = Attributes(fresh)._unchanged
        self._unchanged = {key: ours for key, ours in self._unchanged.items() if theirs.get(key) == ours}

    def unsaved(self) -> list[str]:
        """Describes what `changes` misses: unreadable values, and changed class or global variables."""
        found = [f"{_dotted(p, n)} ({r.unreadable})" for p, n, _, r in self._trees() if r.unreadable]
        now = self._shared_digests()
        return found + [name for name, before in self._shared.items() if now.get(name) != before]

    def load(self, changes: Changes) -> list[str]:
        """Restores the attributes, and returns the names of any that did not come back the same."""
        lost = apply(self._root, changes, self._saved)
        now = self._digests()
        for path, trees in changes.items():
            for name, tree in trees.items():
                self._unchanged.pop((path, name), None)
                if now.get((path, name)) != digest(tree):
                    lost.append(_dotted(path, name))
        return list(dict.fromkeys(lost))


def apply(root: object, changes: Changes, saved: nn.Module | None = None) -> list[str]:
    """Sets the attributes, and returns the names of any that could not be set."""
    if not changes:
        return []
    owners, writer, lost = _owners(root), ModuleWriter(_known(saved or root).__getitem__), []
    for path, trees in changes.items():
        for name, tree in trees.items():
            try:
                writer.set(owners[path], name, tree)
            except (OpaqueError, KeyError, TypeError, ValueError, RuntimeError, AttributeError):
                lost.append(_dotted(path, name))
    return lost


def set_weights(policy: nn.Module, weights: dict[str, Any]) -> list[str]:
    """Loads saved weights with their attributes, and returns the attributes that could not be set."""
    policy.load_state_dict({n: value for n, value in weights.items() if n not in (IN_WEIGHTS, PROBE)})
    return apply(policy, weights.get(IN_WEIGHTS, {}))


def load_weights(policy: Policy, weights: dict[str, Any]) -> None:
    """Loads saved weights into a policy in evaluation mode, and checks that it acts as the saved one did."""
    lost = ", ".join(set_weights(policy, weights))
    if PROBE not in weights:
        if lost:  # An old checkpoint must still open.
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
    """The submodules, parameters and buffers that a module's `state_dict` covers, by name."""
    if not isinstance(root, nn.Module):
        return {"": root}
    modules = _owners(root)
    loose = {id(value) for module in modules.values() for value in attributes(module).values()}
    buffers = {name: buffer for name, buffer in root.named_buffers() if id(buffer) not in loose}
    return modules | dict(root.named_parameters()) | buffers


def _is_accelerated(owner: object, name: str, value: object) -> bool:
    """Whether `value` is what `accelerate` puts in a method's place: that method, or its compiled form."""
    method = getattr(type(owner), name, None)
    return callable(method) and (is_machinery(value) or getattr(value, "__func__", None) is method)
