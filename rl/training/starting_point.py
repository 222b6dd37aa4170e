"""The checkpoint that a run starts from: its own newest, or on a fork's first start its parent's."""

from pathlib import Path
from typing import Any

from rl.runs.checkpoints import Checkpoints
from rl.runs.folder import with_paths_moved
from rl.runs.request import Request
from rl.system import distributed, ranks
from rl.training.fork import Fork


def starting_point(request: Request, checkpoints: Checkpoints) -> tuple[dict[str, Any] | None, Fork | None]:
    """There is no checkpoint for a new run, nor for one that died before its first."""
    files, origin = request.files, request.record.get("forked_from")
    began = distributed.all_reduce_max(files.has_rows(after=origin and origin.get("env_steps")))
    began = began or distributed.all_reduce_min(len(checkpoints.steps()))
    saved = checkpoints.load_together() if request.resuming and began else None
    fork = Fork(request) if origin and saved is None else None
    saved, source = (fork.saved, origin) if fork else (saved, request.record.get("copied_from"))
    if source and saved:  # A fork or a copy must not write to the folder that it came from.
        folder = (files.path.parents[1] if ranks.rank() else files.path).resolve()
        for part in ("attributes", "callbacks"):
            saved["run"][part] = with_paths_moved(saved["run"][part], Path(source["path"]), folder)
    return saved, fork
