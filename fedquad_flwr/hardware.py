"""What this process may use of the machine."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may run on, or fewer if it has a CPU quota, as in a container."""
    quotas = _limits("cpu", v2=["cpu.max"], v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([_allowed(), *(math.ceil(quota / period) for quota, period in quotas)])


def memory() -> int:
    """The machine's memory in bytes, or less if this process has a limit, as in a container."""
    limits = _limits("memory", v2=["memory.max"], v1=["memory.limit_in_bytes"])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for [limit] in limits)])


def keep_to_quota() -> None:
    """Call it before NumPy and PyTorch load. They count their threads by affinity alone."""
    if cores() < _allowed():
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))


def _allowed() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each group above it."""
    for line in os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines() if MEMBERSHIPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = CGROUPS, v2
        elif controller in controllers.split(","):
            root, files = CGROUPS / controller, v1
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError):  # a container sees only some of these folders
                words = " ".join((root / folder / name).read_text() for name in files).split()
                if words[0].isdigit():  # "max" and -1 mean that there is no limit
                    yield list(map(int, words))
