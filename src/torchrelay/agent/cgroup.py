"""What the container's cgroup, v1 or v2, says about memory and cores."""

from __future__ import annotations

import os
import re
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    found = re.search(
        r"^oom_kill (\d+)", _read("memory", "memory.oom_control", "memory.events"), re.MULTILINE
    )
    return int(found.group(1)) if found else 0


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
