"""Cores and memory, from files laid out as the kernel's documentation describes them."""

import os

import psutil
import pytest

from fedquad_flwr import hardware

V1 = "5:cpuset:/other\n4:cpu,cpuacct:{}\n0::/\n"


def v1(folder, quota, period=100_000):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": period}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen cores are allowed."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(hardware, "MEMBERSHIPS", tmp_path / "cgroup", raising=False)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path / "fs", raising=False)

    def lay_out(memberships, files):
        if memberships:
            (tmp_path / "cgroup").write_text(memberships)
        for name, value in files.items():
            (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    return lay_out


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        ("0::/\n", {"cpu.max": "75000 50000"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/a/b:c\n", {"a/cpu.max": "max 100000", "a/b:c/cpu.max": "800000 100000"}, 8),
        ("0::/a\n", {"b/cpu.max": "100000 100000"}, 16),
        (V1.format("/"), v1(".", -1) | v1("other", 100_000), 16),
        (V1.format("/docker/f00d"), v1(".", 200_000), 2),  # the container's group is the root here
        (V1.format("/slurm/job/step"), v1("slurm/job", 250_000, 50_000) | v1("slurm", -1), 5),
    ],
)
def test_cores_are_the_least_of_affinity_and_every_quota(machine, memberships, files, expected):
    machine(memberships, files)
    assert hardware.cores() == expected


@pytest.mark.parametrize(
    ("quota", "given", "threads"),
    [("300000", None, "3"), ("300000", "1", "1"), ("max", None, None)],
)
def test_numeric_libraries_are_told_of_a_quota(machine, monkeypatch, quota, given, threads):
    machine("0::/\n", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": given} if given else {})
    hardware.keep_to_quota()
    assert os.environ.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("memberships", "files", "limit"),
    [
        ("0::/a/b\n", {"a/memory.max": 10**8, "a/b/memory.max": "max"}, 10**8),
        ("4:memory:/job\n", {"memory/job/memory.limit_in_bytes": 10**8}, 10**8),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_memory_is_the_least_of_the_machines_and_every_limit(machine, memberships, files, limit):
    machine(memberships, files)
    assert hardware.memory() == (limit or psutil.virtual_memory().total)
