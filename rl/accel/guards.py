"""The check, before each call of a graph, that the Python state is as it was when the graph was traced."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rl.accel.reads import Reads, is_number
from rl.accel.torch_internals import gradient_hooks
from rl.accel.tracing import BRANCH

_requires_grad = operator.attrgetter("requires_grad")


class Guard:
    """`conditions` are what the step assumed of the numbers that became inputs."""

    def __init__(self, reads: Reads, conditions: list[Callable[[], bool]]) -> None:
        slots = [slot for place, slot in reads.slots.items() if place not in reads.stand_ins]
        self._holders, self._keys, self._values, self._paths = ([s[n] for s in slots] for n in range(4))
        self._containers = [container for container, _, _ in reads.containers.values()]
        self._sizes = list(map(len, self._containers))
        self._tensors = reads.tensors
        self._addresses = list(map(Tensor.data_ptr, reads.tensors))
        self._trainable = list(map(_requires_grad, reads.tensors))
        self._conditions = list(conditions)
        for array, data, _ in reads.arrays:
            self._conditions.append(lambda array=array, data=data: array.tobytes() == data)  # type: ignore[misc]
        for container, before, _ in reads.containers.values():
            if isinstance(container, set) and container:
                self._conditions.append(lambda now=container, then=frozenset(before): now == then)  # type: ignore[misc]

    def change(self) -> str | None:
        """What has changed; None if the graph still stands for the step."""
        if list(map(len, self._containers)) != self._sizes:
            return "an object's attributes or a container's size"
        try:
            now = list(map(operator.getitem, self._holders, self._keys))
        except (LookupError, AttributeError):
            return "a container's keys"
        if not all(map(operator.is_, now, self._values)):
            for value, before, path in zip(now, self._values, self._paths, strict=True):
                if not _equal(value, before):
                    return path
            self._values = now
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "a tensor's .data"
        if list(map(_requires_grad, self._tensors)) != self._trainable:
            return "a tensor's requires_grad"
        if any(map(gradient_hooks, self._tensors)):
            return "a tensor's hooks"
        return None

    def other_branch(self) -> str | None:
        """The rest of the check, which holds only if nothing else has changed."""
        for condition in self._conditions:
            if not condition():
                return BRANCH
        return None


def _equal(value: Any, before: Any) -> bool:
    if value is before or type(value) is not type(before):
        return value is before
    if isinstance(value, tuple):
        return len(value) == len(before) and all(map(_equal, value, before))
    return (is_number(value) or isinstance(value, str)) and bool(value == before)
