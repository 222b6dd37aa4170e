"""Reading numbers from a GPU. The members of a batch wait for it together, and only once."""

import itertools

import torch
from torch import Tensor

from rl.core.errors import TrainingError
from rl.system.batch import Member, current_member


class BatchedReads:
    order = 1

    def __init__(self) -> None:
        self._faults: Tensor | None = None

    def faults(self, size: int, device: torch.device) -> Tensor:
        """A flag for each slot, which a batched step sets if that member's operand is out of range."""
        if self._faults is None:
            self._faults = torch.zeros(size, dtype=torch.bool, device=device)
        return self._faults

    def hold(self, requests: dict[Member, Tensor]) -> dict[Member, list[float] | TrainingError]:
        parts = [*requests.values(), *(() if self._faults is None else (self._faults,))]
        numbers = iter(torch.cat([part.double() for part in parts]).tolist())
        answers = {member: list(itertools.islice(numbers, len(part))) for member, part in requests.items()}
        faulty = {slot for slot, flag in enumerate(numbers) if flag}
        cause = (
            "An index or a probability was out of range. To see where, repeat this job with compile=false."
        )
        return {m: TrainingError(cause) if m.slot in faulty else values for m, values in answers.items()}


def read(values: Tensor, on_gpu: bool) -> list[float]:
    """The numbers in a vector."""
    if on_gpu and (member := current_member.get()):
        return member.wait(member.batch.shared(BatchedReads), values)
    return values.tolist()
