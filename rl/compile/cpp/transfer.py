"""Copies into and out of a program's memory. For a few bytes, torch's copy is far slower."""

from collections.abc import Callable
from ctypes import memmove
from typing import Any

import torch
from torch import Tensor


class Transfer:
    def __init__(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._inputs = [(own, own.data_ptr(), own.nbytes) for own in inputs]
        # Most outputs are metrics, of one number each. NumPy copies those faster.
        numbers = [place for place, own in enumerate(outputs) if not own.ndim and own.dtype == torch.float32]
        self._numbers = [outputs[place].numpy() for place in numbers]
        others = [place for place in range(len(outputs)) if place not in numbers]
        self._others = [
            (place, own, own.data_ptr(), own.nbytes * own.is_contiguous())
            for place, own in enumerate(outputs)
            if place in others
        ]

    def around(self, run: Callable[[], Any], given: list[Tensor]) -> list[Tensor]:
        """`given` have the inputs' shapes and dtypes. The results are copies."""
        for tensor, (own, address, size) in zip(given, self._inputs, strict=True):
            if tensor.is_contiguous() and (source := tensor.data_ptr()) and tensor.is_cpu:
                memmove(address, source, size)
            else:
                own.copy_(tensor)
        run()
        results = [torch.from_numpy(number.copy()) for number in self._numbers]
        for place, own, address, size in self._others:
            results.insert(place, result := torch.empty_like(own) if size else own.clone())
            memmove(result.data_ptr(), address, size)
        return results
