"""Python numbers that change between calls, as inputs of a graph.

In the trace a `Variable` stands in such a number's place. Python's arithmetic on it is done again before each
call, in Python. A branch on it becomes a condition of the graph, and where it meets a tensor it becomes one.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from rl.accel.reads import is_number
from rl.accel.tracing import Untraceable

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Variable:
    def __init__(self, path: str, read: Callable[[], Any], conditions: list[Callable[[], bool]]) -> None:
        self._path, self._read, self._conditions = path, read, conditions
        self._kind = type(read())

    def assumed(self, question: Callable[[], Any]) -> bool:
        """The answer now, which later calls must share."""
        answer = bool(question())
        self._conditions.append(lambda: bool(question()) == answer)
        return answer

    def _combined(self, name: str, operands: tuple[Any, ...]) -> Any:
        if not all(isinstance(operand, (Variable, bool)) or is_number(operand) for operand in operands):
            return NotImplemented  # A tensor's own method is asked next.
        function = getattr(operator, name)
        reads = [o._read if type(o) is Variable else partial(operator.pos, o) for o in operands]

        def read() -> Any:
            return function(*[each() for each in reads])

        return self.assumed(read) if name in _COMPARISONS else Variable(self._path, read, self._conditions)

    def __bool__(self) -> bool:
        return self.assumed(self._read)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"{self._path} changes, and is used where only a fixed number can stand")

    __float__ = __int__ = __index__ = __round__ = __hash__ = __format__ = __str__ = __array__ = refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return self._kind

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """With it, torch's functions take a variable. The tracer replaces that before this is asked."""
        paths = [value._path for value in (*args, *(kwargs or {}).values()) if type(value) is Variable]
        raise Untraceable(f"{paths[0] if paths else 'a number'} changes, and reaches {function.__name__}")


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Variable, f"__{_name}__", lambda self, other, name=_name: self._combined(name, (self, other)))
for _name in _ARITHMETIC:
    setattr(Variable, f"__r{_name}__", lambda self, other, name=_name: self._combined(name, (other, self)))
for _name in ("neg", "pos", "abs"):
    setattr(Variable, f"__{_name}__", lambda self, name=_name: self._combined(name, (self,)))


def reader(variable: Variable) -> Callable[[], Any]:
    return variable._read
