"""What the tracer takes from CPython's and torch's memory. A new version of either fails here first."""

import argparse
import asyncio.base_events
import contextlib
import dis
import inspect
import sys
import types

import pytest
import torch

from rl.compile import bytecode, torch_internals


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


@pytest.mark.parametrize(
    "module",
    [
        contextlib,
        *(pytest.param(m, marks=pytest.mark.slow) for m in (argparse, asyncio.base_events, inspect)),
    ],
)
def test_the_stack_stays_in_its_bounds_and_ends_with_the_result(module):
    for code in codes(compile(inspect.getsource(module), "module", "exec")):
        base = bytecode._count_variables(code)
        code._varname_from_oparg(base - 1) if base else None
        with pytest.raises(IndexError):
            code._varname_from_oparg(base)
        for instruction in bytecode.instructions(code).values():
            assert 0 <= instruction.top - base <= code.co_stacksize
            assert instruction.name != "RETURN_VALUE" or instruction.top - base == 1


def test_a_frames_function_and_operands_are_read():
    owner, seen = types.SimpleNamespace(a=types.SimpleNamespace(b=1)), []

    def step(x):
        with contextlib.nullcontext():
            for _ in range(1):
                return [x, (lambda: x), x.a.b]

    def on_event(frame, event, argument):
        if frame.f_code is step.__code__:
            frame.f_trace, frame.f_trace_opcodes = on_event, True
            instruction = bytecode.instructions(frame.f_code).get(frame.f_lasti)
            if event == "opcode" and instruction.argument in ("a", "b"):
                seen.append(
                    (
                        bytecode.function_of(frame),
                        *bytecode.values(frame, instruction.top - 1, instruction.top),
                    )
                )
            return on_event

    before, sys._getframe().f_trace_opcodes = sys.gettrace(), True
    sys.settrace(on_event)
    step(owner)
    sys.settrace(before)
    assert seen == [(step, owner), (step, owner.a)]


def test_only_clauses_that_go_on_count_as_catching():
    def step():
        try:
            try:
                inner()  # noqa: F821
            except (KeyError, torch.linalg.LinAlgError):
                pass
            except OSError:
                raise
            finally:
                last()  # noqa: F821
        except ValueError as error:
            return error

    caught = {}
    for each in dis.get_instructions(step):
        if each.argval in ("inner", "last"):
            caught.setdefault(each.argval, bytecode.instructions(step.__code__)[each.offset].caught)
    assert caught == {
        "inner": {"KeyError", "torch", "linalg", "LinAlgError", "ValueError"},
        "last": {"ValueError"},
    }


def test_a_tensors_layout_shows_in_its_bytes():
    """If this fails, guards are slower but still right."""
    assert torch_internals.layout_bytes(torch.zeros(2))
