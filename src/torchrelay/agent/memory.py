"""Watch the container's memory, so that the last report before an OOM kill shows who used it.

On cgroup v2 the kernel kills the agent along with the ranks, so nothing can be reported afterwards.
"""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from pathlib import Path

from torchrelay.agent import cgroup

_FASTEST_BYTES_PER_SECOND = 4 << 30
_MIN_POLL_SECONDS = 0.05


class MemoryMonitor:
    """Requests a report whenever the memory left under the container's limit has halved since the last."""

    def __init__(self) -> None:
        self._left = self._left_at_report = math.inf

    def poll(self) -> bool:
        """Read the cgroup, and return whether a report is due."""
        self._left = cgroup.memory_left()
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
