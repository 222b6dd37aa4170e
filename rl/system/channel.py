"""Messages between two processes, over a pair of pipes."""

import os
import pickle
import select
import sys
from collections.abc import Mapping
from multiprocessing import connection
from typing import Any

import cloudpickle

_HEADER = 8


def encoded(message: Any) -> bytes:
    """Closures and the main script's classes travel by value. `None` is the empty message."""
    return b"" if message is None else bytes(cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class Channel:
    """One end of a conversation."""

    def __init__(self, reader: Any, writer: Any) -> None:
        self.reader, self._writer = reader, writer
        self._in, self._out = reader.fileno(), writer.fileno()

    def send(self, message: Any) -> None:
        self.send_bytes(encoded(message))

    def receive(self) -> Any:
        """Raises `EOFError` once the other end is gone."""
        data = self.receive_bytes()
        return pickle.loads(data) if data else None

    def send_bytes(self, data: bytes) -> None:
        """A dead peer is no error here: the wait for its answer finds out, and can say how."""
        try:
            if sys.platform == "win32":
                self._writer.send_bytes(data)
                return
            rest = memoryview(len(data).to_bytes(_HEADER, "little") + data)
            while rest:
                rest = rest[os.write(self._out, rest) :]
        except BrokenPipeError:
            pass

    def receive_bytes(self) -> bytes:
        if sys.platform == "win32":
            return self.reader.recv_bytes()
        return self._read(int.from_bytes(self._read(_HEADER), "little"))

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(os.read(self._in, min(size, 1 << 16)))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self.reader.close()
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
        """The keys of those channels; none if `seconds` pass first."""
        if sys.platform == "win32":
            return [self._places[r.fileno()] for r in connection.wait(self._readers, seconds)]
        events = self._poller.poll(None if seconds is None else seconds * 1000)
        return [self._places[descriptor] for descriptor, _ in events]
