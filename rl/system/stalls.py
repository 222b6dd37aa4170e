"""Telling a child that hangs from one that is slow."""

import time


class Stalls:
    """Each child shows a number that changes while it makes progress."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, float]] = {}

    def has_stalled(self, child: int, number: int, seconds: float | None) -> bool:
        """Whether the child has shown the same `number` for `seconds`. `None` means no limit."""
        now = time.monotonic()
        if child not in self._seen or self._seen[child][0] != number:
            self._seen[child] = (number, now)
        return seconds is not None and now - self._seen[child][1] >= seconds
