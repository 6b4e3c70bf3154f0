"""A real multi-node Kubernetes cluster on one machine, in private namespaces with no route out.

    with Cluster.start(nodes=3, mounts=[checkout]) as cluster:
        cluster.kubectl("get", "nodes")

`python -m tests.lab --help` lists the commands for use by hand. It needs Linux, root and cgroup v1.

Nodes pull from a mirror that holds BASE_IMAGE, OPERATOR_IMAGE, `alpine:3.10` and what `Cluster.image` made;
any other pull fails. Each image is busybox, and every container sees the host's /usr, the chosen Python and
each mounted folder, read-only.

Unlike a production cluster:
- An OOM kills one process and not the container, as cgroup v1 does.
- No NetworkPolicy is enforced.
- A hostPath volume is the same folder on every node, so it serves as shared storage.
- Every node reports the whole machine's cores, and they share them. Images set OMP_NUM_THREADS=1.
"""

from .cluster import Cluster
from .images import BASE_IMAGE, NON_ROOT, OPERATOR_IMAGE
from .network import GATEWAY
from .node import SPARE
from .processes import LabError
from .requirements import why_unavailable

__all__ = [
    "BASE_IMAGE",
    "GATEWAY",
    "NON_ROOT",
    "OPERATOR_IMAGE",
    "SPARE",
    "Cluster",
    "LabError",
    "why_unavailable",
]
