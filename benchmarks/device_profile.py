"""What a device does in some steps of training: its kernels, their launches, and its busy time."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType

_LAUNCHES = ("cudaGraphLaunch", "cudaLaunchKernel", "cuLaunchKernel", "cudaMemcpyAsync", "cudaMemsetAsync")


class Activity(NamedTuple):
    steps: int
    kernels: int  # Copies count too. On a CPU, torch's own operations stand in.
    launches: int
    busy_seconds: float


class DeviceProfile:
    """Records from when it is made until `stop`."""

    def __init__(self) -> None:
        self._profile = torch.profiler.profile()
        self._profile.start()

    def stop(self, steps: int) -> Activity:
        self._profile.stop()
        events = self._profile.events()
        device = DeviceType.CUDA if torch.cuda.is_initialized() else DeviceType.CPU
        kernels = [each.time_range for each in events if each.device_type == device and not each.cpu_parent]
        launches = sum(each.name.startswith(_LAUNCHES) for each in events)
        return Activity(steps, len(kernels), launches, covered((k.start, k.end) for k in kernels) / 1e6)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union. Kernels of several streams may overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
