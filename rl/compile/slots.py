"""The places from which a step can read Python state. Each can be read again, and set back."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rl.compile import torch_internals


class _Absent:
    """The value of a place that holds none."""


ABSENT: Any = _Absent()
_NUMBERS = frozenset({int, float, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")})


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


def same(value: Any, before: Any) -> bool:
    """Whether it is the same object, or an immutable one that no code can tell from it."""
    if value is before or type(value) is not type(before):
        return value is before
    if isinstance(value, tuple):
        return len(value) == len(before) and all(map(same, value, before))
    return (is_number(value) or type(value) in (str, bytes, range)) and bool(value == before)


def class_attribute(kind: type, name: str) -> Any:
    """As it stands in the class or its first base that has it, and not bound to anything."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


class Slot:
    """`value` is what the step found there. `path` names the place in messages and in checkpoints."""

    def __init__(self, holder: Any, key: Any, path: str) -> None:
        self.holder, self.key, self.path = holder, key, path
        self.value = self.get()

    def get(self) -> Any:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        """Where this does nothing, the place cannot be set."""

    def matches(self, now: Any) -> bool:
        return same(now, self.value)


class Item(Slot):
    """Of a dict, which may be an object's attributes or a module's globals."""

    def get(self) -> Any:
        return dict.get(self.holder, self.key, ABSENT)

    def put(self, value: Any) -> None:
        base = _base(self.holder)
        if value is not ABSENT:
            base.__setitem__(self.holder, self.key, value)
        elif self.get() is not ABSENT:
            base.__delitem__(self.holder, self.key)


class Element(Slot):
    """Of a list or deque."""

    def get(self) -> Any:
        base = _base(self.holder)
        return base.__getitem__(self.holder, self.key) if self.key < base.__len__(self.holder) else ABSENT

    def put(self, value: Any) -> None:
        if value is not ABSENT:
            _base(self.holder).__setitem__(self.holder, self.key, value)


class Contents(Slot):
    """A dict's keys in their order, a set's members, or a list's length. The values have their own slots."""

    def get(self) -> Any:
        base = _base(self.holder)
        return list(base.items(self.holder) if issubclass(base, dict) else base.__iter__(self.holder))

    def put(self, value: Any) -> None:
        base = _base(self.holder)
        base.clear(self.holder)
        if issubclass(base, dict):
            for key, item in value:
                base.__setitem__(self.holder, key, item)
        else:
            (base.update if base is set else base.extend)(self.holder, value)

    def matches(self, now: Any) -> bool:
        if len(now) != len(self.value):
            return False
        if isinstance(self.holder, dict):
            return all(same(key, before) for (key, _), (before, _) in zip(now, self.value, strict=True))
        return not isinstance(self.holder, set) or set(now) == set(self.value)


class Member(Slot):
    """What a compiled descriptor, the `key`, gives: one of `__slots__`, a closure's variable, `__class__`."""

    def get(self) -> Any:
        try:
            return self.key.__get__(self.holder, type(self.holder))
        except (AttributeError, ValueError):
            return ABSENT

    def put(self, value: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):
            self.key.__delete__(self.holder) if value is ABSENT else self.key.__set__(self.holder, value)


class ClassAttribute(Slot):
    def get(self) -> Any:
        return class_attribute(self.holder, self.key)

    def put(self, value: Any) -> None:
        owner = next((base for base in self.holder.__mro__ if self.key in vars(base)), None)
        if owner is not None and ABSENT is not value and ABSENT is not self.value:
            type.__setattr__(owner, self.key, value)


class Array(Slot):
    def get(self) -> Any:
        return self.holder.shape, self.holder.dtype.str, self.holder.tobytes()

    def put(self, value: Any) -> None:
        if value[:2] == self.get()[:2] and self.holder.flags.writeable:
            self.holder[...] = np.frombuffer(value[2], self.holder.dtype).reshape(value[0])


class Layout(Slot):
    """Where a tensor's elements lie, its hooks and `requires_grad`. The graph itself reads the values."""

    def get(self) -> Any:
        tensor: Tensor = self.holder
        with torch_internals.unseen():
            return (
                tensor.data_ptr(),
                tuple(tensor.shape),
                tensor.stride(),
                tensor.dtype,
                bool(torch_internals.gradient_hooks(tensor)),
                tensor.requires_grad,
            )

    def put(self, value: Any) -> None:
        if self.holder.is_leaf:
            with torch_internals.unseen():
                self.holder.requires_grad_(value[-1])


class Setting(Slot):
    """One of torch's switches. The `holder` reads it, and the `key`, if there is one, sets it."""

    def get(self) -> Any:
        return self.holder()

    def put(self, value: Any) -> None:
        if self.key is not None:
            self.key(value)


CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)


def _base(container: Any) -> Any:
    """Its methods run no code of a subclass."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def put_all(values: list[tuple[Slot, Any]]) -> Callable[[], None]:
    """Sets those that differ. The result sets them back."""
    values = sorted(values, key=lambda pair: type(pair[0]) is not Contents)  # Their items come after them.
    before = [(slot, slot.get()) for slot, _ in values]

    def put(pairs: list[tuple[Slot, Any]]) -> None:
        for slot, value in pairs:
            now = slot.get()
            differs = not _same_items(now, value) if type(slot) is Contents else not same(now, value)
            if differs:
                slot.put(value)

    put(values)
    return lambda: put(before)


def _same_items(now: list[Any], wanted: list[Any]) -> bool:
    return same(tuple(now), tuple(wanted))
