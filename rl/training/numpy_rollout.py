"""A rollout on Gymnasium envs that stays in NumPy: compiled acting reads and writes its arrays in place.

Compiled code pushes torch's code out of the processor's caches, so each torch call would cost 10 to 30 us.
"""

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.compile.accelerator import InPlace, Step
from rl.compile.tracing import Untraceable
from rl.core.outcomes import Outcome
from rl.core.rows import Tensors
from rl.system.shared import Arrays, packed_offsets
from rl.vec.native_loop import Timed

OneStep = Callable[[], tuple[float, list[Outcome]]]  # Returns the seconds in the envs, and the outcomes.


def as_row(step: dict[str, Any], actions: Any, carry: dict[str, Any]) -> dict[str, Any]:
    """The fields of one row or many: what the envs gave, the chosen actions, and the policy's memory."""
    return step | {"actions": actions} | {f"carry.{name}": field for name, field in carry.items()}


class NumpyRollout:
    """`advance` is the policy's compiled `advance`, and `envs` must have `step_views`."""

    def __init__(self, advance: Step, envs: Any, step: Tensors, carry: Tensors, beats: Any) -> None:
        self._advance, self._envs, self._beats = advance, envs, beats
        self.step, self.carry = _arrays(step), _arrays(carry)
        self._program: InPlace | None = None
        self._native: tuple[InPlace | None, Any] = None, None  # A program, and its loop.
        self._places: list[tuple[str, tuple[int, ...], np.dtype[Any], int]] = []

    def collect(self, noises: Tensor, outcomes: list[Outcome]) -> tuple[Arrays, float]:
        """Returns the rows and the seconds spent in the envs. Appends to `outcomes`."""
        envs, step, carry, in_envs = self._envs, self.step, self.carry, 0.0
        rows: Arrays = {}
        every, time = noises.contiguous().numpy(), 0
        while time < len(every):
            guarded = not time or envs.runs_users_code
            if step is envs.views and not guarded and (loop := self._native_loop(rows, every)):
                began = perf_counter()
                step, time, acting = envs.roll(loop, [rows["first"], every], time, len(every), self._beats)
                in_envs += perf_counter() - began - acting
                outcomes += envs.outcomes.values()
                continue
            actions, env_actions, next_carry = self._act(step, carry, every[time], guarded)
            rows = rows or self._blank_rows(len(every) + 1, actions)
            _write(rows, time, step, carry)
            rows["actions"][time] = actions
            acted = perf_counter()
            step, carry = envs.step_views(env_actions), next_carry
            in_envs += perf_counter() - acted
            if envs.outcomes:
                outcomes += envs.outcomes.values()
            self._beats[0] += 1
            time += 1
        _write(rows, -1, step, carry)
        rows["actions"][-1] = 0
        self.step, self.carry = self._copied(step), carry
        return rows, in_envs

    def _native_loop(self, rows: Arrays, noises: np.ndarray) -> Any:
        """The envs' loop around the present program, or None if that needs Python."""
        if (program := self._program) is not self._native[0]:
            self._native = program, None
            if program and program.entry and not program.arrays[1]:
                views, (actions, env_actions, _) = self._envs.views, program.result
                before = [
                    *((own, views[name]) for name, own in self._inputs),
                    (program.arrays[2], Timed(noises, 1)),
                ]
                after = [(Timed(rows[name], 0), field) for name, field in as_row(views, actions, {}).items()]
                with contextlib.suppress(Untraceable):
                    origins = [rows["first"], noises]
                    loop = self._envs.native_loop(program.entry, before, after, env_actions, origins)
                    self._native = program, loop
        for fill in program.fills if program and self._native[1] else ():
            fill()
        return self._native[1]

    def _act(self, step: Arrays, carry: Arrays, noise: np.ndarray, guarded: bool) -> Any:
        """Runs the program on the arrays, or goes through torch to get one that applies."""
        if (program := self._program) is not None and not (guarded and program.admit([])):
            for name, own in self._inputs:
                own[...] = step[name]
            for name, own in program.arrays[1].items():
                own[...] = carry[name]
            program.arrays[2][...] = noise
            program.run()
            actions, env_actions, kept = program.result
            return actions, env_actions, carry and {name: field.copy() for name, field in kept.items()}
        given = tensors(self._copied(step)), tensors(carry), torch.from_numpy(noise)
        actions, env_actions, kept = self._advance(*given)
        self._use([each for each in self._advance.in_place() if not each.suits or each.suits([])])
        return actions.numpy(), env_actions.numpy(), _arrays(kept)

    def _copied(self, step: Arrays) -> Arrays:
        return {name: field.astype(self.step[name].dtype) for name, field in step.items()}

    def _use(self, programs: list[InPlace]) -> list[tuple[str, np.ndarray]]:
        self._program = program = programs[-1] if programs else None
        fields, reads = (program.arrays[0], program.reads) if program else ({}, set())
        self._inputs = [(name, own) for name, own in fields.items() if id(own) in reads]
        return self._inputs

    def into(self, rows: Arrays, generator: torch.Generator, changing: frozenset[str]) -> OneStep | None:
        """See `Collector.into`."""
        envs, beats = self._envs, self._beats
        if (
            envs.runs_users_code
            or self.carry
            or rows.keys() != {*self.step, "actions"}
            or len(rows["first"]) != 2
        ):
            return None
        if not (programs := self._advance.in_place(changing)) or programs[-1].suits:
            return None
        program, inputs = programs[-1], self._use(programs)
        noise, (actions, env_actions, _), taken = program.tensors[2], program.result, rows["actions"][0]
        old, new = ([(name, rows[name][time]) for name in self.step] for time in (0, 1))
        for name, own in new:
            own[...] = self.step[name]
        self.step, rows["actions"][1] = dict(new), 0
        copies = [_ends(own, self.step[name]) for name, own in inputs + old]
        taken, actions = _ends(taken, actions)
        usual = [_ends(own, envs.views[name]) for name, own in new] if envs.views else []

        def collect() -> tuple[float, list[Outcome]]:
            for own, newest in copies:
                own[:] = newest
            noise.normal_(generator=generator)
            program.run()
            taken[:] = actions
            acted = perf_counter()
            step = envs.step_views(env_actions)
            in_envs = perf_counter() - acted
            for own, newest in usual if step is envs.views else [(own, step[name]) for name, own in new]:
                own[:] = newest
            beats[0] += 1
            return in_envs, list(envs.outcomes.values())

        return collect

    def _blank_rows(self, count: int, actions: np.ndarray) -> Arrays:
        """Allocates through torch, which aligns its memory. Rounding can depend on the alignment."""
        if not self._places:
            like = as_row(self.step, actions, self.carry)
            shapes = {name: ((count, *field.shape), field.dtype) for name, field in like.items()}
            *starts, self._size = packed_offsets(shapes)
            self._places = [(name, *shapes[name], start) for name, start in zip(shapes, starts, strict=True)]
        memory = torch.empty(self._size, dtype=torch.uint8).numpy()
        return {name: np.ndarray(shape, dtype, memory, start) for name, shape, dtype, start in self._places}


def _ends(target: np.ndarray, source: np.ndarray) -> tuple[Any, Any]:
    """Both as flat sequences, for copies between them. A memoryview has less overhead than an array."""
    if not (target.flags.c_contiguous and source.flags.c_contiguous):
        return target.flat, source.flat
    target, source = target.reshape(-1), source.reshape(-1)
    return (target.data, source.data) if target.dtype.char == source.dtype.char else (target, source)


def _write(rows: Arrays, time: int, step: Arrays, carry: Arrays) -> None:
    for name, field in step.items():
        rows[name][time] = field
    for name, field in carry.items():
        rows[f"carry.{name}"][time] = field


def _arrays(fields: Tensors) -> Arrays:
    return {name: field.numpy() for name, field in fields.items()}


def tensors(arrays: Arrays) -> Tensors:
    return dict(zip(arrays, map(torch.from_numpy, arrays.values()), strict=True))
