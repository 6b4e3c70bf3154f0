"""Every decision about a job, as pure functions: no I/O and no clock."""

from torchrelay.plan import kubedl, kubeflow  # noqa: F401 (they register their hooks)
from torchrelay.plan.actions import (
    Action,
    ApplyChild,
    CreateCredential,
    CreatePod,
    CreateService,
    CreateTensorBoard,
    CreateTensorBoardService,
    DeleteChild,
    DeleteJob,
    NodeBans,
    PatchChild,
    PatchJob,
    PatchNode,
    RemoveFinalizer,
    StopPod,
)
from torchrelay.plan.planner import abort, plan, plan_invalid, plan_orphans, plan_refused, will_fail
from torchrelay.plan.types import CLUSTER, CoordinatorAddress, Nodes, Observed, Plan, PlannerConfig, Waiter

__all__ = [
    "CLUSTER",
    "Action",
    "ApplyChild",
    "CoordinatorAddress",
    "CreateCredential",
    "CreatePod",
    "CreateService",
    "CreateTensorBoard",
    "CreateTensorBoardService",
    "DeleteChild",
    "DeleteJob",
    "NodeBans",
    "Nodes",
    "Observed",
    "PatchChild",
    "PatchJob",
    "PatchNode",
    "Plan",
    "PlannerConfig",
    "RemoveFinalizer",
    "StopPod",
    "Waiter",
    "abort",
    "plan",
    "plan_invalid",
    "plan_orphans",
    "plan_refused",
    "will_fail",
]
