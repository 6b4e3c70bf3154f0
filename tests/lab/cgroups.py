"""Each node's cgroups. They are children of the caller's, so the caller's limits hold for the pods too."""

import contextlib
import os
from pathlib import Path

from .processes import run, wait_until

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = {"blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids", "name=systemd"}


def _own_groups():
    """Map each needed hierarchy, such as "cpu,cpuacct", to this process's group in it."""
    groups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, hierarchy, path = line.split(":", 2)
        if CONTROLLERS.intersection(hierarchy.split(",")):
            groups[hierarchy] = _mount_point(hierarchy) / path.lstrip("/")
    return groups


def _mount_point(hierarchy):
    return ROOT / hierarchy.removeprefix("name=")


def missing_controllers():
    writable = [hierarchy for hierarchy, group in _own_groups().items() if os.access(group, os.W_OK)]
    return sorted(CONTROLLERS.difference(",".join(writable).split(",")))


def enter_children(name, *, ledger):
    """Move this process into child groups. Each is in `ledger` before it exists, so none can be lost."""
    for hierarchy, parent in _own_groups().items():
        group = parent / name
        with ledger.open("a") as file:
            file.write(f"{group}\n")
        group.mkdir(exist_ok=True)
        if "cpuset" in hierarchy:
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((parent / setting).read_text())
        (group / "cgroup.procs").write_text("0")


def remount():
    """Show this cgroup namespace's groups as the roots. Call it only in a private mount namespace."""
    run("mount", "-t", "tmpfs", "tmpfs", ROOT)
    for hierarchy in _own_groups():
        folder = _mount_point(hierarchy)
        folder.mkdir()
        options = f"none,{hierarchy}" if hierarchy.startswith("name=") else hierarchy
        run("mount", "-t", "cgroup", "-o", options, "cgroup", folder)
        if "," in hierarchy:
            for controller in hierarchy.split(","):
                (ROOT / controller).symlink_to(folder)


def remove(ledger):
    if ledger.exists():
        groups = [Path(line) for line in ledger.read_text().splitlines()]
        wait_until(f"the cgroups in {ledger} to empty", lambda: all(map(_try_to_remove, groups)), seconds=30)
        ledger.unlink()


def _try_to_remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):  # Busy until its last process is gone.
            Path(folder).rmdir()
    return not group.exists()
