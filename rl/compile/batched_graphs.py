"""On a GPU, the compiled steps of a batch's members run as one CUDA graph.

Members keep their own tensors. The graph stacks copies of them, runs the step on the member axis, and writes
back the rows of the members that are present. The others may have ended, or have one update less this round.
"""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl.compile import cuda, torch_internals
from rl.compile.batched_reads import BatchedReads
from rl.compile.member_axis import MemberAxis, form
from rl.compile.recorder import Call, Trace, View, is_draw, leaves, mapped
from rl.system.batch import Member

log = logging.getLogger(__name__)

_MOST_SEQUENCES = 64
# These draws take only the layout of a tensor. Dropout's input is multiplied in afterwards.
_AHEAD = {"rand_like", "randn_like", "randint_like", "normal_", "uniform_", "exponential_", "random_"}
_AHEAD |= {"bernoulli_.float", "bernoulli.p", "native_dropout"}

_Request = list[tuple["_Stack", list[Tensor]]]  # A member's calls, each with the numbers that it has drawn.


def _can_be_drawn_ahead(call: Call) -> bool:
    name = call.operation.__name__
    return not any(leaves((call.args, call.kwargs))) or name in _AHEAD or name.partition(".")[0] in _AHEAD


class _Stack:
    """One step, with the traces of the members that have made it."""

    def __init__(self, iterations: int, faults: Tensor) -> None:
        self.iterations, self._faults = iterations, faults
        self.traces: dict[int, Trace] = {}
        self._built: tuple[MemberAxis, Callable[[], list[Tensor]]] | None = None

    def add(self, slot: int, trace: Trace) -> None:
        self.traces[slot], self._built = trace, None

    def built(self) -> tuple[MemberAxis, Callable[[], list[Tensor]]]:
        if self._built is None:
            axis = MemberAxis(self.traces, self._faults, is_scan=self.iterations > 1)
            self._built = axis, cuda.runner(axis.trace, inductor=False)
        return self._built

    def run(self, present: Tensor, draws: list[Tensor]) -> list[Tensor]:
        """`draws` are [member, iteration, ...]."""
        axis, step = self.built()
        for storage, stacked in axis.state.items():
            torch.stack(axis.own[storage], out=stacked)
        written = sorted(axis.state.keys() & next(iter(self.traces.values())).written)
        before = [axis.state[storage].clone() for storage in written]
        axis.present.copy_(present)
        for iteration in range(self.iterations):
            torch_internals.copy_all(axis.draws, [each[:, iteration] for each in draws])
            outputs = step()
        for storage, old in zip(written, before, strict=True):
            rows = axis.state[storage].where(present.unsqueeze(1), old).unbind()
            torch_internals.copy_all(*([each[s] for s in self.traces] for each in (axis.own[storage], rows)))
        return [output.clone() for output in outputs]


class _Sequence:
    """Several steps in one launch."""

    def __init__(self, stacks: Sequence[_Stack], faults: Tensor) -> None:
        self._present = faults.new_zeros(len(stacks), len(faults))
        draws = [
            [each.new_zeros(len(each), stack.iterations, *each.shape[1:]) for each in stack.built()[0].draws]
            for stack in stacks
        ]
        self._draws = [[each.unbind() for each in own] for own in draws]
        self._graphs: list[Any] = []

        def run() -> list[list[Tensor]]:
            return list(map(_Stack.run, stacks, self._present, draws))

        cuda.warm_up(run)  # No member is present, so nothing changes.
        self._launch = cuda.captured(run, [], self._graphs)

    def __call__(self, steps: Sequence[dict[Member, list[Tensor]]]) -> list[list[Tensor]]:
        """`steps` has the members that take each step, with their draws."""
        present, targets, sources = torch.zeros(self._present.shape, dtype=torch.bool, device="cpu"), [], []
        for place, step in enumerate(steps):
            present[place, [member.slot for member in step]] = True
            for member, drawn in step.items():
                targets += [rows[member.slot] for rows in self._draws[place]]
                sources += drawn
        self._present.copy_(present, non_blocking=True)
        torch_internals.copy_all(targets, sources)
        return self._launch()

    def close(self) -> None:
        for graph in self._graphs:
            graph.reset()


