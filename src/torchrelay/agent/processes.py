"""Find, signal and reap processes, including those that left their parent, group or session."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator

OWNER_VARIABLE = "TORCHRELAY_OWNER"
"""Inherited by all of a job's processes, so that they can be found after their agent is gone."""

SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "busybox")
_KILL_SECONDS = 10
_PF_EXITING = 4
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become a subreaper, so that orphaned descendants become our children."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative id a group. One that is gone or not ours is no error."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def spawn(words: list[str], **options: Any) -> int:
    """Start a child in a session of its own, which dies with this thread. Its exit comes from `reap`."""

    def prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    child = subprocess.Popen(words, start_new_session=True, preexec_fn=prepare, **options)
    child.returncode = 0  # Or subprocess would reap it behind our back.
    return child.pid


def reap() -> Iterator[tuple[int, int]]:
    """Reap the children that have exited. Yield each pid with its exit code, or minus its signal."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, how = ended
            yield pid, -os.WTERMSIG(how) if os.WIFSIGNALED(how) else os.WEXITSTATUS(how)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def children(pid: int) -> list[int]:
    """Return a process's children, zombies included."""
    if not _kernel_lists_children():
        parents = parents_from_proc() or parents_from_ps()
        return [child for child, parent in parents.items() if parent == pid and _exists(child)]
    found: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


def process_tree(pid: int) -> list[int]:
    """Return the process and its descendants, parents first."""
    if not _kernel_lists_children():
        return [pid, *descendants(pid, parents_from_proc() or parents_from_ps())]
    found = [pid]
    for each in found:
        found += children(each)
    return found


def signal_targets(pid: int, trainer: int | None) -> list[int]:
    """Return the processes that must get a signal meant for `pid`, since a shell forwards none.

    Once the trainer is known its siblings are spared, such as the `tee` that it prints through.
    """
    if not _is_shell(pid):
        return [pid]
    below = children(pid)
    towards_trainer = [child for child in below if trainer in process_tree(child)]
    return [pid, *(each for child in towards_trainer or below for each in signal_targets(child, trainer))]


def status(pid: int) -> dict[str, str]:
    """Return the fields of /proc/PID/status, or none if the process is gone or there is no /proc."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def in_mask(fields: dict[str, str], mask: str, number: int) -> bool:
    return bool(int(fields.get(mask, "0"), 16) >> (number - 1) & 1)


def is_exiting(pid: int) -> bool:
    """Return whether a process is gone, exiting or has SIGKILL pending. A large one is slow to exit."""
    if any(in_mask(status(pid), mask, signal.SIGKILL) for mask in ("SigPnd", "ShdPnd")):
        return True
    try:
        flags = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6]
    except (OSError, IndexError):
        return not _exists(pid)
    return bool(int(flags) & _PF_EXITING)


def kill_descendants() -> None:
    """Kill and reap all descendants. It repeats, to catch those forked meanwhile."""
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for pid in descendants(os.getpid(), parents_from_proc() or parents_from_ps()):
            send(pid, signal.SIGKILL)
        time.sleep(0.005)


def kill_owned_by(owner: str) -> None:
    """Kill every process whose OWNER_VARIABLE starts with `owner`. It needs /proc to find any."""
    mark = f"\0{OWNER_VARIABLE}={owner}".encode()
    deadline = time.monotonic() + _KILL_SECONDS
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
    by_parent: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        by_parent.setdefault(parent, []).append(pid)
    found = by_parent.pop(root, [])
    for pid in found:
        found.extend(by_parent.pop(pid, []))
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
    for directory in Path("/proc").glob("[0-9]*"):
        try:
            content = (directory / file).read_bytes()
        except OSError:
            continue
        yield int(directory.name), content


@lru_cache(maxsize=None)
def _kernel_lists_children() -> bool:
    return Path("/proc/thread-self/children").exists()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _is_shell(pid: int) -> bool:
    if sys.platform == "linux":
        try:
            program = os.readlink(f"/proc/{pid}/exe")
        except OSError:
            return False
    else:
        program = subprocess.run(["ps", "-o", "comm=", "-p", str(pid)], capture_output=True, text=True).stdout
    return Path(program.strip()).name in _SHELLS


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.pythonapi.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
