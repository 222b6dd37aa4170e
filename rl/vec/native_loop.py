"""The usual steps of a rollout in native code: acting, recording, and checking what the envs gave.

With envs in child processes it also sends each step and waits for it, so that this process runs no Python,
which would push a child on the same core out of the caches. For anything else it returns to Python: to step
envs in this process, to wake or wait for a child, to read infos, and to name a value that is not finite.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl.compile.cpp import cache
from rl.compile.tracing import Entry, Untraceable
from rl.vec.backends.base import OwnStep
from rl.vec.backends.mailbox import SPIN_SECONDS

_ACTED, _SENT, _SUSPECT, _DONE, _FAULT = range(5)
_FLOATS = (np.float32, np.float64)


class Timed(NamedTuple):
    """`array[time]`, for an array in the block of memory numbered `origin`. Each round has new blocks."""

    array: np.ndarray
    origin: int


Copy = tuple[np.ndarray | Timed, np.ndarray | Timed]  # The target, and the source.


class _List(ctypes.Structure):
    _fields_ = (("items", c_void_p), ("count", c_int64))


class _Loop(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("act", "table")),
        *((name, _List) for name in ("before", "after", "checked", "mailboxes")),
        ("patience", c_void_p),
        ("spin_seconds", c_double),
        ("num_envs", c_int64),
        *((name, c_void_p) for name in ("terminated", "truncated", "first", "finished")),
        ("origins", c_int64 * 3),
        *((name, c_int64) for name in ("time", "end", "has_acted", "fault")),
        ("acting_seconds", c_double),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return cache.library(Path(__file__).with_suffix(".cpp").read_text())


class NativeLoop:
    """Each step makes the copies `before`, runs `act`, makes those `after`, and steps the envs.

    `origins` are this round's blocks of memory. Raises `Untraceable` if a copy needs NumPy.
    """

    def __init__(
        self,
        act: Entry,
        before: Sequence[Copy],
        after: Sequence[Copy],
        origins: Sequence[np.ndarray],
        own: OwnStep,
        first: np.ndarray,
        finished: np.ndarray,
    ) -> None:
        floats = [each for each in (own.rewards, own.observations) if each.dtype.kind == "f"]
        if any(each.dtype not in _FLOATS for each in floats):
            raise Untraceable("its observations are neither float32 nor float64")
        self._own, self._act, self._flags = own, act, (first, finished)  # The loop has their addresses.
        self._tables = [
            np.array(table, np.int64)
            for table in (
                *([_described(*each, origins) for each in copies] for copies in (before, after)),
                [(each.ctypes.data, each.size, each.dtype == np.float64) for each in floats],
                own.mail.cells if own.mail else [],
            )
        ]
        self._loop = _Loop(
            act.function,
            act.table,
            *(_List(table.ctypes.data, len(table)) for table in self._tables),
            own.mail and own.mail.patience,
            SPIN_SECONDS,
            len(first),
            *(flags.ctypes.data for flags in (own.terminated, own.truncated, first, finished)),
        )
        self._advance = functools.partial(_library().advance, ctypes.byref(self._loop))

    def run(
        self, origins: Sequence[np.ndarray], start: int, end: int, beats: Any
    ) -> tuple[int, dict[str, Any] | None, float]:
        """Steps from the time `start`, until `end` or an unusual step. `beats[0]` counts the steps.

        Returns the number of usual steps, the unusual one's infos or None, and the seconds of acting.
        """
        loop, advance, step, mail = self._loop, self._advance, self._own.step, self._own.mail
        loop.origins[1:] = [block.ctypes.data for block in origins]
        loop.time, loop.end, loop.has_acted, loop.acting_seconds = start, end, 0, 0.0
        infos: dict[str, Any] = {}
        earlier = beats[0]
        while (stop := advance()) <= _SENT:
            if infos := mail.wait() if mail and stop == _SENT else step():
                break
            beats[0] += 1
        if stop == _FAULT:
            raise self._act.faults[loop.fault]()
        beats[0] = earlier + loop.time - start + (stop != _DONE)
        return loop.time - start, None if stop == _DONE else infos, loop.acting_seconds


def _described(to: np.ndarray | Timed, source: np.ndarray | Timed, origins: Sequence[np.ndarray]) -> Any:
    places, ends = [], []
    for end in to, source:
        if isinstance(end, Timed):
            offset = end.array.ctypes.data - origins[end.origin].ctypes.data
            places += [end.origin + 1, offset, end.array.strides[0]]
        else:
            places += [0, end.ctypes.data, 0]
        ends.append(end.array[0] if isinstance(end, Timed) else end)
    target, given = ends
    narrows = (target.dtype, given.dtype) == _FLOATS
    is_dense = target.flags.c_contiguous and given.flags.c_contiguous and target.size == given.size
    if not is_dense or not (narrows or target.dtype == given.dtype):
        raise Untraceable("a field must be converted")
    return [*places, target.nbytes, narrows]
