"""Ways to hold and change a Python number. Each makes a fresh holder of 1.0, and gives `read` and `write`."""

import array
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import fractions
import functools
import io
import json
import operator
import os
import pickle
import queue
import sys
import threading
import types
import weakref

import numpy as np
import torch
from torch import nn

HOLDERS = {}


def holder(make):
    HOLDERS[make.__name__] = make


def box(*bases, **members):
    return type("Box", bases, members)


def attribute(make, read=lambda owner: owner.value, name="value"):
    def made():
        owner = make()
        setattr(owner, name, 1.0)
        return lambda: read(owner), lambda value: setattr(owner, name, value)

    return made


def item(make, key=0, read=None):
    def made():
        container = make()
        container[key] = 1.0
        return lambda: read(container) if read else container[key], functools.partial(
            operator.setitem, container, key
        )

    return made


def rebuilt(wrap, unwrap):
    """A new object takes the old one's place."""

    def made():
        owner = types.SimpleNamespace(held=wrap(1.0))
        return lambda: unwrap(owner.held), lambda value: setattr(owner, "held", wrap(value))

    return made


@dataclasses.dataclass
class Knobs:
    value: float = 1.0
    other: float = 0.0


def matched(knobs):
    match knobs:
        case Knobs(value=value):
            return value


def plain():
    return box()()


HOLDERS |= {
    "attribute": attribute(plain),
    "class attribute": attribute(box),
    "slot": attribute(box(__slots__=("value",))),
    "namespace": attribute(types.SimpleNamespace),
    "module": attribute(lambda: types.ModuleType("rl.agents.mine")),
    "function's attribute": attribute(lambda: lambda: None),
    "parameter's attribute": attribute(lambda: nn.Parameter(torch.ones(1))),
    "private name": attribute(nn.Identity, lambda module: getattr(module, "_" + "value"), "_value"),
    "vars": attribute(nn.Identity, lambda module: vars(module)["value"]),
    "class's vars": attribute(box, lambda kind: vars(kind)["value"]),
    "attrgetter": attribute(plain, operator.attrgetter("value")),
    "mapped getattr": attribute(plain, lambda owner: next(map(getattr, [owner], ["value"]))),
    "__getattribute__": attribute(plain, lambda owner: object.__getattribute__(owner, "value")),
    "format": attribute(plain, lambda owner: float("{0.value}".format(owner))),  # noqa: UP030, UP032
    "text": attribute(plain, lambda owner: float(f"{owner.value!r}")),
    "replace": attribute(Knobs, lambda knobs: dataclasses.replace(knobs, other=1.0).value),
    "astuple": attribute(Knobs, lambda knobs: dataclasses.astuple(knobs)[0]),
    "copy": attribute(Knobs, lambda knobs: copy.copy(knobs).value),
    "deepcopy": attribute(Knobs, lambda knobs: copy.deepcopy(knobs).value),
    "pickle": attribute(Knobs, lambda knobs: pickle.loads(pickle.dumps(knobs)).value),
    "match": attribute(Knobs, matched),
    "weak": attribute(plain, lambda owner: weakref.ref(owner)().value),
    "__float__": attribute(box(__float__=lambda self: self.value + 0.0), float),
    "__getattr__": attribute(box(__getattr__=lambda self, name: self.value), lambda owner: owner.other),
    "property": attribute(box(other=property(lambda self: self.value)), lambda owner: owner.other),
    "enum": attribute(lambda: enum.StrEnum("Mode", "a").a, lambda member: member.weight, "weight"),
    "thread-local": attribute(threading.local),
    "ctypes": attribute(ctypes.c_double),
    "list": item(lambda: [0.0]),
    "dict": item(dict, "a"),
    "tuple key": item(dict, ("a", 1)),
    "sum of values": item(dict, "a", lambda table: sum(table.values())),
    "unpacked": item(dict, "value", lambda table: Knobs(**table).value),
    "json": item(dict, "a", lambda table: json.loads(json.dumps(table))["a"]),
    "defaultdict": item(lambda: collections.defaultdict(float)),
    "counter": item(collections.Counter, "a"),
    "chain map": item(collections.ChainMap, "a"),
    "user list": item(lambda: collections.UserList([0.0])),
    "deque": item(lambda: collections.deque([0.0])),
    "ndarray": item(lambda: np.zeros(2), read=lambda values: float(values[0])),
    "borrowed ndarray": item(lambda: np.zeros(2), read=lambda values: torch.from_numpy(values)[0].float()),
    "array": item(lambda: array.array("d", [0])),
    "poly1d": item(lambda: np.poly1d([1.0]), read=lambda polynomial: float(polynomial(3))),
    "tensor": item(lambda: torch.zeros(1)),
    "new tuple": rebuilt(lambda value: (value,), lambda held: held[0]),
    "new list": rebuilt(lambda value: [value], lambda held: held[0]),
    "new object": rebuilt(Knobs, lambda held: held.value),
    "new function": rebuilt(lambda value: lambda: value, lambda held: held()),
    "new partial": rebuilt(lambda value: functools.partial(max, 0, value), lambda held: held()),
    "new tensor": rebuilt(torch.tensor, lambda held: held),
    "new text": rebuilt(str, float),
    "numpy number": rebuilt(np.float32, lambda held: held),
    "fraction": rebuilt(fractions.Fraction, float),
    "integer": rebuilt(lambda value: int(4 * value), lambda held: held / 4),
}


