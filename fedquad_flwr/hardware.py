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
    return min([_allowed(), *_quotas()])


def keep_to_quota() -> None:
    """Call it before NumPy and PyTorch load. They count their threads by affinity alone."""
    if cores() < _allowed():
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))


def _allowed() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """In cores, rounded up: that of this process's control group, and of each group above it."""
    for line in os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines() if MEMBERSHIPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            # A container sees only some of these folders. No quota is "max" in v2, and -1 in v1.
            with suppress(OSError):
                quota, period = " ".join((root / folder / f).read_text() for f in files).split()
                if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))
