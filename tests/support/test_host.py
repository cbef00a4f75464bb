import os

import pytest

from gorgon.support.host import available_cores, available_memory
from tests.support.folders import write_files


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            8,
        ),
    ],
)
def test_cores_respect_affinity_and_cgroups(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert available_cores(write_files(tmp_path, files)) == cores


def test_memory_respects_cgroups(tmp_path):
    assert available_memory(write_files(tmp_path, {"proc/meminfo": "MemAvailable:  2000 kB"})) == 2_048_000
    assert (
        available_memory(write_files(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "5000"}))
        == 5000
    )
