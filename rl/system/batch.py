"""A batch: ordinary runs that take turns in one thread, and meet for the work that they can share.

Each member runs in a greenlet, until it waits for a meeting. Once all are waiting, one meeting is held.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol, TypeVar

from rl.system.signals import StopRequest

T = TypeVar("T")

current_member: contextvars.ContextVar["Member | None"] = contextvars.ContextVar("member", default=None)

_TURN_SECONDS = 0.25  # Long enough that a member's weights stay in the processor's cache.


class Meeting(Protocol):
    order: int  # The lowest goes first. A later meeting waits for the members that are in an earlier one.

    def hold(self, requests: dict["Member", Any]) -> dict["Member", Any]:
        """The answers. A member without one keeps waiting, and an exception is raised in its member."""


class Private(Protocol):
    """What a lone run has to itself, and a member only during its turns."""

    def leave(self) -> None: ...

    def enter(self) -> None: ...

    def end(self) -> None: ...


class _NextRound:
    order = 9

    def hold(self, requests: dict["Member", Any]) -> dict["Member", Any]:
        return requests


_NEXT_ROUND = _NextRound()


class Member:
    """`slot` is its row in the batch's tensors."""

    def __init__(self, batch: "Batch", slot: int, job: Callable[[], Any], private: Private) -> None:
        import greenlet

        self.batch, self.slot, self._private = batch, slot, private
        self.result: Any = None  # What the job has returned or raised.
        self.awaited: tuple[Meeting, Any] | None = None  # None once the job has ended.
        self.claims = {"cpu": 0, "cuda": 0}  # Bytes that it will use once it trains.
        self.apart: str | None = None  # Why its compiled steps must run within its own turns.
        self._seconds, self._resumed = 0.0, perf_counter()

        def run(_: None) -> None:
            current_member.set(self)
            try:
                self.result = job()
            except (Exception, SystemExit) as error:
                self.result = error
            private.end()

        self._greenlet = greenlet.greenlet(run)
        self._greenlet.gr_context = contextvars.copy_context()

    def resume(self, answer: Any = None) -> None:
        self.awaited, self._resumed = None, perf_counter()
        self._greenlet.switch(answer)

    def wait(self, meeting: Meeting, request: Any = None) -> Any:
        self._seconds += perf_counter() - self._resumed
        self.awaited = meeting, request
        self._private.leave()
        answer = self._greenlet.parent.switch()
        self._private.enter()
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def end_turn(self) -> None:
        self.wait(_NEXT_ROUND)
        self._seconds = 0.0

    def end_round(self, in_step: bool) -> None:
        """Members that share their launches stay `in_step`. Others take several rounds in a turn."""
        if in_step or self._seconds + perf_counter() - self._resumed > _TURN_SECONDS:
            self.end_turn()


class Batch:
    def __init__(self, stop: StopRequest) -> None:
        self.stop = stop
        self.stdout, self.stderr = sys.stdout, sys.stderr  # A member may redirect its own.
        self.members: list[Member] = []
        self.size = 0  # The number of slots. It is set once all members have started.
        self.cleanup = contextlib.ExitStack()  # For what must last until the last member has ended.
        self._shared: dict[Any, Any] = {}

    def shared(self, kind: Callable[..., T], *arguments: Any) -> T:
        """The batch's one object of this kind. The first member to ask for it builds it."""
        if kind not in self._shared:
            self._shared[kind] = made = kind(*arguments)
            self.cleanup.callback(self._shared.pop, kind)
            if hasattr(made, "close"):
                self.cleanup.callback(made.close)
        return self._shared[kind]

    def start(self, slot: int, job: Callable[[], Any], private: Private) -> Member:
        """Runs the job until it has built its parts and waits for the others, or until it ends."""
        self.members.append(member := Member(self, slot, job, private))
        member.resume()
        return member

    def run(self, size: int, on_end: Callable[[Member], None]) -> None:
        self.size = size
        while True:
            meetings: dict[Meeting, dict[Member, Any]] = {}
            for member in self.members:
                if member.awaited is not None:
                    meetings.setdefault(member.awaited[0], {})[member] = member.awaited[1]
            if not meetings:
                return
            meeting = min(meetings, key=lambda each: each.order)
            try:
                answers = meeting.hold(meetings[meeting])
            except Exception as error:
                answers = dict.fromkeys(meetings[meeting], error)
            for member, answer in answers.items():
                member.resume(answer)
                if member.awaited is None:
                    on_end(member)


def claim(size: int, device: str) -> None:
    """Tells a run's batch, if it has one, of memory that the run has not yet touched."""
    if member := current_member.get():
        member.claims[device] += size
