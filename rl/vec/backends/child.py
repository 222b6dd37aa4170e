"""What runs in an env process, and what the parent packs for it."""

import contextlib
import dataclasses
import os
import pickle
import traceback
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AutoresetMode

from rl.core.errors import SubEnvContractError, SubEnvError
from rl.system.channel import Channel, encoded
from rl.system.shared import Shapes, SharedMemory
from rl.vec.backends.mailbox import Mailbox, Poller
from rl.vec.backends.restart import ChildBlock

_STEP: tuple[str, tuple[Any, ...]] = ("step", ())


class Assignment(NamedTuple):
    """A child's first message. `place` is its index among the children, and `cells` hold its mailbox."""

    factories: bytes  # Pickled separately, so that the child can report a failure to load them.
    registry: dict[str, bytes]
    start: int
    mode: AutoresetMode
    place: int
    core: int | None
    cells: SharedMemory
    cell_shapes: Shapes
    memory: SharedMemory


def packed_registry() -> dict[str, bytes]:
    """Pickles Gymnasium's registry, so that an id registered at run time also works in a child."""
    registry = {}
    for name, spec in gymnasium.registry.items():
        # An id that cannot be pickled matters only to a child that makes it.
        with contextlib.suppress(Exception):
            entry_point = _Lazy(spec.entry_point) if callable(spec.entry_point) else spec.entry_point
            registry[name] = encoded(
                dataclasses.replace(spec, entry_point=entry_point, vector_entry_point=None)
            )
    return registry


class _Lazy:
    """An entry point that is loaded when used: the modules of unrelated envs may be heavy."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self._pickled = encoded(target)

    @cached_property
    def _target(self) -> Any:
        return pickle.loads(self._pickled)

    @property
    def metadata(self) -> Any:
        return self._target.metadata

    def __call__(self, **arguments: Any) -> Any:
        return self._target(**arguments)


def serve(channel: Channel) -> None:
    """Answers commands until the parent closes the channel. An empty message means a step."""
    job: Assignment = channel.receive()
    cells = job.cells.arrays(job.cell_shapes)
    mailbox = Mailbox(channel, cells, job.place, is_parent=False)
    poller = Poller({0: mailbox})
    block = ChildBlock(_load_factories(job), job.start, job.mode, cells[f"cursor{job.place}"])
    _register(job.registry)
    try:
        while True:
            if poller.all_empty():
                method, arguments = _STEP
            else:
                poller.next(None)
                method, arguments = mailbox.receive() or _STEP
            if method == "attach":
                # Pinned after the build, so that the envs' threads can use any core.
                if job.core is not None:
                    os.sched_setaffinity(0, {job.core})
                arguments = (job.memory.arrays(arguments[0]), *arguments[1:])
            try:
                result = block.run(method, arguments)
            except SubEnvError as error:
                result = error
            mailbox.send_bytes(b"" if result is None else _encode_result(result))
    finally:
        block.close()


def _load_factories(job: Assignment) -> Any:
    """Unpickles the factories. If that fails, returns one factory that raises the reason."""
    try:
        return pickle.loads(job.factories)
    except Exception:
        cause = f"has a factory that a child process cannot load:\n{traceback.format_exc()}"

    def refuse() -> None:
        raise SubEnvContractError(job.start, cause)

    return [refuse]


def _encode_result(result: Any) -> bytes:
    if type(result) is tuple and len(result) == 3:  # A table, which needs no cloudpickle.
        return pickle.dumps(result)
    try:
        return encoded(result)
    except Exception:
        return encoded(_picklable(result))


def _register(registry: dict[str, bytes]) -> None:
    warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")
    for name, pickled in registry.items():
        if name not in gymnasium.registry:
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = pickle.loads(pickled)


def _picklable(value: Any) -> Any:
    """`value`, with a repr in place of whatever cannot leave the process, such as a lock."""
    with contextlib.suppress(Exception):
        encoded(value)
        return value
    if isinstance(value, dict):
        return {key: _picklable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return getattr(type(value), "_make", type(value))(map(_picklable, value))
    kind = type(value).__name__
    warnings.warn(f"A {kind} cannot be pickled, so its repr is sent in its place.", stacklevel=1)
    return repr(value)
