"""The cores and memory that this job may really use, and the simulators that its process has built."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from rl.system import ranks

PARALLEL_JOBS = "MANYFOLD_PARALLEL_JOBS"  # The variable through which a sweep tells its jobs.

simulators_built: list[str] = []  # By name. A process may be able to hold only one, even after it is closed.


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's control groups and their ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask, cut to the container's CPU quota (cgroup v1 or v2).

    `joblib.cpu_count` reads only the root group's quota, and so misses one that systemd or a scheduler sets.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def parallel_jobs() -> int:
    """How many jobs of a sweep are running on this machine."""
    return int(os.environ.get(PARALLEL_JOBS, 1))


def own_cores() -> int:
    """This process's share of the usable cores, beside the other jobs and ranks."""
    return max(usable_cores() // (parallel_jobs() * ranks.local_count()), 1)


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of host memory that are free, cut to the container's limit and to `ulimit -v`."""
    import psutil

    memory = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            memory = min(memory, int(limit))
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        memory = min(memory, max(cap - psutil.Process().memory_info().vms, 0))
    return memory
