"""The traces of a batch's members as one trace, in which every tensor has a leading member axis.

Each storage becomes a [member, elements] tensor, and each operation runs under `torch.vmap`. So nothing mixes
members: a norm, a mean or a NaN stays in its row. Random numbers are inputs, which each member draws itself.
"""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from rl.compile import torch_internals
from rl.compile.interception import Operations
from rl.compile.recorder import Call, Recorder, Trace, View, is_draw, leaves, mapped, tensor_at

aten: Any = torch.ops.aten

# These take a tensor in place of a number, so each member can have its own.
_LIFTED = {"add", "sub", "rsub", "mul", "div", "lerp", "clamp", "clamp_min", "clamp_max", "masked_fill"}
_LIFTED |= {"pow", "lt", "le", "gt", "ge", "eq", "ne"}
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "index_select", "index_add", "index_copy", "index_fill"}
_ALONG_AN_AXIS |= {"scatter_reduce", "index_reduce"}
_ROW_ACCESSES = (aten.index.Tensor, aten.index_select.default, aten.index_copy_.default)
_MOST_COPIED = 2**20  # Bytes. A larger storage of which a call touches only some rows, a ring, is not copied.


def _name(call: Call) -> str:
    return str(call.operation.__name__).partition(".")[0].removesuffix("_")


def _written(call: Call) -> list[View]:
    return torch_internals.written_arguments(call.operation, call.args, call.kwargs)


def _only_views(call: Call) -> bool:
    results, given = (
        {view.storage for view in leaves(part)} for part in (call.result, (call.args, call.kwargs))
    )
    reshapes = torch.Tag.inplace_view in call.operation.tags or call.operation is aten.is_same_size.default
    return reshapes or (bool(results) and results <= given and not _written(call))


def _constants(call: Call) -> str:
    return repr(mapped((call.args, call.kwargs), (View, torch.Generator), lambda _: None))


