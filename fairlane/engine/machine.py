"""The cores and memory that this process may use, within a container's limits."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: two threads of one core share its vector unit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    with suppress(OSError, ValueError):  # no such file, or "max"
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def free_memory_bytes(cgroup: Path = _CGROUP) -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int((cgroup / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free
