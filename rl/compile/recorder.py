"""Recording a step's operations while it runs on real tensors. Its writes are then undone.

That takes milliseconds, so every start traces anew, and no edit can be served old code.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rl.compile import torch_internals
from rl.compile.tracing import Untraceable

T = TypeVar("T")

aten = torch.ops.aten
_SCALARS = {int, float, bool, type(None)}
# A sum over the ranks, which need not all be tracing now, and a `HostCall`.
_NOT_RUN = ("manyfold", "manyfold_host")
_LIFT = aten.lift_fresh.default
_CONSTANTS = {aten.arange, aten.eye, aten.linspace}


@dataclass(unsafe_hash=True, slots=True)  # It never changes, but a frozen one is slow to make.
class View:
    """A tensor of a trace: where its elements lie in a numbered storage."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    number: int = field(default=-1, compare=False)  # Tells apart the results of the calls.


class Call(NamedTuple):
    """One ATen operation, with a `View` in place of each tensor."""

    operation: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # Of each storage, in bytes.
    # The storages that outlast a call, such as weights and inputs, each by one of its tensors.
    state: dict[int, Tensor] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)  # The storages in `state` that the step changes.
    devices: set[torch.device] = field(default_factory=set)

    def generators(self) -> list[torch.Generator]:
        return list(leaves([(call.args, call.kwargs) for call in self.calls], torch.Generator))


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """A call's arguments or result, with each `kind` in it replaced."""
    if isinstance(value, (tuple, list)):
        return [item if type(item) in _SCALARS else mapped(item, kind, function) for item in value]
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()} if value else {}
    return function(value) if isinstance(value, kind) else value


def leaves(value: Any, kind: type = View) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, kind)


class _Facts(NamedTuple):
    """What the recorder asks of an operation at each call. Asking torch, or hashing it, is slow."""

    operation: Any  # Held, so that no other gets its id.
    tags: frozenset[str]
    writes: bool
    is_constant: bool


_facts: dict[int, _Facts] = {}


def _facts_of(operation: Any) -> _Facts:
    if (facts := _facts.get(id(operation))) is None:
        tags = frozenset(tag.name for tag in getattr(operation, "tags", ()))
        is_constant = getattr(operation, "overloadpacket", None) in _CONSTANTS
        writes = hasattr(operation, "_schema") and bool(torch_internals.written_names(operation))
        facts = _facts[id(operation)] = _Facts(operation, tags, writes, is_constant)
    return facts


def tags_of(operation: Any) -> frozenset[str]:
    return _facts_of(operation).tags


def is_draw(call: Call) -> bool:
    random = "nondeterministic_seeded" in tags_of(call.operation)
    return random and not torch_internals.drops_nothing(call.operation, call.args, call.kwargs)


def tensor_at(view: View, memory: Tensor, start: int = 0) -> Tensor:
    """The view, in the storage of `memory` from byte `start` on."""
    offset = start // view.dtype.itemsize + view.offset
    empty = torch.empty(0, dtype=view.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), offset, view.shape, view.strides)


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, value: Any = 0) -> Tensor:
    """A tensor that a trace takes as given, and that only the tracer's own code fills."""
    with torch_internals.unseen(), torch_internals.unrecorded():
        tensor = torch.full(shape, value, dtype=dtype, device=device)
        vars(tensor.untyped_storage())["is_scratch"] = True
    return tensor


def is_scratch(tensor: Tensor) -> bool:
    return "is_scratch" in vars(tensor.untyped_storage())


