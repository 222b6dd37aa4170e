"""Python numbers that change between calls, as inputs of a graph.

During tracing, a `Variable` replaces such a number. Its Python arithmetic is done again before each call. A
branch on it becomes a condition of the graph. Where it meets a tensor, it becomes a tensor that is refilled.
"""

import operator
from collections.abc import Callable
from itertools import repeat
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor

from rl.compile.recorder import scratch
from rl.compile.slots import is_number
from rl.compile.tracing import Untraceable

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_REFUSED = "float int index complex round floor ceil trunc hash format str repr array invert copy deepcopy"
_REFUSED_OPERATORS = ("and", "or", "xor", "lshift", "rshift", "divmod")


class Variables:
    """What one trace does with its variables. `on_use` is called before any arithmetic on one."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self.conditions: list[Callable[[], bool]] = []  # While they hold, the step takes the same branches.
        self.fills: list[Callable[[], Any]] = []  # Each puts a variable's value into its tensor.
        self.formulas: list[str] = []  # Both as text, so that two traces can be compared.
        self.on_use = on_use

    def assumed(self, variable: "Variable") -> bool:
        """The variable's truth value. The graph applies only to calls in which it is the same."""
        read = variable._read
        answer = bool(read())
        self.conditions.append(lambda: bool(read()) == answer)
        self.formulas.append(f"{variable._formula} is {answer}")
        return answer

    def tensor(self, variable: "Variable", like: Tensor) -> Tensor:
        read = variable._read
        if (like.dtype.itemsize < 4 and like.is_floating_point()) or (
            not like.ndim and like.dtype in _NARROW
        ):
            variable.refuse()  # As a tensor, it would be promoted to another dtype.
        value = scratch((), dtype_with(read(), like), like.device, read())
        self.fills.append(lambda: value.fill_(read()))
        self.formulas.append(variable._formula)
        return value


def dtype_with(number: Any, like: Tensor) -> torch.dtype:
    """The dtype in which torch would compute with this Python number and tensor."""
    if like.is_floating_point():
        return like.dtype
    return torch.int64 if isinstance(number, Integral) else torch.get_default_dtype()


class Variable:
    def __init__(self, path: str, read: Callable[[], Any], uses: Variables, formula: str = "") -> None:
        self._path, self._read, self._uses, self._formula = path, read, uses, formula or path
        self._kind = type(read())

    def _combined(self, name: str, operands: tuple[Any, ...]) -> Any:
        if any(issubclass(type(operand), Tensor) or operand is None for operand in operands):
            return NotImplemented  # A tensor's own method is asked next.
        if not all(type(operand) in (Variable, bool) or is_number(operand) for operand in operands):
            self.refuse()
        self._uses.on_use()
        function = getattr(operator, name)
        reads = [each._read if type(each) is Variable else repeat(each).__next__ for each in operands]
        formula = f"{name}({', '.join(map(formula_of, operands))})"
        left, right = reads[0], reads[-1]
        read = (lambda: function(left(), right())) if len(reads) == 2 else (lambda: function(left()))
        result = Variable(self._path, read, self._uses, formula)
        return self._uses.assumed(result) if name in _COMPARISONS else result

    def __bool__(self) -> bool:
        return self._uses.assumed(self)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"{self._path} changes, and is used where only a fixed number can stand")

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For isinstance.
        return self._kind

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Lets torch's functions accept a variable. The tracer replaces the variable before this runs."""
        paths = [value._path for value in (*args, *(kwargs or {}).values()) if type(value) is Variable]
        raise Untraceable(f"{paths[0] if paths else 'a number'} changes, and reaches {function.__name__}")


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Variable, f"__{_name}__", lambda self, other, name=_name: self._combined(name, (self, other)))
for _name in _ARITHMETIC:
    setattr(Variable, f"__r{_name}__", lambda self, other, name=_name: self._combined(name, (other, self)))
for _name in ("neg", "pos", "abs"):
    setattr(Variable, f"__{_name}__", lambda self, name=_name: self._combined(name, (self,)))
for _name in (*_REFUSED.split(), *_REFUSED_OPERATORS, *(f"r{name}" for name in _REFUSED_OPERATORS)):
    setattr(Variable, f"__{_name}__", Variable.refuse)


def reader(variable: Variable) -> Callable[[], Any]:
    return variable._read


def formula_of(number: Any) -> str:
    return number._formula if type(number) is Variable else repr(number)
