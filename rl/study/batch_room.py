"""Whether the machine has room for one more member."""

import contextlib
import sys

import psutil
import torch

from rl.system.batch import Batch
from rl.system.resources import usable_memory

_SHARE = 0.75  # Of what is free. The rest is for evaluation, checkpoints and errors in the estimates.
_SPARE_FILES = 8  # A member opens these later, for its evaluation's envs and its checkpoints.


class Room:
    """Measures what each member takes as it is built, and adds what it has claimed for its training."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._process = batch, psutil.Process()
        self._children: dict[int, int] = {}
        self._used = self._in_use()

    def _in_use(self) -> dict[str, int]:
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.pid not in self._children:
                    self._children[child.pid] = child.memory_info().rss
        return {
            "cpu": self._process.memory_info().rss + sum(self._children.values()),
            "cuda": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
            "files": 0 if sys.platform == "win32" else self._process.num_fds(),
        }

    def _free(self) -> dict[str, float]:
        free: dict[str, float] = {"cpu": usable_memory()}
        if torch.cuda.is_initialized():
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            free["cuda"] = torch.cuda.mem_get_info()[0] + cached
        if sys.platform != "win32":
            import resource

            free["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - self._used["files"]
        return free

    def lacks(self) -> str | None:
        """What another member like the last would run out of. Call this after each member's start."""
        before, self._used = self._used, self._in_use()
        claims = [m.claims | {"files": _SPARE_FILES} for m in self._batch.members if m.awaited is not None]
        for kind, free in self._free().items() if claims else ():
            # The first member's growth is mostly imports.
            grown = max(self._used[kind] - before[kind], 0) * (len(self._batch.members) > 1)
            if sum(each[kind] for each in claims) + claims[-1][kind] + grown > _SHARE * free:
                return {"cpu": "memory", "cuda": "GPU memory", "files": "open files (ulimit -n)"}[kind]
        return None
