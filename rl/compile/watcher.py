"""Following a step instruction by instruction, whoever wrote its code, and telling `Reads` what it reads."""

import abc
import contextlib
import gc
import importlib
import inspect
import signal
import sys
import types
import typing
from typing import Any

import torch

from rl.compile import arguments, bytecode, interception, pure, recorder, torch_internals, tracing, variables
from rl.compile.bytecode import Instruction, instructions
from rl.compile.reads import Reads
from rl.compile.tracing import Retrace, Untraceable
from rl.compile.variables import Variable

# The tracer's own code is not the step's.
_TRACER = {
    id(vars(module))
    for module in (
        arguments,
        interception,
        recorder,
        torch_internals,
        tracing,
        variables,
        *torch_internals.DISPATCHER,
    )
}
# This code only passes a call on to a TorchFunctionMode. The functions that it calls are followed.
_TO_A_MODE = vars(torch.overrides)
_CALLS_THE_STEP = interception.Functions.__torch_function__.__code__
_MODULE_GETATTR = torch.nn.Module.__getattr__.__code__
# These give the same result for the same arguments, but keep caches. What they call is not followed.
_IMPORTS = vars(sys.modules["importlib._bootstrap"])
_CACHING = (
    *(abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__),
    *(vars(type(typing.Optional))["__getitem__"], _IMPORTS["_find_and_load"], _IMPORTS["_handle_fromlist"]),
)
# These instructions read or write state in a way that is not followed.
_REFUSED = {"LOAD_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS", "LOAD_CLASSDEREF", "LOAD_LOCALS"}
# No operation of torch and no arithmetic raises one of these for some values and not for others.
_NEVER_BY_VALUE = {"TypeError", "AttributeError", "KeyError", "StopIteration", "NotImplementedError"}
_NEVER_BY_VALUE |= {"ImportError", "ModuleNotFoundError"}
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_tried_imports: set[str] = set()
_TAKE_A_CLASS = (isinstance, issubclass)


