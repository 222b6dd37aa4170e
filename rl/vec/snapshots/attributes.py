"""The state in an env's attributes: what can be put back, and whether all came out the same."""

import contextlib
import marshal
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium import Wrapper, wrappers

from rl.envs.wrapper_stack import is_simulator, layers, saves_all_inside, saves_itself
from rl.envs.wrappers import Copies, FlatActions
from rl.state.trees import (
    LARGE,
    SCALARS,
    Freezer,
    OpaqueError,
    Path,
    Thawer,
    Tree,
    digest,
    is_transparent,
    members,
)

_ITSELF = "state_dict()"
_LIBRARIES = ("builtins", "typing", "abc", "gymnasium.", "pettingzoo.", "rl.")
_SKIPPED = (wrappers.PassiveEnvChecker, wrappers.OrderEnforcing, FlatActions)


class Scan(NamedTuple):
    trees: dict[Path, Tree]  # By the layer's number and the attribute's name.
    names: dict[Path, str]  # As `Class.attribute`.
    opaque: list[str]  # What could not be read.
    size: int  # About the microseconds that it took.

    def fields(self) -> dict[Path, Tree]:
        """Objects are taken apart, so that their constant parts need not be saved."""
        return {inner: leaf for path, tree in self.trees.items() for inner, leaf in _fields(path, tree)}

    def digests(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for path, tree in self.trees.items():  # Two layers may be of one class.
            found[self.names[path]] = digest((found.get(self.names[path]), tree))
        return found


def scan(env: Any, whole: bool = True, by_state_dict: bool = True, saving: bool = False) -> Scan:
    """A layer with a `state_dict` answers for all inside it. Of a known simulator, only scalars are read."""
    freeze, every = Freezer(whole, by_state_dict, saving), list(layers(env))
    trees, names, opaque = {}, {}, []
    for number, layer in enumerate(every):
        freeze.know(layer, (number,))
        if isinstance(layer, Wrapper) and isinstance(layer.env, Copies):
            freeze.know(layer.env, (number + 1,))
    for number, layer in enumerate(every):
        kind, own = type(layer), members(layer)
        if native := by_state_dict and saves_itself(layer):
            own = {_ITSELF: layer}
        elif kind in _SKIPPED or kind.__module__ == "rl.envs.teams":
            own = {}
        elif is_simulator(layer):
            own = {name: value for name, value in own.items() if type(value) in SCALARS}
        elif not is_transparent(layer):
            opaque.append(f"{kind.__name__} is compiled code")
        for name in sorted(own):
            names[number, name] = shown = f"{kind.__name__}.{name}"
            try:
                trees[number, name] = freeze(layer.state_dict() if native else own[name], (number, name))
            except OpaqueError as error:
                opaque.append(f"{shown} holds {error}")
            except Exception as error:  # A structure too deep to walk, or a `state_dict` before any reset.
                opaque.append(f"{shown} raised {type(error).__name__} when read")
        if native and saves_all_inside(layer):
            break
    return Scan(trees, names, opaque, freeze.nodes)


def _is(tree: Tree, kind: str) -> bool:
    return type(tree) is tuple and tree[0] == kind


def _fields(path: Path, tree: Tree) -> Iterator[tuple[Path, Tree]]:
    if _is(tree, "object"):
        for name, inner in tree[2]:
            yield from _fields((*path, name), inner)
    else:
        yield path, tree


def differences(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    return sorted(name for name in saved.keys() | now.keys() if saved.get(name) != now.get(name))


class Attributes:
    """Saves those that have changed since it was made, as far as they are small and plain."""

    def __init__(self, env: Any) -> None:
        self._env = env
        fields = scan(env, saving=True).fields()
        # A random stream is always saved, as a new env may seed it otherwise.
        self._first = {path: digest(tree) for path, tree in fields.items() if not _is(tree, "random")}

    def changed(self, now: Scan) -> list[tuple[Path, Tree]]:
        changed = {path: tree for path, tree in now.fields().items() if self._first.get(path) != digest(tree)}
        sizes, room = {path: len(marshal.dumps(tree, 2)) for path, tree in changed.items()}, LARGE
        for path in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[path]) < 0:
                del changed[path]
        return list(changed.items())

    def load(self, fields: dict[Path, Tree]) -> None:
        """As many as it can. Only comparing digests afterwards tells whether that was enough."""
        present, thaw = scan(self._env, saving=True).fields(), Thawer(self._find)
        for path, tree in fields.items():
            if path in present and digest(present[path]) == digest(tree):
                continue
            with contextlib.suppress(Exception):
                owner = self._find(path[:-1])
                if path[-1] == _ITSELF:
                    owner.load_state_dict(thaw(tree, None, path))
                else:
                    value = thaw(tree, getattr(owner, path[-1], None), path)
                    (object.__setattr__ if is_transparent(owner) else setattr)(owner, path[-1], value)

    def _find(self, path: Path) -> Any:
        value = list(layers(self._env))[path[0]]
        for part in path[1:]:
            if isinstance(part, str):
                value = getattr(value, part)
            else:
                value = list(value.values() if isinstance(value, dict) else value)[part]
        return value


def shared_digests(env: Any) -> dict[str, str]:
    """Of what the env's code keeps outside the env: in its classes, in closures and in global variables."""
    found: dict[str, Any] = {}
    functions: list[Any] = []
    for layer in layers(env):
        for kind in () if is_simulator(layer) else type(layer).__mro__:
            if not kind.__module__.startswith(_LIBRARIES):
                for name, value in vars(kind).items():
                    value = getattr(value, "fget", getattr(value, "__func__", value))
                    if isinstance(value, types.FunctionType):
                        functions.append(value)
                    elif not name.startswith("__") and name != "metadata":
                        found[f"{kind.__name__}.{name}"] = value
    for function in functions:  # It grows by the helpers of the same module.
        found[function.__qualname__] = function
        for name in function.__globals__.keys() & _names(function.__code__):
            value = function.__globals__[name]
            if not isinstance(value, types.FunctionType):
                found[f"{function.__module__}.{name}"] = value
            elif value.__module__ == function.__module__ and value not in functions:
                functions.append(value)
    digests = {}
    for name, value in found.items():
        with contextlib.suppress(Exception):
            digests[name] = digest(Freezer(whole=False)(value))
    return digests


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
