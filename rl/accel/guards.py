"""The check, before each call of a graph, that the Python state is as it was when the graph was traced.

A step reads hundreds of slots. guard.cpp compares their identities in a few nanoseconds each, and Python
looks only at those that differ. Without a C++ compiler, Python compares them all.
"""

import collections
import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np

from rl.accel import torch_internals
from rl.accel.cpp import cache
from rl.accel.slots import ABSENT, ClassAttribute, Contents, Element, Item, Layout, Member, Setting, Slot
from rl.accel.tracing import Untraceable

_ITEM, _KEYS, _ELEMENT, _LENGTH, _CLASS_ATTRIBUTE, _MEMBER, _SETTING, _BYTES, _POINTER = range(1, 10)
_PYTHON = ("PyDict_GetItem", "PyDict_Next", "PyList_GetItem", "PyList_Size", "_PyType_Lookup")
_PYTHON_CALLS = ("PyObject_CallNoArgs", "Py_DecRef", "PyErr_Clear")
_DESCRIPTOR_GETTER = 54  # Py_tp_descr_get.
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)

_Entry = tuple[int, int, int, int, int]


class Guard:
    def __init__(self, slots: list[Slot]) -> None:
        self._kept: dict[Slot, Any] = {}  # What the table's addresses point to.
        self._first_change = _first_change()
        entries = {slot: self._entries(slot, slot.value) if self._first_change else [] for slot in slots}
        self._in_python = [slot for slot in slots if not entries[slot]]
        self._slots = [slot for slot in slots for _ in entries[slot]]
        self._table = np.array([*(e for own in entries.values() for e in own), (0,) * 5], np.uint64)
        self._start = self._table.ctypes.data

    def change(self) -> str | None:
        """The path of something that has changed; None if the graph still stands for the step."""
        at = self._start
        while self._slots and (at := self._first_change(at)):
            slot = self._slots[(at - self._start) // self._table.strides[0]]
            if not slot.matches(now := slot.get()):
                return slot.path
            row = self._slots.index(
                slot
            )  # It is equal, though another object, and stands for it from now on.
            entries = self._entries(slot, now)
            self._table[row : row + len(entries)] = entries
            at = self._start + (row + len(entries)) * self._table.strides[0]
        for slot in self._in_python:
            if not slot.matches(slot.get()):
                return slot.path
        return None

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
        has_own_order = isinstance(holder, collections.OrderedDict) and len(value) > 1
        if kind is Contents and isinstance(holder, dict) and not has_own_order:
            keys = np.array([*(id(key) for key, _ in value), 0], np.uint64)
            self._kept[slot] = value, keys
            return [(_KEYS, id(holder), 0, keys.ctypes.data, 0)]
        return []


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
