"""On a CPU, the members of a batch keep their own programs, and the long ones run side by side on the cores.

A program has no launch cost to share. A member axis would take all members' weights through the cache.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rl.compile.cpp.program import Program
from rl.system.batch import Member
from rl.system.resources import own_cores

_LONG_SECONDS = 2e-3  # A shorter call is not worth handing to another thread.


class _Cores:
    order = 0

    def __init__(self) -> None:
        self.count = own_cores()
        self.pool = ThreadPoolExecutor(self.count, "manyfold-member", torch.set_num_threads, (1,))

    def hold(self, requests: dict[Member, Future[Any]]) -> dict[Member, Any]:
        done = wait(requests.values(), return_when=FIRST_COMPLETED).done
        return {member: None for member, future in requests.items() if future in done}

    def close(self) -> None:
        self.pool.shutdown()


def on_any_core(member: Member, program: Program) -> Callable[[], list[Tensor]]:
    """The thread changes no result. A program that calls torch stays here, with the member's streams."""
    cores = member.batch.shared(_Cores)
    if program.in_torch or member.apart or min(cores.count, member.batch.size) < 2:
        return program
    if torch.get_num_threads() > 1:  # It uses the cores itself.
        return program
    seconds: list[float] = []

    def launch() -> list[Tensor]:
        if len(seconds) < 2:
            began, outputs = perf_counter(), program()
            seconds.append(perf_counter() - began)
            return outputs
        if min(seconds) < _LONG_SECONDS:
            return program()
        member.wait(cores, future := cores.pool.submit(program))
        return future.result()

    return launch
