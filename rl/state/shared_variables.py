"""The state that code keeps outside its objects: in class attributes, closures and global variables.

A checkpoint does not hold this state. Comparing its digests shows whether a resume would miss a change.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from rl.state.introspection import module_of, names_used
from rl.state.trees import Reader, digest
from rl.system.authorship import is_shipped

_FRAMEWORKS = {"torch", "numpy", "gymnasium", "pettingzoo", *sys.stdlib_module_names}


def is_framework(kind: type) -> bool:
    """Whether the class is from Manyfold or from a library that Manyfold builds on, whose state is known."""
    return is_shipped(module_of(kind)) or module_of(kind).partition(".")[0] in _FRAMEWORKS


def shared_digests(objects: Iterable[Any], new_reader: Callable[[], Reader]) -> dict[str, str]:
    """A digest of each variable that the objects' classes hold or use, by a description of the variable."""
    found: list[tuple[str, Any]] = []
    functions: list[types.FunctionType] = []
    for kind in dict.fromkeys(base for each in objects for base in type(each).__mro__):
        for name, value in () if is_framework(kind) else vars(kind).items():
            value = getattr(value, "fget", getattr(value, "__func__", value))
            if isinstance(value, types.FunctionType):
                functions.append(value)
            elif not name.startswith("__") and name != "metadata":  # Gymnasium writes to an env's metadata.
                found.append((f"class attribute {kind.__name__}.{name}", value))
    for function in functions:  # The list grows by the functions that these call in their own module.
        found.append((f"the closure or defaults of {function.__qualname__}", function))
        for name in sorted(function.__globals__.keys() & names_used(function.__code__)):
            value = function.__globals__[name]
            if not isinstance(value, types.FunctionType):
                found.append((f"global variable {function.__module__}.{name}", value))
            elif value.__module__ == function.__module__ and value not in functions:
                functions.append(value)
    digests: dict[str, str] = {}
    # Many methods may use one variable, and two classes may have one name.
    for (name, _), value in {(name, id(value)): value for name, value in found}.items():
        with contextlib.suppress(Exception):
            digests[name] = digest((digests.get(name), new_reader()(value)))
    return digests


def differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The names whose digests differ."""
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