class Watcher:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._backward_mode: Any = None
        self._made: set[int] = set()  # The code of the functions that the step has defined.
        self._muted = False
        self._skipped = {id(function.__code__) for function in _CACHING} | _signal_handlers()
        self._last: types.FrameType | None = None  # The frame of the newest instruction.
        self._handlers = {
            "LOAD_GLOBAL": self._load_global,
            "STORE_GLOBAL": self._store_global,
            "DELETE_GLOBAL": self._store_global,
            "LOAD_SUPER_ATTR": self._load_super,
            "COMPARE_OP": self._compare,
            "MAKE_FUNCTION": self._make_function,
            "CALL_FUNCTION_EX": self._call_unpacked,
            **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), self._load_attribute),
            **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), self._store_attribute),
            **dict.fromkeys((_CALL, "CALL_KW"), self._call),
            **dict.fromkeys(_REFUSED, self._refuse),
        }

    def watched(self, step: Any, backward_mode: Any) -> Any:
        """Torch turns function modes off in a custom backward pass, so `backward_mode` is used there."""
        self._backward_mode = backward_mode
        return lambda *args, **kwargs: self._run(step, args, kwargs)

    def _run(self, step: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The garbage collector is off meanwhile, since the finalisers that it runs would be followed too."""
        if not bytecode.SUPPORTED:
            raise Untraceable("this Python's frames cannot be read")
        before, collects, modules = sys.gettrace(), gc.isenabled(), len(sys.modules)
        gc.disable()
        sys._getframe().f_trace_opcodes = sys.version_info[:2] == (3, 12)  # It needs that before `settrace`.
        sys.settrace(self._on_call)
        try:
            result = step(*args, **kwargs)
            if sys.gettrace() != self._on_call:
                raise Untraceable("a part of it could not be followed")
            if len(sys.modules) > modules:  # A module has loaded a part lazily. Later calls will not.
                raise Retrace(lambda: None)
            return result
        finally:
            sys.settrace(before)
            self._handlers, self._last = {}, None
            if collects:
                gc.enable()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self._muted or code is _CALLS_THE_STEP or frame.f_globals is _TO_A_MODE:
            return None
        frame.f_trace_lines = False
        if code is _IMPORTS["_find_and_load"].__code__:
            _import_outside_the_trace(*bytecode.values(frame, 0, 1))
        if id(frame.f_globals) in _TRACER or id(code) in self._skipped:
            self._muted = True
            return self._unmute
        function = bytecode.function_of(frame)
        if id(code) not in self._made or self._reads.is_lasting(function):
            if code.co_name == "<module>":
                raise Untraceable("it runs code from a text")
            if code.co_argcount or code.co_flags & inspect.CO_VARARGS:
                self._reads.read_special_methods(type(_first_argument(frame)), function)
            if code is _MODULE_GETATTR:
                self._reads.read_module_part(*bytecode.values(frame, 0, 2))
                self._muted = True
                return self._unmute
            self._reads.enter(function)
        table, handlers = instructions(code), self._handlers
        if code.co_exceptiontable and frame.f_globals is not vars(contextlib) and _catches_all(table):
            raise Untraceable(f"{code.co_qualname} catches every exception")  # So it would catch a refusal.

        if code is torch_internals.CUSTOM_BACKWARD:
            torch_internals.push_mode(self._backward_mode)

        def on_event(frame: types.FrameType, event: str, argument: Any) -> Any:
            if event == "exception" and argument[0] in (Untraceable, Retrace):
                sys.settrace(None)  # Or a second refusal could cut short the code that cleans up.
            elif event == "opcode":
                self._last, instruction = frame, table[frame.f_lasti]
                if handler := handlers.get(instruction.name):
                    handler(frame, instruction)
            elif event == "return" and code is torch_internals.CUSTOM_BACKWARD:
                torch_internals.pop_mode()
            elif event == "return" and self._last is not frame and _returns(table, frame):
                raise Untraceable(f"Python did not report the instructions of {code.co_qualname}")
            return frame.f_trace

        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    def _unmute(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        self._muted &= event != "return"
        return self._unmute

    def _load_global(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._reads.read_global(frame, instruction.argument)

    def _store_global(self, frame: types.FrameType, instruction: Instruction) -> None:
        raise Untraceable(f"{frame.f_code.co_qualname} changes the global {instruction.argument}")

    def _refuse(self, frame: types.FrameType, instruction: Instruction) -> None:
        raise Untraceable(f"{frame.f_code.co_qualname} defines a class, or matches against one")

    def _compare(self, frame: types.FrameType, instruction: Instruction) -> None:
        for operand in _operands(frame, instruction, 2):
            if type(operand) is types.SimpleNamespace:  # It compares its attributes in compiled code.
                self._attribute(operand, "__dict__")

    def _make_function(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._made.add(id(_operands(frame, instruction, 1)[0]))

    def _load_attribute(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._attribute(_operands(frame, instruction, 1)[0], instruction.argument)

    def _store_attribute(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._attribute(_operands(frame, instruction, 1)[0], instruction.argument, writes=True)

    def _load_super(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._attribute(super(*_operands(frame, instruction, 2)), instruction.argument)

    def _attribute(self, owner: Any, name: Any, writes: bool = False) -> None:
        if type(owner) is Variable and name != "__class__":
            owner.refuse()
        if writes and issubclass(type(owner), type):
            raise Untraceable(f"it changes {owner.__name__}.{name} in Python")
        if type(owner) is not Variable and isinstance(name, str):
            self._reads.read_attribute(owner, name)

    def _call(self, frame: types.FrameType, instruction: Instruction) -> None:
        named = instruction.name == "CALL_KW"
        self._called(*_operands(frame, instruction, instruction.argument + 2 + named))

    def _call_unpacked(self, frame: types.FrameType, instruction: Instruction) -> None:
        function, args, *kwargs = _operands(frame, instruction, 3 + (instruction.argument & 1))
        if type(args) not in (tuple, list) and _is_reflective(function):
            raise Untraceable(f"it calls {function.__name__} where a trace cannot see it")
        self._called(
            function, *(args if type(args) in (tuple, list) else ()), *(kwargs and kwargs[0].values())
        )

    def _called(self, function: Any, *args: Any) -> None:
        """Compiled code is not followed, so whatever it could learn of its arguments is settled here."""
        kind = type(function)
        if kind in (types.FunctionType, types.MethodType):
            return
        if issubclass(kind, type) and not pure.can_be_made(function):
            raise Untraceable(f"it makes a {function.__name__}, which a trace cannot follow")
        if _is_reflective(function):
            owner, name, *_ = (
                *([function.__self__] if kind is types.MethodWrapperType else []),
                *args,
                "__dict__",
            )
            self._attribute(owner, name, writes=function.__name__.strip("_") in ("setattr", "delattr"))
        for argument in args:
            if type(argument) is Variable and (function is type or function is id):
                argument.refuse()
            if _is_reflective(argument) or (argument is type and function not in _TAKE_A_CLASS):
                raise Untraceable(f"it calls {argument.__name__} where a trace cannot see it")

    def refuse_if_caught(self) -> None:
        """Whether an operation raises depends on values, so an `except` around one is a hidden branch."""
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not Watcher._run.__code__:
            if frame.f_trace_opcodes and (instruction := instructions(frame.f_code).get(frame.f_lasti)):
                exits = (bytecode.values(frame, place, place + 1)[0] for place in instruction.exits)
                if instruction.caught - _NEVER_BY_VALUE or any(map(_may_swallow, exits)):
                    raise Untraceable(f"{frame.f_code.co_qualname} catches errors that depend on values")
            frame = frame.f_back


def _import_outside_the_trace(name: str) -> None:
    """A module's code runs once, so it must be neither undone nor cut short."""

    def load() -> None:
        with contextlib.suppress(ImportError):  # The step raises it again.
            importlib.import_module(name)

    if name not in sys.modules and name not in _tried_imports:
        _tried_imports.add(name)
        raise Retrace(load)


def _signal_handlers() -> set[int]:
    """The ids of their code. Python may run a handler between any two instructions of the step."""
    handlers = map(signal.getsignal, signal.valid_signals())
    return {id(handler.__code__) for handler in handlers if hasattr(handler, "__code__")}  # type: ignore[union-attr]


def _operands(frame: types.FrameType, instruction: Instruction, count: int) -> list[Any]:
    return bytecode.values(frame, instruction.top - count, instruction.top)


def _first_argument(frame: types.FrameType) -> Any:
    code = frame.f_code
    place = 0 if code.co_argcount else code.co_kwonlyargcount
    first = next(iter(bytecode.values(frame, place, place + 1)), None)
    if code.co_varnames[place] in code.co_cellvars and type(first) is types.CellType:
        first = next(iter(gc.get_referents(first)), None)
    return first if code.co_argcount else first[0] if type(first) is tuple and first else None


def _catches_all(table: dict[int, Instruction]) -> bool:
    return any("BaseException" in instruction.caught for instruction in table.values())


def _returns(table: dict[int, Instruction], frame: types.FrameType) -> bool:
    return frame.f_lasti in table and table[frame.f_lasti].name in ("RETURN_VALUE", "RETURN_CONST")


def _is_reflective(function: Any) -> bool:
    if type(function) is types.BuiltinFunctionType:
        return function in pure.REFLECTIVE
    wrappers = (types.WrapperDescriptorType, types.MethodWrapperType)
    return type(function) in wrappers and function.__name__ in pure.REFLECTIVE_METHODS


def _may_swallow(leave: Any) -> bool:
    """Whether a context manager's `__exit__` may end an exception."""
    if type(leave) is not types.MethodType or type(leave.__func__) is not types.FunctionType:
        return False
    if isinstance(leave.__self__, contextlib._GeneratorContextManager):
        paused = leave.__self__.gen.gi_frame  # type: ignore[attr-defined]
        instruction = paused and instructions(paused.f_code)[paused.f_lasti]
        return bool(instruction and instruction.caught - _NEVER_BY_VALUE)
    return bytecode.may_return_true(leave.__func__.__code__)
