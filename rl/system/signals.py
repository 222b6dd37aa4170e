"""Stop signals become a request, which the loop meets between two rounds."""

import os
import signal
import threading
from typing import Any

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, n)]


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._requeue = False
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def requested(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, frame: object) -> None:
        self._requeue |= number == getattr(signal, "SIGUSR2", None) and callable(self._before[number])
        if self.signal is None:
            self.signal = number
            if number == signal.SIGINT:
                os.write(2, b"\nStopping after this round. Ctrl-C again exits without a checkpoint.\n")
        elif number == signal.SIGINT:
            os._exit(128 + number)  # The children's lifelines end them.

    def pass_on(self) -> None:
        """submitit requeues its job at SIGUSR2. Its handler gets the signal once the run is closed."""
        if self._requeue:
            signal.raise_signal(signal.SIGUSR2)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
