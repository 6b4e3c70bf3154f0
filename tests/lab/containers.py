"""A pod's processes as the host sees them. The API server is not asked, so it may be away."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

from .processes import LabError
from .sandbox import Sandbox

BUNDLES = "run/containerd/io.containerd.runtime.v2.task/k8s.io"


def pids_of(state, pod_uid, container):
    group = re.compile(rf"/{state.cgroup_name('')}(node\d+)/.*/pod{re.escape(pod_uid)}/(\w+)$", re.MULTILINE)
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            if not (match := group.search((process / "cgroup").read_text())):
                continue
            name = _container_name(state, *match.groups())
            if name and container in (None, name):
                inner_pid = re.search(r"^NSpid:.*\t(\d+)$", (process / "status").read_text(), re.MULTILINE)[1]
                found.append((int(inner_pid), int(process.name)))
    return [pid for _, pid in sorted(found)]


@contextlib.contextmanager
def oom_kills_all(pid):
    """After the block, wait until the process's container runs out of memory, and kill all that is in it.

    That is `memory.oom.group`, which the kubelet sets on cgroup v2. v1 can only leave the killing to us.
    """
    path = re.search(r"^\d+:memory:/(.*)", Path(f"/proc/{pid}/cgroup").read_text(), re.MULTILINE)[1]
    group = Path("/sys/fs/cgroup/memory", path)
    for limited in (group, group.parent):  # The pod's limit is the sum of its containers', and strikes first.
        (limited / "memory.oom_control").write_text("1")
    yield
    deadline = time.monotonic() + 120
    while "under_oom 1" not in (group / "memory.oom_control").read_text():
        if time.monotonic() > deadline:
            raise LabError("the container has not run out of memory")
        time.sleep(0.005)
    # The first process goes first, so that it cannot tell of the others' end.
    for each in [pid, *map(int, (group / "cgroup.procs").read_text().split())]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


def _container_name(state, node, container_id):
    """None for the container that only holds the pod's namespaces."""
    config = Path(f"/proc/{Sandbox(state, node).first_pid()}/root", BUNDLES, container_id, "config.json")
    return json.loads(config.read_text())["annotations"].get("io.kubernetes.cri.container-name")
