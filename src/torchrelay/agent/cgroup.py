"""Read the container's memory and CPU limits from its cgroup, v1 or v2."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62
"""v1 has a number near 2**63 where v2 says `max`."""


def oom_kills() -> int:
    found = re.search(
        r"^oom_kill (\d+)", _read("memory", "memory.oom_control", "memory.events"), re.MULTILINE
    )
    return int(found.group(1)) if found else 0


def memory_left() -> float:
    """Return the bytes under the memory limit that are free or only cache. With no limit, infinity."""
    limit = _read("memory", "memory.limit_in_bytes", "memory.max").strip()
    if not limit.isdecimal() or int(limit) > _NO_LIMIT:
        return math.inf
    stat = _read("memory", "memory.stat", "memory.stat")
    used = re.findall(r"^(?:rss|anon|shmem) (\d+)", stat, re.MULTILINE)
    return max(0, int(limit) - sum(map(int, used)))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = (
        _read("cpu", "cpu.cfs_quota_us", "cpu.max") + _read("cpu", "cpu.cfs_period_us", "cpu.max")
    ).split()
    if len(limit) > 1 and limit[0].isdecimal():
        return max(1, min(cores, int(limit[0]) // int(limit[1])))
    return cores


def _read(controller: str, v1_file: str, v2_file: str) -> str:
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, file = (_ROOT / controller, v1_file) if controllers else (_ROOT, v2_file)
        # A container often has its own group mounted as the root.
        if text := _text(mount / group.lstrip("/") / file) or _text(mount / file):
            return text
    return ""


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
