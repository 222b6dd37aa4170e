"""A config node as a call that can be sent to another process, and made there without Hydra."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl.core.errors import ArgumentError, ConfigError


@dataclass(frozen=True)
class Recipe:
    """Like `functools.partial`, but each call builds its arguments anew, nested recipes too.

    So sub-envs never share an inner env or a list.
    """

    target: Callable[..., Any]
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()
    key: str = ""  # The node's key in the config, for error messages.

    def __call__(self, *positional: Any, **facts: Any) -> Any:
        arguments = _built(self.arguments) | facts
        try:
            return self.target(*_built(self.positional), *positional, **arguments)
        except ArgumentError as error:
            raise ConfigError(f"{self.key}.{error}") from None


def _built(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_built(item) for item in value]
    return value() if isinstance(value, Recipe) else value
