"""Messages between two processes, over a pair of pipes."""

import contextlib
import math
import os
import pickle
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from multiprocessing import connection
from typing import Any

import cloudpickle

_HEADER = 8
_MOST_HANDLES = 60  # Windows cannot wait on more handles at once.


def encoded(message: Any) -> bytes:
    """Closures and the main script's classes travel by value. `None` is the empty message."""
    return b"" if message is None else bytes(cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def _framed(data: bytes) -> memoryview:
    """Prefixes the length. Windows' pipes do not need that, but Wine's would lose an empty message."""
    return memoryview(len(data).to_bytes(_HEADER, "little") + data)


class Channel:
    """The child's end of the pipes. It needs no timeouts, because a child dies with its parent."""

    def __init__(self, reader: Any, writer: Any) -> None:
        self.reader, self._writer = reader, writer
        self._in, self._out = reader.fileno(), writer.fileno()

    def send(self, message: Any) -> None:
        self.send_bytes(encoded(message))

    def receive(self, timeout: float | None = None) -> Any:
        """Raises `EOFError` once the other end is gone.

        A parent's end raises `TimeoutError` when no byte comes for `timeout`, and is then unusable.
        """
        data = self.receive_bytes(timeout)
        return pickle.loads(data) if data else None

    def send_bytes(self, data: bytes) -> None:
        """Does not raise if the peer is dead. The wait for the answer reports that, with the cause."""
        self._write(_framed(data))

    def _write(self, rest: memoryview) -> None:
        with contextlib.suppress(BrokenPipeError):
            if sys.platform == "win32":
                self._writer.send_bytes(rest)
                return
            while rest:
                rest = rest[os.write(self._out, rest) :]

    def receive_bytes(self, timeout: float | None = None) -> bytes:
        if sys.platform == "win32":  # There, a message that has begun to arrive is already complete.
            self._wait_for_bytes(timeout)
            try:
                return self.reader.recv_bytes()[_HEADER:]
            except BrokenPipeError:
                raise EOFError from None
        return self._read(int.from_bytes(self._read(_HEADER, timeout), "little"), timeout)

    def _read(self, size: int, timeout: float | None) -> bytes:
        parts = []
        while size:
            try:
                parts.append(os.read(self._in, min(size, 1 << 16)))
            except BlockingIOError:
                self._wait_for_bytes(timeout)
                continue
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    def _wait_for_bytes(self, timeout: float | None) -> None:
        """The child's reads block, so there is nothing to do here."""

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


class ParentChannel(Channel):
    """The parent's end of the pipes, which a stuck child cannot block.

    A send never waits: a thread writes whatever does not fit in the pipe. A child that has stopped reading is
    therefore detected by the timeout of `receive`.
    """

    def __init__(self, reader: Any, writer: Any, is_alive: Callable[[], bool]) -> None:
        super().__init__(reader, writer)
        self._is_alive, self._waiter = is_alive, Waiter({0: self})
        self._backlog: deque[memoryview] = deque()  # Unless it is empty, only the thread may write.
        self._lock = threading.RLock()
        if sys.platform != "win32":
            os.set_blocking(self._in, False)
            os.set_blocking(self._out, False)

    def send_bytes(self, data: bytes) -> None:
        rest = _framed(data)
        with self._lock:
            if self.reader.closed:
                return
            if self._backlog:
                self._backlog.append(rest)
            elif rest := rest[self._write_at_once(rest) :]:
                self._backlog.append(rest)
                threading.Thread(target=self._write_backlog, name="manyfold-pipe", daemon=True).start()

    def _write_at_once(self, frame: memoryview) -> int:
        """Writes as much as fits without waiting, and returns the number of bytes written."""
        if sys.platform == "win32":
            # Any write may block on Windows, except a step's empty command, of which at most one is unread.
            if len(frame) > _HEADER:
                return 0
            self._write(frame)
            return _HEADER
        try:
            return os.write(self._out, frame)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            return len(frame)

    def _write_backlog(self) -> None:
        if sys.platform != "win32":
            os.set_blocking(self._out, True)  # One long write, which does not compete for the GIL.
        while True:
            self._write(self._backlog[0])
            with self._lock:
                self._backlog.popleft()
                if self._backlog:
                    continue
                if self.reader.closed:
                    self._writer.close()
                elif sys.platform != "win32":
                    os.set_blocking(self._out, False)
                return

    def has_message(self, within: float) -> bool:
        """Whether a message has begun to arrive, or the other end is gone."""
        return bool(self._waiter.ready(within))

    def _wait_for_bytes(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.has_message(0.1):
            # A fork of a dead child may hold its pipe open.
            if not self._is_alive() and not self.has_message(0):
                raise EOFError
            if time.monotonic() >= deadline:
                raise TimeoutError

    def close(self) -> None:
        """Messages that were already sent still arrive, if the child lives to read them."""
        with self._lock:
            self.reader.close()
            if not self._backlog:
                self._writer.close()


class Waiter:
    """Sleeps until one of several channels holds a message or has closed."""

    def __init__(self, channels: Mapping[int, Channel]) -> None:
        self._readers = [channel.reader for channel in channels.values()]
        self._places = {channel.reader.fileno(): place for place, channel in channels.items()}
        if sys.platform != "win32":
            self._poller = select.poll()
            for descriptor in self._places:
                self._poller.register(descriptor, select.POLLIN)

    def ready(self, seconds: float | None) -> list[int]:
        """The keys of the channels that are ready. The list is empty if `seconds` pass first."""
        if sys.platform == "win32":
            return [self._places[reader.fileno()] for reader in _wait_in_groups(self._readers, seconds)]
        events = self._poller.poll(None if seconds is None else seconds * 1000)
        return [self._places[descriptor] for descriptor, _ in events]


def _wait_in_groups(readers: list[Any], seconds: float | None) -> list[Any]:
    if len(readers) <= _MOST_HANDLES:
        return connection.wait(readers, seconds)
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    groups = [readers[start : start + _MOST_HANDLES] for start in range(0, len(readers), _MOST_HANDLES)]
    while True:
        ready = [reader for group in groups for reader in connection.wait(group, 0)]
        if ready or time.monotonic() >= deadline:
            return ready
        time.sleep(0.001)
