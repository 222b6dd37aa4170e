"""The backend whose blocks run in child processes and write to shared arrays."""

import itertools
import logging
import os
import weakref
from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from rl.core.errors import ArgumentError, SubEnvContractError, SubEnvError
from rl.core.seeding import Role, derived_seed
from rl.system.channel import encoded
from rl.system.process import Child, end_children
from rl.system.shared import Arrays, Shapes, SharedMemory
from rl.system.stalls import Stalls
from rl.vec.backends import child
from rl.vec.backends.base import Arguments, Batching, BlockVectorEnv, Mail, OwnStep
from rl.vec.backends.block import Factory
from rl.vec.backends.faults import hung, timeout_for
from rl.vec.backends.mailbox import COUNTED, Mailbox, Poller, cell_shapes

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1  # How often a long wait looks for dead and hung children.


class _LostChildError(Exception):
    def __init__(self, place: int, fault: SubEnvError) -> None:
        self.place, self.fault = place, fault


class SubprocVectorEnv(BlockVectorEnv):
    def __init__(
        self,
        factories: Sequence[Factory],
        batching: Batching,
        num_processes: int,
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        self._timeout, self._max_restarts = timeout, max_restarts
        edges = [len(factories) * place // num_processes for place in range(num_processes + 1)]
        rows = [slice(*pair) for pair in itertools.pairwise(edges)]
        try:
            pickled = [encoded(list(factories[block])) for block in rows]
        except Exception as error:
            raise ArgumentError(
                f"env cannot be sent to a child process ({error}). "
                "Make whatever it holds that cannot be pickled inside the factory."
            ) from error
        self._memory, cells, shapes = SharedMemory(), SharedMemory(), cell_shapes(len(rows))
        self._memories = (self._memory, cells)
        self._cells = cells.arrays(shapes)
        self._mailboxes: dict[int, Mailbox] = {}
        self._children: list[Child] = []
        self._release = weakref.finalize(self, _release, self._children, self._memories)
        self._children += (Child("env", child.serve, self._memories) for _ in rows)
        registry = child.packed_registry()
        mode, cores = batching.autoreset_mode, _pinned_cores(num_processes)
        self._assignments = [
            child.Assignment(
                pickled[p], registry, block.start, mode, p, cores[p], cells, shapes, self._memory
            )
            for p, block in enumerate(rows)
        ]
        for place in range(len(rows)):
            self._assign(place)
        self._waiting: set[int] = set()
        # What a replacement child needs. These are kept up to date only with `max_restarts`.
        self._seeds_in_use: list[int | None] = [None] * len(factories)
        # The messages of `set_attr` by attribute name, and of `call` by number, in their order.
        self._changes: dict[str | int, list[bytes]] = {}
        self._before: tuple[list[Any], list[bool]] | None = None
        self._has_observations = False
        self._open(factories, rows, batching)

    @property
    def processes(self) -> list[Child]:
        """The child processes, one for each block, with `pid` and `is_alive()`."""
        return self._children[:]

    def _assign(self, place: int) -> None:
        channel = self._children[place].channel
        self._cells[f"parent{place}"][:] = self._cells[f"child{place}"][:] = 0
        self._cells[f"cursor{place}"][0] = self._assignments[place].start
        channel.send(self._assignments[place])
        self._mailboxes[place] = Mailbox(channel, self._cells, place, is_parent=True)
        self._poller = Poller(self._mailboxes)

    def _attach(self, shapes: Shapes) -> Arrays:
        arrays = self._memory.arrays(shapes)
        self._attachments = [(shapes, self._layouts[block], self._action_layout) for block in self._rows]
        self._run("attach", self._attachments)
        return arrays

    def _start(self, method: str, arguments: Arguments) -> None:
        # All messages are pickled before any is sent, so that a failure to pickle reaches no child.
        plain_step = arguments is self._no_arguments and method == "step"
        messages = (
            None if plain_step else [encoded((method, block_arguments)) for block_arguments in arguments]
        )
        if self._max_restarts:
            self._remember(method, arguments)
        for place, mailbox in self._mailboxes.items():
            mailbox.send_bytes(messages[place] if messages else b"")
        self._sent(method, arguments, messages)

    def _sent(self, method: str, arguments: Arguments, messages: list[bytes] | None) -> None:
        self._method, self._arguments, self._messages = method, arguments, messages
        self._waiting = set(self._mailboxes)

    def own_step(self) -> OwnStep:
        if self._max_restarts or not COUNTED:
            return super().own_step()
        return super().own_step()._replace(mail=Mail(*self._poller.addresses(), self._wait_for_sent))

    def _wait_for_sent(self) -> dict[str, Any]:
        for mailbox in self._mailboxes.values():
            mailbox.wake()
        self._sent("step", self._no_arguments, None)
        self._pending = "step"
        return self._wait_in_place()

    def _finish(self, timeout: float | None = None) -> list[Any]:
        results: list[Any] = [None] * len(self._children)
        if self._poller.all_empty():
            self._waiting.clear()
            if self._max_restarts:
                self._remember_change()
            return results
        stalls, waiting, timeout = Stalls(), self._waiting, self._timeout if timeout is None else timeout
        while waiting:
            try:
                place, result = self._answer(self._poller, waiting, self._method, timeout, stalls)
            except _LostChildError as lost:
                place, result = lost.place, self._replace(lost.place, lost.fault)
            results[place] = result
            waiting.discard(place)
        for result in results:
            if isinstance(result, SubEnvError):
                raise result
        if self._max_restarts:
            self._remember_change()
        return results

    def _answer(
        self,
        poller: Poller,
        places: set[int],
        method: str,
        timeout: float | None,
        stalls: Stalls,
    ) -> tuple[int, Any]:
        """The next child to answer, and its result."""
        seconds = timeout_for(method, timeout)
        while (answered := poller.next(_CHECK_SECONDS)) is None:
            for place in sorted(places):
                # A dead child's fork may hold its pipe open, so an open pipe proves nothing.
                if not self._children[place].is_alive():
                    raise self._death(place)
                index = self._cursor(place)
                if seconds is not None and stalls.has_stalled(place, index, seconds):
                    raise _LostChildError(place, hung(index, method, seconds))
        try:
            result = self._mailboxes[answered].receive(seconds)
        except TimeoutError:
            assert seconds is not None
            raise _LostChildError(answered, hung(self._cursor(answered), method, seconds)) from None
        except (EOFError, OSError):
            raise self._death(answered) from None
        if isinstance(result, SubEnvError) and method not in ("call", "set_attr"):
            raise _LostChildError(answered, result)
        return answered, result

    def _cursor(self, place: int) -> int:
        """The index of the sub-env that this child is running."""
        return int(self._cells[f"cursor{place}"][0])

    def _death(self, place: int) -> _LostChildError:
        block = self._rows[place]
        envs = "it" if block.stop - block.start == 1 else f"sub-envs {block.start} to {block.stop - 1}"
        cause = f"died: the process that ran {envs} {self._children[place].cause_of_death()}."
        return _LostChildError(place, SubEnvError(self._cursor(place), cause))

    def _remember(self, method: str, arguments: Arguments) -> None:
        """Before a command: records the observations and seeds that a replacement child would start from."""
        if self._has_observations:
            finished = self._terminated | self._truncated
            finished &= self.autoreset_mode is not AutoresetMode.SAME_STEP
            self._before = ([column.copy() for column in self._observations], finished.tolist())
        if method == "reset":
            self._has_observations = True
            for block, (seeds, _, mask) in zip(self._rows, arguments, strict=True):
                for index, (seed, chosen) in enumerate(zip(seeds, mask, strict=True), block.start):
                    if chosen and seed is not None:
                        self._seeds_in_use[index] = seed

    def _remember_change(self) -> None:
        """Records a successful `set_attr` or `call`. A call without arguments counts as a read."""
        if self._method == "set_attr" and self._messages:
            self._changes.pop(name := self._arguments[0][0], None)
            self._changes[name] = self._messages
        elif self._method == "call" and self._messages and any(self._arguments[0][1:]):
            self._changes[len(self._changes)] = self._messages

    def _replace(self, place: int, fault: SubEnvError) -> Any:
        """Starts a new child, brings it to the old child's state, and repeats the failed command."""
        self._waiting.add(place)
        incurable = isinstance(fault, SubEnvContractError) or self._method in ("build", "attach")
        if incurable or not self._max_restarts:
            raise fault from None
        if self.restarts == self._max_restarts:
            spent = f"\nAll {self.restarts} restarts that max_restarts allows are used up."
            raise SubEnvError(fault.index, fault.cause + spent) from None
        self.restarts += 1
        log.warning("Restart %d of %d. %s", self.restarts, self._max_restarts, fault)
        end_children([self._children[place]], grace=0.5)
        self._children[place] = Child("env", child.serve, self._memories)
        self._assign(place)
        poller = Poller({place: self._mailboxes[place]})

        def ask(method: str, message: bytes) -> Any:
            self._mailboxes[place].send_bytes(message)
            return self._answer(poller, {place}, method, self._timeout, Stalls())[1]

        last, finished, seeds = self._handover(place)
        try:
            ask("build", encoded(("build", ())))
            ask("attach", encoded(("attach", self._attachments[place])))
            if self._before and int in map(type, self._changes):  # A replayed call may need an episode.
                ask("reset", encoded(("reset", (seeds, None, [True] * len(seeds)))))
            for key, messages in self._changes.items():
                error = ask("call" if type(key) is int else "set_attr", messages[place])
                if isinstance(error, SubEnvError):
                    raise SubEnvError(error.index, f"could not be brought to where it was. It {error.cause}")
            ask("take_over", encoded(("take_over", (last, finished, seeds))))
            return ask(self._method, encoded((self._method, self._arguments[place])))
        except _LostChildError as lost:
            return self._replace(place, lost.fault)

    def _handover(self, place: int) -> tuple[list[Any], list[bool], list[int | None]]:
        """For `take_over`: each sub-env's last observation, whether it had finished, and a new seed."""
        block = self._rows[place]
        indices = range(block.start, block.stop)
        seeds = [
            None if seed is None else derived_seed(seed, Role.RESTART, self.restarts)
            for seed in self._seeds_in_use[block]
        ]
        if self._before is None:
            return [None] * len(indices), [False] * len(indices), seeds
        columns, finished = self._before
        last = [self._layouts[i].join([column[i] for column in columns]) for i in indices]
        return last, finished[block], seeds

    def _is_idle(self) -> bool:
        return not self._waiting

    def _shut_down(self, grace: float) -> None:
        end_children(self._children, grace)
        self._release()


def _pinned_cores(num_processes: int) -> Sequence[int | None]:
    """A core for each child if the children fill all cores evenly. Otherwise the scheduler places them.

    With the parent there are then more processes than cores, and the scheduler cannot tell that two children
    on one core are far slower than a child and the parent on one core.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if not cores or num_processes % len(cores):
        return [None] * num_processes
    return cores * (num_processes // len(cores))


def _release(children: list[Child], memories: Sequence[SharedMemory]) -> None:
    end_children(children, grace=1.0)
    for memory in memories:
        memory.close()