def quarters(value):
    return int(4 * value)


@holder
def closure():
    held = 1.0

    def write(value):
        nonlocal held
        held = value

    return lambda: held, write


@holder
def default():
    def read(value=1.0):
        return value

    return read, lambda value: setattr(read, "__defaults__", (value,))


@holder
def code():
    def read():
        return 1.0

    def write(value):
        read.__code__ = read.__code__.replace(co_consts=(None, value))

    return read, write


def _read_global():
    return VALUE  # noqa: F821


@holder
def global_in_a_module_named_like_torchs():
    scope = {"__name__": "torch.nn.mine", "VALUE": 1.0}
    return types.FunctionType(_read_global.__code__, scope), functools.partial(scope.__setitem__, "VALUE")


@holder
def shadowed_class_attribute():
    owner = box(value=1.0)()
    return (
        lambda: owner.value,
        lambda value: setattr(owner, "value", value) if value != 1 else vars(owner).clear(),
    )


@holder
def base_through_super():
    base = box(value=1.0)

    class Derived(base):
        value = 0.0

        def read(self):
            return super().value

    return Derived().read, lambda value: setattr(base, "value", value)


@holder
def through_two_classes():
    base = box(value=1.0)
    derived = box(base)
    return lambda: (derived.value + base.value) / 2, lambda value: setattr(base, "value", value)


@holder
def changed_class():
    owner = box(value=1.0)()
    return lambda: owner.value, lambda value: setattr(owner, "__class__", box(value=value))


@holder
def replaced_dict():
    owner = box(value=1.0)()
    return lambda: owner.value, lambda value: setattr(owner, "__dict__", {"value": value})


@holder
def replaced_special_method():
    owner = box(__call__=lambda _: 1.0)()
    return lambda: owner(), lambda value: setattr(type(owner), "__call__", lambda _: value)


def ordered(kind):
    def made():
        table = kind({quarters: quarters / 4 for quarters in range(1, 13)})

        def write(value):
            table.move_to_end(quarters(value)) if kind is not dict else table.update(
                {quarters(value): table.pop(quarters(value))}
            )

        write(1.0)
        return lambda: list(table.values())[-1], write

    return made


HOLDERS |= {"order of a dict": ordered(dict), "order of an OrderedDict": ordered(collections.OrderedDict)}


@holder
def members_of_a_set():
    members = {1.0}
    return lambda: max(members), lambda value: (members.clear(), members.add(value))


@holder
def length_of_a_list():
    items = [None] * 4
    return lambda: len(items) / 4, lambda value: items.__setitem__(slice(None), [None] * quarters(value))


@holder
def shape_of_a_tensor():
    whole = torch.ones(12)
    part = whole[:4]
    return lambda: part.sum() / 4, lambda value: setattr(part, "data", whole[: quarters(value)])


@holder
def strides_of_a_tensor():
    table = torch.arange(13.0).div(4).as_strided((2,), (4,))
    return lambda: table[1], lambda value: table.as_strided_((2,), (quarters(value),))


@holder
def sizes_in_a_tensor():
    cut = torch.tensor([4])
    return lambda: torch.ones(12).tensor_split(cut)[0].sum() / 4, lambda value: cut.fill_(quarters(value))


@holder
def scheduler():
    rate = [1.0]
    schedule = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD([torch.zeros(1)], 1.0), lambda _: rate[0])

    def write(value):
        rate[0] = value
        schedule.optimizer.step(), schedule.step()

    return lambda: schedule.get_last_lr()[0], write


@holder
def hook_on_all_modules():
    identity, handles = nn.Identity(), contextlib.ExitStack()

    def write(value):
        handles.close()
        if value != 1:
            hook = nn.modules.module.register_module_forward_hook(
                lambda m, _, y: y * value if m is identity else y
            )
            handles.enter_context(hook)

    return lambda: identity(torch.ones(())), write


@holder
def cache():
    held = [1.0]
    read = functools.cache(lambda: held[0])
    return read, lambda value: (held.__setitem__(0, value), read.cache_clear())


@holder
def context_variable():
    variable = contextvars.ContextVar("value", default=1.0)
    return variable.get, variable.set


@holder
def environment():
    return lambda: float(os.environ.get("WEIGHT", 1)), lambda value: os.environ.update(WEIGHT=str(value))


@holder
def imported():
    module = sys.modules["held_elsewhere"] = types.ModuleType("held_elsewhere")
    module.value = 1.0

    def read():
        from held_elsewhere import value

        return value

    return read, lambda value: setattr(module, "value", value)


@holder
def file():
    text = io.StringIO("1.00")
    return lambda: float(text.getvalue()), lambda value: (text.seek(0), text.write(f"{value:.2f}"))


@holder
def mailbox():
    waiting = queue.SimpleQueue()
    return lambda: 1.0 + waiting.qsize(), lambda value: value == 1 or waiting.put(value)


@holder
def generator():
    def counting():
        while True:
            yield from (1.0, 2.0, 0.5)

    values = counting()
    return lambda: next(values), lambda value: None
