"""The container's CPU and memory: their limits and use, from its cgroup, v1 or v2, and from /proc."""

from __future__ import annotations

import math
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62
"""v1 has a number near 2**63 where v2 says `max`."""

SPARE_BYTES = 64 << 20
"""The least memory that snapshots leave free."""

_FASTEST_BYTES_PER_SECOND = 4 << 30
_MIN_POLL_SECONDS = 0.05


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


def machine_memory_left() -> float:
    """Return the bytes that the machine can give without swapping. With no /proc, infinity."""
    return _kilobytes("/proc/meminfo").get("MemAvailable", math.inf)


def machine_id() -> str:
    """Return what is equal for all containers that share a kernel, and so its memory."""
    return _text(Path("/proc/sys/kernel/random/boot_id")).strip()


def bytes_below_peak() -> int:
    """Return how much more memory this process has had at one time than it has now."""
    sizes = _kilobytes("/proc/self/status")
    return sizes.get("VmHWM", 0) - sizes.get("VmRSS", 0)


def _kilobytes(file: str) -> dict[str, int]:
    """Return a /proc file's sizes, in bytes."""
    return {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s+(\d+) kB", _text(Path(file)))}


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


class MemoryMonitor:
    """Requests a report whenever the memory left under the container's limit has halved since the last.

    On cgroup v2 an OOM kills the agent too, so the last report before it must show who used the memory.
    """

    def __init__(self) -> None:
        self._left = self._left_at_report = math.inf

    def poll(self) -> bool:
        """Read the cgroup, and return whether a report is due."""
        self._left = memory_left()
        return self._left < self._left_at_report / 2

    def on_report(self) -> None:
        self._left_at_report = self._left

    @property
    def poll_seconds(self) -> float:
        """Return how soon the rest could be used up."""
        return max(self._left / _FASTEST_BYTES_PER_SECOND, _MIN_POLL_SECONDS)


def largest_process_bytes(pid: int) -> int:
    """Return the anonymous memory of the largest of a process and its descendants, or 0 with no /proc.

    A sum would count the pages that forked DataLoader workers share once for each. Only the children of main
    threads are followed, as a rank has hundreds of threads.
    """
    largest, process_tree = 0, [pid]
    for each in process_tree:
        with suppress(OSError, ValueError):
            _, resident, shared = map(int, Path(f"/proc/{each}/statm").read_bytes().split()[:3])
            largest = max(largest, (resident - shared) * mmap.PAGESIZE)
            process_tree += map(int, Path(f"/proc/{each}/task/{each}/children").read_bytes().split())
    return largest
