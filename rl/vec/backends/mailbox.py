"""Commands and answers between the parent and an env process, most of them without a system call.

Sending a step's command and answer through a pipe costs more than a cheap env's step. So each side counts its
messages in shared memory, and the other side spins on that count for a moment before it sleeps on the pipe.
The pipe carries the messages that have content, and wakes a sleeping side. At most one message is under way
in each direction.
"""

import os
import pickle
import platform
import sys
import threading
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from rl.system.channel import Channel, Waiter
from rl.system.shared import Arrays, Shapes

# Python has no memory fences, and only x86 shows one core's writes to another in their order.
# Elsewhere every message takes the pipe.
COUNTED = sys.platform != "win32" and platform.machine() in ("x86_64", "amd64")
SPIN_SECONDS, _MOST_SLEEPS = 1e-3, 500
# native_loop.cpp has these too, for its own `send_bytes(b"")` and `all_empty`.
_COUNT, _HAS_CONTENT, _ASLEEP, _TAKEN = range(4)
_SLEEPS, _BACK_OFF = range(2)


def cell_shapes(num_children: int) -> Shapes:
    names = ("parent", "child", "cursor")
    return {f"{n}{place}": ((4,), np.dtype(np.int64)) for place in range(num_children) for n in names}


def _address(cells: memoryview) -> int:
    return np.asarray(cells).ctypes.data


class Mailbox:
    """One end of the connection. Each side writes only its `local` cells, and reads the `remote` ones."""

    def __init__(self, channel: Channel, cells: Arrays, place: int, is_parent: bool) -> None:
        self.channel = channel
        local, remote = ("parent", "child") if is_parent else ("child", "parent")
        self.local, self.remote = cells[f"{local}{place}"].data, cells[f"{remote}{place}"].data

    def send_bytes(self, data: bytes) -> None:
        local = self.local
        local[_HAS_CONTENT] = 1 if data else 0
        local[_COUNT] += 1
        if data or self.remote[_ASLEEP] or not COUNTED:
            self.channel.send_bytes(data)

    def wake(self) -> None:
        """After a message that was only counted: the other side may have fallen asleep just before."""
        if self.remote[_ASLEEP] and self.remote[_TAKEN] != self.local[_COUNT]:
            self.channel.send_bytes(b"")

    def receive(self, timeout: float | None = None) -> Any:
        """Call this only after a `Poller` has returned this mailbox's key. `timeout` is as for a channel."""
        count = self.remote[_COUNT]
        if not COUNTED:
            return self.channel.receive(timeout)
        if count == self.local[_TAKEN]:
            raise EOFError
        self.local[_TAKEN] = count
        if not self.remote[_HAS_CONTENT]:
            return None
        while not (data := self.channel.receive_bytes(timeout)):
            pass  # An empty message is a wake-up that was not needed.
        return pickle.loads(data)


class Poller:
    """Waits on several mailboxes, by spinning while that is faster, and otherwise by sleeping.

    Spinning fails when the other side is slow, and when another program wants the core, since each yield then
    costs a whole time slice. After each failure, exponentially more waits sleep.
    """

    def __init__(self, mailboxes: Mapping[int, Mailbox]) -> None:
        self._mailboxes = dict(mailboxes)
        self._items = list(mailboxes.items())
        self._waiter = Waiter({place: box.channel for place, box in self._items})
        self._patience: Any = np.zeros(2).data  # How many waits will sleep, now and after a failure.
        self._fence = threading.Lock()

    def addresses(self) -> tuple[list[tuple[int, int]], int]:
        """For native code: those of each mailbox's local and remote cells, and of this poller's."""
        cells = [(_address(box.local), _address(box.remote)) for _, box in self._items]
        return cells, _address(self._patience)

    def _spin_less(self) -> None:
        self._patience[_BACK_OFF] = min(2 * self._patience[_BACK_OFF] + 1, _MOST_SLEEPS)
        self._patience[_SLEEPS] = int(self._patience[_BACK_OFF])

    def all_empty(self) -> bool:
        """A step's fast path. If every mailbox soon holds an empty message, takes them and returns True."""
        if self._patience[_SLEEPS] or not COUNTED:
            return False
        limit = perf_counter() + SPIN_SECONDS
        for _, box in self._items:
            while box.remote[_COUNT] == box.local[_TAKEN]:
                os.sched_yield()  # The process that we wait for may need this core.
                if perf_counter() > limit:
                    self._spin_less()
                    return False
        self._patience[_BACK_OFF] *= 0.99
        for _, box in self._items:
            if box.remote[_HAS_CONTENT]:
                return False
        for _, box in self._items:
            box.local[_TAKEN] += 1
        return True

    def next(self, seconds: float | None) -> int | None:
        """The key of a mailbox that holds a message or has closed; None if `seconds` pass first."""
        if not COUNTED:
            return next(iter(self._waiter.ready(seconds)), None)
        for place, box in self._items:
            if box.remote[_COUNT] != box.local[_TAKEN]:
                return place
        self._patience[_SLEEPS] = max(self._patience[_SLEEPS] - 1, 0)
        for _, box in self._items:
            box.local[_ASLEEP] = 1
        try:
            with self._fence:  # Publishes the flags before the counts are read one last time.
                pass
            return self._sleep(seconds)
        finally:
            for _, box in self._items:
                box.local[_ASLEEP] = 0

    def _sleep(self, seconds: float | None) -> int | None:
        while True:
            for place, box in self._items:
                if box.remote[_COUNT] != box.local[_TAKEN]:
                    return place
            # A sender may have read the flag just before it was set, and then sends no wake-up.
            ready = self._waiter.ready(0.01)
            if not ready and all(box.remote[_COUNT] == box.local[_TAKEN] for _, box in self._items):
                ready = self._waiter.ready(seconds)
                if not ready:
                    return None
            for place in ready:
                box = self._mailboxes[place]
                if box.remote[_COUNT] == box.local[_TAKEN] or not box.remote[_HAS_CONTENT]:
                    try:
                        box.channel.receive()  # This is a wake-up, or the other side has closed the channel.
                    except EOFError:
                        return place
