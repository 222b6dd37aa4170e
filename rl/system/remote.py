"""Calling the methods of an object in a child process, such as a worker or the evaluator."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rl.core.errors import ManyfoldError, TrainingError
from rl.system.channel import Channel, Waiter
from rl.system.messages import show_messages
from rl.system.process import Child
from rl.system.shared import SharedMemory
from rl.system.stalls import Stalls


class _Failure(NamedTuple):
    cause: str


class Remote:
    """A handle to an object that `make` builds in a child process. The object must have a `close` method."""

    def __init__(self, name: str, make: Callable[[], Any], memories: Iterable[SharedMemory] = ()) -> None:
        self.name = name
        self.process = Child(name.lower().replace(" ", "-"), _serve, memories)
        self.process.channel.send(make)

    def ask(self, method: str, *arguments: Any) -> None:
        """Starts a call without waiting. Take its `answer` before the next call."""
        self.process.channel.send((method, arguments))

    def has_answered(self, within: float) -> bool:
        if not self.process.is_alive():
            raise self.death()
        return self.process.channel.has_message(within)

    def answer(self, timeout: float | None = None, key: str = "worker_timeout") -> Any:
        """The call's result. Raises if the child fails or is silent for `timeout`, the setting `key`."""
        try:
            result = self.process.channel.receive(timeout)
        except TimeoutError:
            raise self.hang(timeout, key) from None
        except (EOFError, OSError):
            raise self.death() from None
        if isinstance(result, _Failure):
            raise TrainingError(f"{self.name} failed. {result.cause}")
        return result

    def death(self) -> TrainingError:
        return TrainingError(f"{self.name} {self.process.cause_of_death()}.")

    def hang(self, timeout: float | None, key: str) -> TrainingError:
        return TrainingError(
            f"{self.name} hung: it made no progress for {timeout:g} s. If it is only slow, raise {key}."
        )


def answers(
    remotes: Sequence[Remote], timeout: float | None, heartbeats: Sequence[Any], key: str = "worker_timeout"
) -> list[Any]:
    """Every remote's answer, in order. A child whose heartbeat stands still for `timeout` has hung."""
    results: dict[int, Any] = {}
    stalls = Stalls()
    waiter = Waiter({place: remote.process.channel for place, remote in enumerate(remotes)})
    while len(results) < len(remotes):
        for place in (ready := waiter.ready(0.2)):
            results[place] = remotes[place].answer(timeout, key)
        for place in () if ready else sorted(set(range(len(remotes))) - set(results)):
            if not remotes[place].process.is_alive():
                raise remotes[place].death()
            if stalls.has_stalled(place, int(heartbeats[place][0]), timeout):
                raise remotes[place].hang(timeout, key)
    return [results[place] for place in range(len(remotes))]


def _serve(channel: Channel) -> None:
    show_messages()
    make, served = channel.receive(), None
    try:
        while True:
            method, arguments = channel.receive()
            try:
                served = served or make()
                result = getattr(served, method)(*arguments)
            except ManyfoldError as error:
                result = _Failure(str(error))
            except Exception:
                result = _Failure(traceback.format_exc())
            channel.send(result)
    finally:
        if served is not None:
            served.close()
