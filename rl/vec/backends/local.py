"""The backends whose sub-envs live in this process."""

import queue
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl.system.shared import Arrays, Shapes
from rl.vec.backends.base import Arguments, Batching, BlockVectorEnv
from rl.vec.backends.block import Block, Env, Factory
from rl.vec.backends.faults import hung, timeout_for


class _LocalVectorEnv(BlockVectorEnv):
    _blocks: list[Block]

    @property
    def envs(self) -> list[Env]:
        return [env for block in self._blocks for env in block.envs]

    def _attach(self, shapes: Shapes) -> Arrays:
        arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in shapes.items()}
        for block, rows in zip(self._blocks, self._rows, strict=True):
            block.attach(arrays, self._layouts[rows], self._action_layout)
        return arrays


class SyncVectorEnv(_LocalVectorEnv):
    """One block, stepped by the caller."""

    _survives_faults = True

    def __init__(self, factories: Sequence[Factory], batching: Batching) -> None:
        self._blocks = [Block(factories, 0, batching.autoreset_mode, np.zeros(1, np.int64))]
        self._open(factories, [slice(0, len(factories))], batching)

    def _start(self, method: str, arguments: Arguments) -> None:
        self._method, self._arguments = method, arguments[0]

    def _finish(self, timeout: float | None = None) -> list[Any]:
        return [self._blocks[0].run(self._method, self._arguments)]

    def _shut_down(self, grace: float) -> None:
        self._blocks[0].close()


class ThreadVectorEnv(_LocalVectorEnv):
    """Gives each sub-env a thread, which builds, steps and closes it."""

    def __init__(self, factories: Sequence[Factory], batching: Batching, timeout: float | None) -> None:
        self._timeout, mode = timeout, batching.autoreset_mode
        self._blocks = [Block([f], i, mode, np.zeros(1, np.int64)) for i, f in enumerate(factories)]
        self._commands: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in factories]
        self._replies: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()
        self._waiting: set[int] = set()
        self._threads = [
            # Daemons, since a thread cannot be killed and a stuck one must not block the exit.
            threading.Thread(target=_serve, args=(i, *pair, self._replies), daemon=True)
            for i, pair in enumerate(zip(self._blocks, self._commands, strict=True))
        ]
        for thread in self._threads:
            thread.start()
        self._stop_threads = weakref.finalize(self, _stop_threads, self._commands)
        self._open(factories, [slice(i, i + 1) for i in range(len(factories))], batching)

    def _start(self, method: str, arguments: Arguments) -> None:
        self._method = method
        self._waiting = set(range(self.num_envs))
        for commands, block_arguments in zip(self._commands, arguments, strict=True):
            commands.put((method, block_arguments))

    def _finish(self, timeout: float | None = None) -> list[Any]:
        seconds = timeout_for(self._method, self._timeout if timeout is None else timeout)
        deadline = time.monotonic() + (seconds or 0)
        results: list[Any] = [None] * self.num_envs
        errors: dict[int, BaseException] = {}
        while self._waiting:
            try:
                left = None if seconds is None else max(deadline - time.monotonic(), 0)
                index, result, error = self._replies.get(timeout=left)
            except queue.Empty:
                raise hung(min(self._waiting), self._method, seconds or 0) from None
            self._waiting.remove(index)
            results[index] = result
            if error is not None:
                errors[index] = error
                if self._method in ("build", "reset", "step"):
                    break  # The other threads may be waiting for the failed one for ever.
        if errors:
            raise errors[min(errors)]
        return results

    def _is_idle(self) -> bool:
        return not self._waiting

    def _shut_down(self, grace: float) -> None:
        self._stop_threads()
        deadline = time.monotonic() + grace
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _serve(
    index: int, block: Block, commands: queue.SimpleQueue[Any], replies: queue.SimpleQueue[Any]
) -> None:
    while (command := commands.get()) is not None:
        try:
            replies.put((index, block.run(*command), None))
        except BaseException as error:
            replies.put((index, None, error))
    block.close()


def _stop_threads(commands: list[queue.SimpleQueue[Any]]) -> None:
    for thread_commands in commands:
        thread_commands.put(None)