class BatchedGraphs:
    """The meeting at which members launch."""

    order = 0

    def __init__(self, faults: Tensor) -> None:
        self._faults = faults
        self._stacks: dict[tuple[Any, ...], _Stack] = {}
        self._sequences: dict[tuple[_Stack, ...], _Sequence] = {}

    def stack_for(self, slot: int, name: str, trace: Trace, iterations: int) -> _Stack:
        kind = name, form(trace), iterations
        for number in itertools.count():  # A member can have equal traces, as of a team's separate learners.
            stack = self._stacks.setdefault((*kind, number), _Stack(iterations, self._faults))
            if slot not in stack.traces:
                break
        stack.add(slot, trace)
        for stacks in [stacks for stacks in self._sequences if stack in stacks]:
            self._sequences.pop(stacks).close()
        return stack

    @torch.no_grad()
    def hold(self, requests: dict[Member, _Request]) -> dict[Member, list[list[Tensor]]]:
        stacks, steps = _merged(requests)
        is_known = stacks in self._sequences or len(self._sequences) < _MOST_SEQUENCES
        answers: dict[Member, list[list[Tensor]]] = {member: [] for member in requests}
        for part in [slice(None)] if is_known else [slice(at, at + 1) for at in range(len(stacks))]:
            if stacks[part] not in self._sequences:
                self._sequences[stacks[part]] = _Sequence(stacks[part], self._faults)
            for step, outputs in zip(steps[part], self._sequences[stacks[part]](steps[part]), strict=True):
                rows = [output.unbind() if is_known else output.clone().unbind() for output in outputs]
                for member in step:
                    answers[member].append([each[member.slot] for each in rows])
        return answers

    def close(self) -> None:
        self._stacks.clear()
        while self._sequences:
            self._sequences.popitem()[1].close()


def _merged(requests: dict[Member, _Request]) -> tuple[tuple[_Stack, ...], list[dict[Member, list[Tensor]]]]:
    """One order of steps that holds each member's calls in their order, and who takes part in each step."""
    queues, stacks, steps = {member: deque(calls) for member, calls in requests.items()}, [], []
    while queues := {member: queue for member, queue in queues.items() if queue}:
        stacks.append(stack := Counter(queue[0][0] for queue in queues.values()).most_common(1)[0][0])
        steps.append({member: queue.popleft()[1] for member, queue in queues.items() if queue[0][0] is stack})
    return tuple(stacks), steps


class Seat:
    """A member's place in a batched step."""

    def __init__(self, member: Member, name: str, trace: Trace, iterations: int) -> None:
        (device,) = trace.devices
        faults = member.batch.shared(BatchedReads).faults(member.batch.size, device)
        self.member, self.meeting = member, member.batch.shared(BatchedGraphs, faults)
        self.stack = self.meeting.stack_for(member.slot, name, trace, iterations)
        self._draws = [_draw(call, device) for call in trace.calls if is_draw(call)]

    def drawn(self) -> list[Tensor]:
        """The numbers that a lone run would draw in one call, each [iteration, ...]."""
        every = [
            [tensor for draw in self._draws for tensor in leaves(draw(), Tensor)]
            for _ in range(self.stack.iterations if self._draws else 0)
        ]
        return list(map(torch.stack, zip(*every, strict=True)))


def _draw(call: Call, device: torch.device) -> Callable[[], Any]:
    def ones(view: View) -> Tensor:
        tensor = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device)
        tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,)).fill_(1)
        return tensor

    if torch_internals.written_arguments(call.operation, call.args, call.kwargs):
        return lambda: call.operation(ones(call.args[0]), *call.args[1:], **call.kwargs)
    return partial(call.operation, *mapped(call.args, View, ones), **call.kwargs)


def seat_for(member: Member, name: str, trace: Trace, iterations: int) -> Seat | None:
    """None, with a note, if the step must run member by member."""
    late = [call.operation for call in trace.calls if is_draw(call) and not _can_be_drawn_ahead(call)]
    if member.apart:
        log.warning("Compiled steps run member by member, because %s.", member.apart)
    elif late:
        reason = f"what {late[0].overloadpacket} draws depends on a tensor's values"
        log.warning("%s runs member by member, because %s.", name, reason)
    return None if member.apart or late else Seat(member, name, trace, iterations)


def launched(seats: Sequence[Seat]) -> list[list[Tensor]]:
    """Runs a member's calls in their order, with the other members'. The outputs last until the next."""
    return seats[0].member.wait(seats[0].meeting, [(seat.stack, seat.drawn()) for seat in seats])