class _ByIdentity(Generic[T]):
    """A weak dict by identity. It has no callbacks, which the watcher would take for the step's code."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: Any) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def __setitem__(self, key: Any, value: T) -> None:
        self._entries[id(key)] = weakref.ref(key), value


class Recorder:
    def __init__(self) -> None:
        self.trace = Trace()
        self._results: _ByIdentity[View] = _ByIdentity()
        self._storages: _ByIdentity[int] = _ByIdentity()
        self._count = 0
        self.is_in_operation = False  # It stays set if torch raises.
        self._borrowed: set[int] = set()  # The storages that are copies of NumPy arrays.
        self._undoing: list[Callable[[], Any]] = []

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (_, tags, writes, is_constant), borrows = _facts_of(operation), False
        if operation is _LIFT or (is_constant and not list(leaves((args, kwargs), Tensor))):
            borrows = operation is _LIFT and not args[0].untyped_storage().resizable()
            # Made once, and copied, since the step may go on to change it.
            operation, args, kwargs = aten.clone.default, (operation(*args, **kwargs),), {}
            _, tags, writes, _ = _facts_of(operation)
        seen = self._seen(args), mapped(kwargs, Tensor, self.view) if kwargs else {}
        written = torch_internals.written_arguments(operation, args, kwargs) if writes else []
        before = written and [self._keep(tensor, operation, args) for tensor in written]
        if "nondeterministic_seeded" in tags:
            for generator in leaves((args, kwargs), torch.Generator):
                self._undoing.append(functools.partial(generator.set_state, generator.get_state()))
        if operation.namespace in _NOT_RUN:
            result = args[0].clone(memory_format=torch.contiguous_format)
        elif operation.namespace == "aten":
            self.is_in_operation = True
            result = operation(*args, **kwargs)
            self.is_in_operation = False
        else:
            raise Untraceable(f"it calls the operator {operation}, whose code a trace cannot see")
        if isinstance(result, (int, float)) and operation is not aten.is_same_size.default:
            raise Untraceable(f"it reads a tensor's value in Python (through {operation})")
        if written and "inplace_view" not in tags and before != list(map(self._laid_out, written)):
            raise Untraceable(f"it resizes a tensor (through {operation})")
        made = self._made(result) if type(result) is Tensor else mapped(result, Tensor, self._made)
        self.trace.calls.append(Call(operation, *seen, made))
        if borrows:
            self._borrowed.add(self.view(result).storage)
        return result

    def _seen(self, args: Any) -> list[Any]:
        """`mapped`, with the usual kinds of argument first."""
        view = self.view
        return [
            view(each)
            if type(each) is Tensor
            else each
            if type(each) in _SCALARS
            else mapped(each, Tensor, view)
            for each in args
        ]

    def _keep(self, tensor: Tensor, operation: Any, args: Any) -> View:
        view, reshapes = self.view(tensor), "inplace_view" in tags_of(operation)
        if reshapes and (view.number < 0 or operation.__name__.startswith(("resize", "set_"))):
            raise Untraceable(f"it reshapes a tensor in place (through {operation})")
        if view.storage in self._borrowed:
            raise Untraceable("it writes to a NumPy array through a tensor")
        if view.storage in self.trace.state and not reshapes:
            self.trace.written.add(view.storage)
            own = tensor.detach()
            if operation is aten.index_copy_.default:  # A few rows of what may be gigabytes.
                axis, places = args[1], args[2].clone()
                rows = own.index_select(axis, places)
                self._undoing.append(lambda: own.index_copy_(axis, places, rows))
            elif operation is aten.scatter_reduce_.two:
                axis, places = args[1], args[2].clone()
                elements = own.gather(axis, places)
                self._undoing.append(lambda: own.scatter_(axis, places, elements))
            else:
                values = own.clone()
                self._undoing.append(lambda: own.copy_(values))
        return view

    def undo(self) -> None:
        """Restores what the step has written. It may be called again after the trace has been replayed."""
        with torch.no_grad():
            for undo in reversed(self._undoing):
                undo()

    def storage(self, tensor: Tensor) -> int | None:
        """The number of the tensor's storage, or None if the step has not used it."""
        return self._storages.get(tensor.untyped_storage())

    def is_result(self, tensor: Tensor) -> bool:
        """Whether the step has created this tensor, and not only changed it in place."""
        return (view := self._results.get(tensor)) is not None and view.storage not in self.trace.state

    def view(self, tensor: Tensor) -> View:
        if (view := self._results.get(tensor)) is not None:
            return view
        known = len(self.trace.sizes)
        view = self._laid_out(tensor)
        if view.storage == known:
            self.trace.state[known] = tensor.detach()
        elif view.storage not in self.trace.state:
            raise Untraceable("it makes a tensor in a way that a trace cannot follow")
        return view

    def _made(self, tensor: Tensor) -> View:
        self._count += 1
        self._results[tensor] = view = self._laid_out(tensor, self._count)
        return view

    def _laid_out(self, tensor: Tensor, number: int = -1) -> View:
        if not torch_internals.is_plain(tensor):
            raise Untraceable("it uses a sparse or complex tensor, or a subclass of Tensor")
        storage, sizes = tensor.untyped_storage(), self.trace.sizes
        if (place := self._storages.get(storage)) is None:
            place = self._storages[storage] = len(sizes)
            sizes.append(storage.nbytes())
            self.trace.devices.add(tensor.device)
        return View(
            place, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), number
        )
