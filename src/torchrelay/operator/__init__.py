"""The Kubernetes operator, which carries out the planner's decisions.

A change reaches `informers`, which put its job on the `workqueue`. The `reconciler` plans and stores the
status, and the `writer` sends the plan's writes. All lasting state is in the cluster.
"""

from torchrelay.operator.coordinator_endpoint import listen
from torchrelay.operator.server import check_access, serve

__all__ = ["check_access", "listen", "serve"]
