import os

import pytest

from rl.core.seeding import Role, derived_seeds
from rl.system.resources import usable_cores, usable_memory


def test_neighbouring_seeds_and_roles_share_no_stream():
    seeds = [s for seed in range(4) for role in Role for s in derived_seeds(seed, role, range(64))]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        (
            "4:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    write_cgroups(tmp_path, groups, files)
    assert usable_cores(tmp_path) == cores


def test_memory_follows_the_containers_limit(tmp_path):
    write_cgroups(tmp_path, "0::/job", {"job/memory.max": "4096"})
    assert usable_memory(tmp_path) == 4096


def write_cgroups(root, groups, files):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
