"""A function that reaches another process as it was at an earlier time."""

import pickle
from collections.abc import Callable
from typing import Any

from rl.core.errors import ConfigError
from rl.system.channel import encoded


class Portable:
    """Calls `target`. A pickled copy has `target` as it was when this object was made.

    A class of the main script travels by value, with its attributes and the globals that it uses. Once a
    simulator is built, those may hold its engine, or say that this process has one.
    """

    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target
        try:
            self._pickled = encoded(target)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"The simulator's class cannot be sent to the evaluator's process: {error}. Define it in a "
                "module, or use eval.process=false if a process can hold two."
            ) from None

    def __call__(self, **arguments: Any) -> Any:
        return self.target(**arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Arrived, (self._pickled,)


class _Arrived:
    """Unpickles only when it is used, so that a process that passes it on imports no simulator."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @property
    def target(self) -> Any:
        try:
            return pickle.loads(self._pickled)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"The simulator's class cannot be imported in the evaluator's process: {error}. Put its "
                "folder on sys.path, or use eval.process=false if a process can hold two."
            ) from None

    def __call__(self, **arguments: Any) -> Any:
        return self.target(**arguments)
