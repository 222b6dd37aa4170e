"""What CPython's bytecode says about each instruction, and the values that a running frame is about to use.

Python has no public way to see a frame's stack. Its layout is read here, and is the same in 3.11 to 3.13.
"""

import ctypes
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

SUPPORTED = sys.version_info < (3, 14) and (sys.implementation.name, object().__sizeof__()) == ("cpython", 16)
# In bytes: a frame object's pointer to the interpreter's frame, and in that the function and the variables.
_INTERPRETER_FRAME, _FUNCTION, _VARIABLES = 24, 0 if sys.version_info < (3, 12) else 16, 72
_JUMPS = frozenset(dis.hasjrel)
_NO_FALL_THROUGH = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NO_FALL_THROUGH |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


class Instruction(NamedTuple):
    name: str
    argument: Any  # A name, or a count.
    top: int  # The index, among the frame's variables and stack, just past the top of the stack.
    caught: frozenset[str]  # The exceptions that an `except` around it catches and does not raise again.
    exits: tuple[int, ...]  # The indices of the `__exit__` methods of the `with` blocks around it.


def values(frame: FrameType, start: int, end: int) -> list[Any]:
    """Those at these indices of a frame that is stopped at an instruction. Empty places are left out."""
    first = ctypes.c_size_t.from_address(id(frame) + _INTERPRETER_FRAME).value + _VARIABLES
    places = range(first + 8 * start, first + 8 * end, 8)
    return [ctypes.py_object.from_address(at).value for at in places if ctypes.py_object.from_address(at)]


def function_of(frame: FrameType) -> FunctionType:
    inner = ctypes.c_size_t.from_address(id(frame) + _INTERPRETER_FRAME).value
    pointer: Any = ctypes.py_object.from_address(inner + _FUNCTION)
    return pointer.value


def instructions(code: CodeType) -> dict[int, Instruction]:
    """By their offsets."""
    return _analysed(id(code), code)  # Code objects that differ only in their file are equal.


@functools.lru_cache(4096)
def _analysed(identity: int, code: CodeType) -> dict[int, Instruction]:
    bytecode: Any = dis.Bytecode(code)
    listed, handlers = list(bytecode), bytecode.exception_entries
    index = {each.offset: place for place, each in enumerate(listed)}
    base, depths = _count_variables(code), _depths(listed, index, handlers)

    @functools.cache
    def around(handler: Any) -> tuple[frozenset[str], tuple[int, ...]]:
        if handler is None:
            return frozenset(), ()
        caught, exits = around(handler_at(handler.target))
        start = index[handler.target]
        if listed[start].opname != "PUSH_EXC_INFO":  # It only cleans up.
            return caught, exits
        if listed[start + 1].opname == "WITH_EXCEPT_START":
            return caught, (*exits, base + handler.depth - 1)
        return caught.union(_swallowed(listed, index, start)), exits

    def handler_at(offset: int) -> Any:
        return next((each for each in handlers if each.start <= offset < each.end), None)

    table: dict[int, Instruction] = {}
    for place in sorted(depths, reverse=True):
        each = listed[place]
        if each.opname == "EXTENDED_ARG":  # Python 3.11 reports it in the place of what it extends.
            table[each.offset] = table[listed[place + 1].offset]
        else:
            table[each.offset] = Instruction(
                each.opname,
                each.argval,
                base + depths[place],
                *around(handler_at(each.offset) if handlers else None),
            )
    return table


def _count_variables(code: Any) -> int:
    return len(code.co_varnames) + len(set(code.co_cellvars) - set(code.co_varnames)) + len(code.co_freevars)


def _depths(listed: list[dis.Instruction], index: dict[int, int], handlers: Any) -> dict[int, int]:
    """The height of the stack before each instruction that can be reached."""
    start = next(place for place, each in enumerate(listed) if each.opname == "RESUME")
    waiting = [(index[each.target], each.depth + each.lasti + 1) for each in handlers] + [(start, 0)]
    depths: dict[int, int] = {}
    while waiting:
        place, depth = waiting.pop()
        if place not in depths and place < len(listed):
            depths[place], each = depth, listed[place]
            if each.opcode in _JUMPS:
                waiting.append(
                    (index[each.argval], depth + dis.stack_effect(each.opcode, each.arg, jump=True))
                )
            if each.opname not in _NO_FALL_THROUGH:
                waiting.append((place + 1, depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
    return depths


def _swallowed(listed: list[dis.Instruction], index: dict[int, int], start: int) -> Iterator[str]:
    """The names in those of a handler's `except` clauses after which the code can go on."""
    waiting: list[tuple[int, tuple[str, ...]]] = [(start, ("BaseException",))]
    seen = set()
    while waiting:
        place, names = waiting.pop()
        if place in seen:
            continue
        seen.add(place)
        each = listed[place]
        if each.opname == "POP_EXCEPT":
            yield from names
        elif each.opname == "CHECK_EXC_MATCH":
            loads = itertools.takewhile(
                lambda i: i.opname.startswith(("LOAD", "BUILD")), listed[place - 1 :: -1]
            )
            named = tuple(load.argval for load in loads if isinstance(load.argval, str))
            jump = next(at for at in itertools.count(place) if listed[at].opcode in _JUMPS)
            waiting += (jump + 1, named or ("Exception",)), (index[listed[jump].argval], names)
        else:
            if each.opcode in _JUMPS:
                waiting.append((index[each.argval], names))
            if each.opname not in _NO_FALL_THROUGH:
                waiting.append((place + 1, names))


def may_return_true(code: CodeType) -> bool:
    listed = [each for _, each in sorted(instructions(code).items())]
    return any(
        each.argument if each.name == "RETURN_CONST" else before.name != "LOAD_CONST" or before.argument
        for before, each in itertools.pairwise(listed)
        if each.name in ("RETURN_CONST", "RETURN_VALUE")
    )
