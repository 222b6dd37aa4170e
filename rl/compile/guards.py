"""The check, before each call of a graph, that the Python state is as it was when the graph was traced.

A step reads hundreds of slots. guard.cpp compares their identities, and Python looks only at those that
differ. Where CPython keeps a version of a dict or class, that one number stands for all its slots while it
stays the same. Without a C++ compiler, Python compares them all.
"""

import collections
import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np

from rl.compile import torch_internals
from rl.compile.cpp import cache
from rl.compile.slots import ABSENT, ClassAttribute, Contents, Element, Item, Layout, Member, Setting, Slot
from rl.compile.tracing import Untraceable

_ITEM, _KEYS, _ELEMENT, _LENGTH, _CLASS_ATTRIBUTE, _MEMBER, _SETTING, _BYTES, _POINTER, _VERSION = range(
    1, 11
)
_AHEAD = 16  # As in guard.cpp.
_PYTHON = ("PyDict_GetItem", "PyDict_Next", "PyList_GetItem", "PyList_Size", "_PyType_Lookup")
_PYTHON_CALLS = ("PyObject_CallNoArgs", "Py_DecRef", "PyErr_Clear")
_DESCRIPTOR_GETTER = 54  # Py_tp_descr_get.
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)

_Entry = tuple[int, int, int, int, int]
_END: _Entry = (0, 0, 0, 0, 0)


class Guard:
    def __init__(self, slots: list[Slot]) -> None:
        self._kept: dict[Slot, Any] = {}  # What the table's addresses point to.
        self._first_change = _first_change()
        self._in_python: list[Slot] = []
        self._build(slots)

    def _build(self, slots: list[Slot]) -> None:
        groups: dict[tuple[int, int] | None, list[tuple[Slot | None, _Entry]]] = {None: []}
        for slot in slots:
            if entries := self._first_change and self._entries(slot, slot.value):
                groups.setdefault(_version(slot), []).extend((slot, entry) for entry in entries)
            else:
                self._in_python.append(slot)
        ungrouped = sorted(groups.pop(None), key=lambda row: row[1][0] not in (_POINTER, _BYTES))
        # The versions and the ungrouped entries, and then each version's group. An END closes each part.
        rows = [*[(None, _END)] * len(groups), *ungrouped, (None, _END)]
        starts = []
        for group in groups.values():
            starts.append(len(rows))
            rows += [*group, (None, _END)]
        self._slots: list[Any] = [slot for slot, _ in rows]
        self._table = np.array([entry for _, entry in rows] + [_END] * _AHEAD, np.uint64)
        self._start, self._stride = self._table.ctypes.data, self._table.strides[0]
        for row, (version, start) in enumerate(zip(groups, starts, strict=True)):
            self._table[row] = _VERSION, *version, 0, self._start + start * self._stride  # type: ignore[misc]

    def change(self) -> str | None:
        """The path of something that has changed; None if the graph still stands for the step."""
        if self._first_change and (at := self._first_change(self._start)):
            return self._change_from(at)
        return self._change_in_python() if self._in_python else None

    def _change_from(self, at: int) -> str | None:
        """A value that is equal, though another object, takes the old one's place in the table."""
        renewed = set()
        while at:
            slot = self._slots[(at - self._start) // self._stride]
            if not slot.matches(now := slot.get()):
                return slot.path
            row, entries = self._slots.index(slot), self._entries(slot, now)
            if slot in renewed or not entries:  # It gives a new object each time.
                self._in_python.append(slot)
                self._build([each for each in dict.fromkeys(self._slots) if each not in (slot, None)])
            else:
                self._table[row : row + len(entries)] = entries
            renewed.add(slot)
            at = self._first_change(self._start)
        return self._change_in_python()

    def _change_in_python(self) -> str | None:
        return next((slot.path for slot in self._in_python if not slot.matches(slot.get())), None)

    def _entries(self, slot: Slot, value: Any) -> list[_Entry]:
        """None for a slot that only Python can compare."""
        holder, kind = slot.holder, type(slot)
        self._kept[slot] = value
        where = id(holder), id(slot.key), 0 if value is ABSENT else id(value)
        if kind in (Item, ClassAttribute, Setting):
            return [({Item: _ITEM, ClassAttribute: _CLASS_ATTRIBUTE, Setting: _SETTING}[kind], *where, 0)]
        if kind is Member and (address := _inline_address(slot, value)):
            return [(_POINTER, address, 0, id(value), 0)]
        if kind is Member:
            return [(_MEMBER, *where, _getter(type(slot.key)))]
        if kind is Layout:
            spans = torch_internals.layout_bytes(holder)
            copies = [np.frombuffer(ctypes.string_at(address, size), np.uint8) for _, address, size in spans]
            self._kept[slot] = spans, copies
            return [
                (_BYTES, *span[1:], copy.ctypes.data, 0) for span, copy in zip(spans, copies, strict=True)
            ]
        if isinstance(holder, list):  # Its length comes first in the table, so no index is past its end.
            return [
                (_ELEMENT, id(holder), slot.key, id(value), 0)
                if kind is Element
                else (_LENGTH, id(holder), 0, len(value), 0)
            ]
        if kind is Contents and isinstance(holder, set) and not value:
            return [(_POINTER, id(holder) + 24, 0, 0, 0)]  # PySetObject's count of members.
        has_own_order = isinstance(holder, collections.OrderedDict) and len(value) > 1
        if kind is Contents and isinstance(holder, dict) and not has_own_order:
            keys = np.array([*(id(key) for key, _ in value), 0], np.uint64)
            self._kept[slot] = value, keys
            return [(_KEYS, id(holder), 0, keys.ctypes.data, 0)]
        return []


def _version(slot: Slot) -> tuple[int, int] | None:
    """The address and the bit mask of a number that changes whenever the slot may have."""
    if type(slot) is ClassAttribute:
        return id(slot.holder) + 384, 2**32 - 1  # tp_version_tag.
    # ma_version_tag, of PEP 509. Python 3.13 can set an attribute without changing it.
    if type(slot) in (Item, Contents) and isinstance(slot.holder, dict) and sys.version_info < (3, 13):
        return id(slot.holder) + 24, 2**64 - 1
    return None


def _inline_address(slot: Slot, value: Any) -> int | None:
    """Where an object holds its class, or a function its code. That is faster to read than to ask for."""
    if slot.key.__name__ not in ("__class__", "__code__"):
        return None
    words = (ctypes.c_size_t * (type(slot.holder).__basicsize__ // 8)).from_address(id(slot.holder))
    return id(slot.holder) + 8 * words[:].index(id(value))


def _getter(kind: type) -> int:
    return int(_get_slot(kind, _DESCRIPTOR_GETTER))


@functools.cache
def _first_change() -> Any:
    try:
        library = cache.library(Path(__file__).with_name("guard.cpp").read_text())
    except Untraceable:
        return None
    names = *_PYTHON, *_PYTHON_CALLS
    addresses = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in names]
    holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    function = holding_the_gil(("first_change", library))
    return functools.partial(function, (ctypes.c_void_p * len(addresses))(*addresses))