def form(trace: Trace) -> str:
    """Equal for traces that differ only in their tensors' values, their generators and their coefficients."""

    def blanked(value: Any, kinds: tuple[type, ...]) -> Any:
        if isinstance(value, (list, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(key, blanked(item, kinds)) for key, item in items]
        if isinstance(value, View):
            return value.storage, value.dtype, value.shape, value.strides, value.offset
        return "own" if type(value) in kinds else value

    calls = [
        (call.operation, blanked([*call[1:]], (float, torch.Generator, *[int] * (_name(call) in _LIFTED))))
        for call in trace.calls
    ]
    whole = calls, blanked(trace.outputs, ()), trace.sizes, list(trace.state), sorted(trace.written)
    return hashlib.sha256(repr(whole).encode()).hexdigest()


def _rings(trace: Trace) -> set[int]:
    found = {storage for storage in trace.state if trace.sizes[storage] > _MOST_COPIED}
    for call in (call for call in trace.calls if not _only_views(call)):
        others = call.args[call.operation in _ROW_ACCESSES :], call.kwargs
        found -= {view.storage for view in leaves(others)}
    return found - {view.storage for view in trace.outputs}


def _ranges(name: str, args: Any, named: dict[str, Any]) -> list[tuple[View, int, int]]:
    """The operands whose values a GPU's kernel asserts, each with its least and its greatest value."""
    if name in _ALONG_AN_AXIS and args[0].shape:
        return [(args[2], 0, args[0].shape[args[1]] - 1)]
    if name in ("embedding", "embedding_dense_backward"):
        return [(args[1], 0, (args[0].shape[0] if name == "embedding" else args[2]) - 1)]
    if name in ("index", "index_put") and all(v.dtype != torch.bool for v in leaves(args[1])):
        return [(v, -size, size - 1) for v, size in zip(args[1], args[0].shape, strict=False) if v]
    if name in ("take", "put"):
        return [(args[1], -math.prod(args[0].shape), math.prod(args[0].shape) - 1)]
    if name.startswith("nll_loss"):
        return [(named["target"], 0, named["self"].shape[:2][-1] - 1)]
    return [(args[0], 0, 1), (args[1], 0, 1)] if name == "binary_cross_entropy" else []


class MemberAxis:
    """`traces` has one of the same `form` for each slot in use. The other slots compute on a copy.

    `trace` reads `state`, `draws` and `present`, and writes `state`. Only in rings does it touch the members'
    own memory. An index or a probability that is out of range sets its member's entry of `faults`: on a GPU
    it would otherwise end them all.
    """

    def __init__(self, traces: dict[int, Trace], faults: Tensor, is_scan: bool) -> None:
        self._first = first = next(iter(traces.values()))
        self._size, self._used, self._faults = len(faults), set(traces), faults
        self._traces = [traces.get(slot, first) for slot in range(self._size)]
        self.own: dict[int, list[Tensor]] = {}  # Each member's whole storage.
        for storage, like in first.state.items():
            whole = View(storage, like.dtype, (first.sizes[storage] // like.itemsize,), (1,), 0)
            self.own[storage] = [tensor_at(whole, trace.state[storage]) for trace in self._traces]
        self._rings = set() if is_scan else _rings(first)
        self.state = {s: torch.stack(rows) for s, rows in self.own.items() if s not in self._rings}
        self.present = torch.zeros_like(faults)
        self.draws = [
            faults.new_zeros((self._size, *view.shape), dtype=view.dtype)
            for call in filter(is_draw, first.calls)
            for view in leaves(call.result)
        ]
        recorder = Recorder()
        with torch.no_grad(), torch_internals.strict_vmap(), Operations(recorder, lambda: None):
            recorder.trace.outputs = list(map(recorder.view, self._run()))
        self.trace = recorder.trace

    def _run(self) -> list[Tensor]:
        calls, self._memory, draws = self._first.calls, dict(self.state), iter(self.draws)
        last = {view.storage: place for place, call in enumerate(calls) for view in leaves(call[1:])}
        last |= {view.storage: len(calls) for view in self._first.outputs}
        for place, call in enumerate(calls):
            if is_draw(call):
                drawn = [next(draws) for _ in leaves(call.result)]
                if call.operation is aten.native_dropout.default:  # It was drawn for an input of ones.
                    drawn[0] = drawn[0] * self._tensor(call.args[0])
                self._store(call, drawn)
            elif not _only_views(call):
                self._call(call, [trace.calls[place] for trace in self._traces])
            for view in leaves(call[1:]):
                if last[view.storage] == place:
                    self._memory.pop(view.storage, None)
        return list(map(self._tensor, self._first.outputs))

    def _tensor(self, view: View) -> Any:
        """The view of each member: [member, ...], or a list if it lies in a ring."""
        if view.storage in self._rings:
            wholes = (whole.view(view.dtype) for whole in self.own[view.storage])
            return [whole.as_strided(view.shape, view.strides, view.offset) for whole in wholes]
        rows = self._memory[view.storage].view(view.dtype)
        shape, strides = (self._size, *view.shape), (rows.stride(0), *view.strides)
        return rows.as_strided(shape, strides, int(rows.storage_offset()) + view.offset)

    def _store(self, call: Call, results: list[Tensor], are_new: bool = False) -> None:
        """A new result that is laid out as in the members' traces needs no copy."""
        for view, result in zip(leaves(call.result), results, strict=True):
            if view.storage not in self._memory:
                count = self._first.sizes[view.storage] // view.dtype.itemsize
                axes = zip(result.shape, result.stride(), (count, *view.strides), strict=True)
                fits = all(size == 1 or stride == wanted for size, stride, wanted in axes)
                if are_new and fits and result.dtype == view.dtype and count == math.prod(view.shape):
                    self._memory[view.storage] = result.as_strided((self._size, count), (count, 1))
                    continue
                self._memory[view.storage] = self._faults.new_empty((self._size, count), dtype=view.dtype)
            self._tensor(view).copy_(result)

    def _call(self, call: Call, own: list[Call]) -> None:
        """`own` is each member's version of the call."""
        operands = {view: self._tensor(view) for view in leaves((call.args, call.kwargs))}
        differs = len(set(map(_constants, own))) > 1
        self._bound(call, operands)
        if not operands:
            with torch_internals.unrecorded():
                made = [each.operation(*each.args, **each.kwargs) for each in own[: self._size**differs]]
                constant = torch.stack(made).expand(self._size, *made[0].shape)
            self._store(call, [constant])
        elif any(view.storage in self._rings for view in operands):
            self._one_by_one(own, operands)
        elif call.operation is aten.index_copy_.default and call.args[0].shape:
            target, axis, index, source = mapped(call.args, View, operands.get)
            axis = axis % (target.ndim - 1) + 1
            index = index.view(self._size, *[1] * (axis - 1), -1, *[1] * (target.ndim - 1 - axis))
            target.scatter_(axis, index.expand_as(source), source)
        elif call.operation is aten.copy_.default:
            target, source = (operands[view] for view in call.args[:2])
            target.copy_(source[:, *[None] * (target.ndim - source.ndim)])
        elif (results := self._mapped(call, own, operands, differs)) is None:
            self._one_by_one(own, operands)
        else:
            held = {tensor.untyped_storage().data_ptr() for tensor in operands.values()}
            self._store(call, results, all(r.untyped_storage().data_ptr() not in held for r in results))

    def _mapped(
        self, call: Call, own: list[Call], operands: dict[View, Any], differs: bool
    ) -> list[Tensor] | None:
        """The results under vmap, with nothing written. None if vmap cannot give them."""
        operation, numbers = call.operation, {}
        if written := _written(call):
            if written != [call.result] or not hasattr(aten, _name(call)):
                return None
            operation = getattr(aten, _name(call))
        # These two round otherwise with a number than with a tensor, and no bit may depend on other members.
        if differs or _name(call) in ("div", "pow"):
            kind = next((view.dtype for view in leaves(call[1:]) if view.dtype.is_floating_point), None)
            same_keywords = all(each.kwargs == call.kwargs for each in own)
            if _name(call) in _LIFTED and kind in (torch.float32, torch.float64) and same_keywords:
                operation, device = getattr(aten, _name(call)), self._faults.device
                with torch_internals.unrecorded():
                    numbers = {
                        place: torch.tensor([each.args[place] for each in own], dtype=kind, device=device)
                        for place, argument in enumerate(call.args)
                        if type(argument) in (int, float)
                    }
            elif differs:
                return None

        def of_one(tensors: list[Tensor], lifted: list[Tensor]) -> list[Tensor]:
            args, kwargs = mapped(
                (call.args, call.kwargs), View, dict(zip(operands, tensors, strict=True)).get
            )
            for place, number in zip(numbers, lifted, strict=True):
                args[place] = number
            return list(leaves(operation(*args, **kwargs), Tensor))

        try:
            results = torch.vmap(of_one)(list(operands.values()), list(numbers.values()))
        except RuntimeError:
            return None
        shapes = [view.shape for view in leaves(call.result)]
        return results if [result.shape[1:] for result in results] == shapes else None

    def _one_by_one(self, own: list[Call], operands: dict[View, Any]) -> None:
        results = []
        for slot, call in enumerate(own):
            args, kwargs = mapped((call.args, call.kwargs), View, lambda view, s=slot: operands[view][s])  # type: ignore[misc]
            if any(view.storage in self._rings for view in _written(call)):
                if slot not in self._used:
                    continue
                args[3] = args[3].where(self.present[slot], args[0].index_select(args[1], args[2]))
            results.append(list(leaves(call.operation(*args, **kwargs), Tensor)))
        given = {view.storage for view in operands}
        if not all(view.storage in given for view in leaves(own[0].result)):
            self._store(own[0], list(map(torch.stack, zip(*results, strict=True))), are_new=True)

    def _bound(self, call: Call, operands: dict[View, Any]) -> None:
        named = torch_internals.named_arguments(call.operation, call.args, call.kwargs)
        for view, least, most in _ranges(_name(call), call.args, named):
            given = operands[view]
            bounded = (given.nan_to_num() if given.is_floating_point() else given).clamp(least, most)
            if "ignore_index" in named:
                bounded = bounded.where(given != named["ignore_index"], given)
            operands[view] = bounded
            self._faults.logical_or_((bounded != given).reshape(self._size, -1).any(1) & self.present)
