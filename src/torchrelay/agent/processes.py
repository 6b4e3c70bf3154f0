"""Find and end processes, also those that left their parent, group or session."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterator

OWNER_VARIABLE = "TORCHRELAY_OWNER"
"""Inherited by all of a job's processes, so that they can be found after their agent is gone."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """From now on, descendants whose parents die become our children and stay within reach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative id a group. One that is gone or not ours is no error."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_descendants() -> None:
    """Returns once we have no children. Each round catches what was forked during the last."""
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for pid in descendants(os.getpid(), parents_from_proc() or parents_from_ps()):
            send(pid, signal.SIGKILL)
        time.sleep(0.005)


def kill_owned_by(owner: str, *, patience_seconds: float = 10) -> None:
    """End every process whose owner starts with `owner`. Finds nothing where there is no /proc."""
    mark = f"\0{OWNER_VARIABLE}={owner}".encode()
    deadline = time.monotonic() + patience_seconds
    while time.monotonic() < deadline:
        found = [
            pid for pid, environ in _read_each("environ") if mark in b"\0" + environ and pid != os.getpid()
        ]
        if not found:
            return
        for pid in found:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)


def descendants(root: int, parents: dict[int, int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        children.setdefault(parent, []).append(pid)
    found = children.pop(root, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def parents_from_proc() -> dict[int, int]:
    # The command's name, in parentheses, may hold anything.
    return {pid: int(stat.rpartition(b")")[2].split()[1]) for pid, stat in _read_each("stat") if stat}


def parents_from_ps() -> dict[int, int]:
    listing = subprocess.run(
        ["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True, check=True
    ).stdout
    return {int(pid): int(parent) for pid, parent in map(bytes.split, listing.splitlines())}


def _read_each(file: str) -> Iterator[tuple[int, bytes]]:
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            content = (folder / file).read_bytes()
        except OSError:
            continue
        yield int(folder.name), content


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
