"""Errors whose message says all that the user needs. Commands print them without a traceback."""

import contextlib
import difflib
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Self


class ManyfoldError(Exception):
    """Something the user can fix. The message names the cause and the fix."""


class ConfigError(ManyfoldError, ValueError):
    """A bad setting."""


class ArgumentError(ConfigError):
    """A bad argument. The message starts with its name, so that a config group can be prefixed."""


class TrainingError(ManyfoldError, RuntimeError):
    """Training cannot go on."""


class SubEnvError(ManyfoldError, RuntimeError):
    """A sub-env raised, exited, was killed or hung."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause
        self.kinds: list[tuple[str, str]] = []  # The raised class and its bases, by module and name.

    def __str__(self) -> str:
        return f"Sub-env {self.index} {self.cause}"

    def of_kind(self, kind: type) -> Self:
        self.kinds = [(base.__module__, base.__qualname__) for base in kind.__mro__]
        return self


class SubEnvContractError(SubEnvError, ValueError):
    """A sub-env broke Gymnasium's rules, which no restart would cure."""


class SubEnvAttributeError(SubEnvError, AttributeError):
    """A sub-env lacks the attribute that was asked for."""


@functools.cache
def warn_once(message: str) -> None:
    """Logs each message once per process, however many sub-envs or episodes cause it."""
    logging.getLogger(__name__).warning("%s", message)


def missing_extra(what: str, extra: str) -> ConfigError:
    # These pin their own MuJoCo or torch, and would break the other extras.
    where = ", with a new virtual environment" if extra in ("mjlab", "isaaclab") else ""
    return ConfigError(
        f"{what} needs the {extra} extra. In the Manyfold checkout{where}: pip install -e '.[{extra}]'"
    )


@contextlib.contextmanager
def needs_extra(what: str, extra: str) -> Iterator[None]:
    """Wrap it around imports: a missing module becomes a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError:
        raise missing_extra(what, extra) from None


@contextlib.contextmanager
def unsuited_kwargs(name: str) -> Iterator[None]:
    """Wrap it around the call that gets `env.kwargs`: a wrong keyword becomes a `ConfigError`."""
    try:
        yield
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise ConfigError(
            f"env.kwargs does not suit {name}: {str(error).partition(' was raised')[0]}."
        ) from error


def suggestion(name: str, known: Iterable[str], most: int = 40) -> str:
    """A sentence that offers the nearest known name, or else all, if there are at most `most`."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if len(names) <= most else "No known name is near."
