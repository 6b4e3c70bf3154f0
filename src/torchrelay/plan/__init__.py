"""Every decision about a job, as pure functions: no I/O and no clock."""

from torchrelay.plan.planner import abort, check_runs_on_cluster, plan, plan_invalid, plan_refused
from torchrelay.plan.types import (
    CLUSTER,
    Action,
    CreatePod,
    CreateService,
    DeleteJob,
    DeletePod,
    DeleteService,
    Observed,
    Plan,
    Site,
    StopPod,
)

__all__ = [
    "CLUSTER",
    "Action",
    "CreatePod",
    "CreateService",
    "DeleteJob",
    "DeletePod",
    "DeleteService",
    "Observed",
    "Plan",
    "Site",
    "StopPod",
    "abort",
    "check_runs_on_cluster",
    "plan",
    "plan_invalid",
    "plan_refused",
]
