"""Saving, restoring and comparing the attributes of an env and its wrappers."""

import contextlib
import marshal
from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium import Wrapper, wrappers

from rl.envs.wrapper_stack import is_simulator, layers, saves_all_inside
from rl.envs.wrappers import Copies, FlatActions
from rl.state.introspection import is_transparent, saves_itself
from rl.state.trees import LARGE, SCALARS, OpaqueError, Path, Tree, Writer, digest
from rl.vec.snapshots.env_trees import EnvReader, env_members

_STATE_DICT = "state_dict()"  # The name under which a layer's `state_dict` is filed among attributes.
_SKIPPED = (wrappers.PassiveEnvChecker, wrappers.OrderEnforcing, FlatActions)


class Scan(NamedTuple):
    """The attributes of all of an env's layers, which are its wrappers and the env itself."""

    trees: dict[Path, Tree]  # By the layer's number and the attribute's name.
    names: dict[Path, str]  # For messages, as `Class.attribute`.
    opaque: list[str]  # Descriptions of the attributes that could not be read.
    size: int  # The number of values read. Each takes about a microsecond.

    def fields(self) -> dict[Path, Tree]:
        """The trees, with each object split into its attributes, so that only changed ones need saving."""
        return {inner: leaf for path, tree in self.trees.items() for inner, leaf in _fields(path, tree)}

    def digests(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for path, tree in self.trees.items():  # Two layers may be of one class.
            found[self.names[path]] = digest((found.get(self.names[path]), tree))
        return found


def scan(env: Any, hash_large: bool = True, by_state_dict: bool = True, saving: bool = False) -> Scan:
    """A layer's `state_dict` covers the layers inside it. Of a known simulator, only scalars are read."""
    read, every = EnvReader(hash_large, by_state_dict, saving), list(layers(env))
    trees, names, opaque = {}, {}, []
    for number, layer in enumerate(every):
        read.know(layer, (number,))
        if isinstance(layer, Wrapper) and isinstance(layer.env, Copies):
            read.know(layer.env, (number + 1,))
    for number, layer in enumerate(every):
        kind, fields = type(layer), env_members(layer)
        if native := by_state_dict and saves_itself(layer):
            fields = {_STATE_DICT: layer}
        elif kind in _SKIPPED or kind.__module__ == "rl.envs.teams":
            fields = {}
        elif is_simulator(layer):
            fields = {name: value for name, value in fields.items() if type(value) in SCALARS}
        elif not is_transparent(layer):
            opaque.append(f"{kind.__name__} is compiled code")
        for name in sorted(fields):
            names[number, name] = shown = f"{kind.__name__}.{name}"
            try:
                trees[number, name] = read(layer.state_dict() if native else fields[name], (number, name))
            except OpaqueError as error:
                opaque.append(f"{shown} holds {error}")
            except Exception as error:  # A structure too deep to walk, or a `state_dict` before any reset.
                opaque.append(f"{shown} raised {type(error).__name__} when read")
        if native and saves_all_inside(layer):
            break
    return Scan(trees, names, opaque, read.nodes)


def _is(tree: Tree, kind: str) -> bool:
    return type(tree) is tuple and tree[0] == kind


def _fields(path: Path, tree: Tree) -> Iterator[tuple[Path, Tree]]:
    if _is(tree, "object"):
        for name, inner in tree[2]:
            yield from _fields((*path, name), inner)
    else:
        yield path, tree


class Attributes:
    """Saves and restores the env's attributes that change after this object is made, up to `LARGE` bytes."""

    def __init__(self, env: Any) -> None:
        self._env = env
        fields = scan(env, saving=True).fields()
        # A random generator always counts as changed, because a new env may seed it differently.
        self._first = {path: digest(tree) for path, tree in fields.items() if not _is(tree, "random")}

    def changed(self, now: Scan) -> list[tuple[Path, Tree]]:
        changed = {path: tree for path, tree in now.fields().items() if self._first.get(path) != digest(tree)}
        sizes, room = {path: len(marshal.dumps(tree, 2)) for path, tree in changed.items()}, LARGE
        for path in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[path]) < 0:
                del changed[path]
        return list(changed.items())

    def load(self, fields: dict[Path, Tree]) -> None:
        """Skips the fields that cannot be restored. The caller finds those by comparing digests."""
        present, writer = scan(self._env, saving=True).fields(), Writer(self._find)
        for path, tree in fields.items():
            if path in present and digest(present[path]) == digest(tree):
                continue
            with contextlib.suppress(Exception):
                owner = self._find(path[:-1])
                if path[-1] == _STATE_DICT:
                    owner.load_state_dict(writer(tree, None, path))
                else:
                    writer.set(owner, path[-1], tree, path)

    def _find(self, path: Path) -> Any:
        value = list(layers(self._env))[path[0]]
        for part in path[1:]:
            if isinstance(part, str):
                value = getattr(value, part)
            else:
                value = list(value.values() if isinstance(value, dict) else value)[part]
        return value
