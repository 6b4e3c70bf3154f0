"""A pod's processes as the host sees them. The API server is not asked, so it may be away."""

import contextlib
import json
import re
from pathlib import Path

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


def _container_name(state, node, container_id):
    """None for the container that only holds the pod's namespaces."""
    config = Path(f"/proc/{Sandbox(state, node).first_pid()}/root", BUNDLES, container_id, "config.json")
    return json.loads(config.read_text())["annotations"].get("io.kubernetes.cri.container-name")
